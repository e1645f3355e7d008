"""Filling in the templates. Every value is escaped, so that text from a workflow stays text."""

import time
from importlib import resources

import jinja2

from runnerd.text import counted, printable, seconds_of, span


def static_text(name: str) -> str:
    """Return the contents of a file in `static/`."""
    return resources.files("runnerd.web").joinpath("static", name).read_text(encoding="utf-8")


def render(template: str, /, **values: object) -> str:
    """Return the HTML of a file in `templates/`, filled in with these values."""
    return _TEMPLATES.get_template(template).render(values)


def amount(value: float) -> str:
    """Write a number with as many decimals as its size calls for: 0.25, 12.5 or 1,250."""
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def local_time(moment: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(moment))


def _spell_out(value: object) -> object:
    """Spell out control characters, such as the one that makes text run from right to left."""
    return printable(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("runnerd.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_spell_out,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(
    amount=amount, counted=counted, local_time=local_time, seconds=seconds_of, span=span
)
