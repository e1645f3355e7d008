"""Charts, drawn by pygal as SVG that needs no script.

Their colours come from `static/theme.css`, so they follow the page into dark mode. The macro in
`templates/chart.html` shows a chart with its legend and a table of its figures.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.style import Style

from runnerd.web.rendering import amount

# Each is a class in theme.css.
Colour = Literal["busy", "idle", "queued", "good", "bad", "plain"]

# A chart is scaled to the width of its column. At this size its labels can be read on a phone.
_WIDTH, _HEIGHT, _FONT_SIZE = 480, 220, 13
_MOST_X_LABELS = 5


class Series(NamedTuple):
    name: str
    colour: Colour
    values: Sequence[float | None]  # one for each of the chart's labels; None if there is none


class Chart(NamedTuple):
    title: str
    labels: Sequence[str]
    series: Sequence[Series]
    write: Callable[[float], str]  # turns a value into text
    svg: Markup  # empty if there is nothing to draw


def stacked_bars(
    title: str,
    labels: Sequence[str],
    series: Sequence[Series],
    write: Callable[[float], str] = amount,
) -> Chart:
    """Draw a bar for each label, with the series on top of each other."""
    return _draw(pygal.StackedBar, Chart(title, labels, series, write, Markup()))


def lines(
    title: str,
    labels: Sequence[str],
    series: Sequence[Series],
    write: Callable[[float], str] = amount,
) -> Chart:
    """Draw a line for each series."""
    return _draw(pygal.Line, Chart(title, labels, series, write, Markup()))


def _draw(kind: Any, chart: Chart) -> Chart:
    if not any(value for series in chart.series for value in series.values):
        return chart
    step = -(-len(chart.labels) // _MOST_X_LABELS)
    drawing = kind(
        width=_WIDTH,
        height=_HEIGHT,
        margin=12,
        margin_right=24,
        style=Style(label_font_size=_FONT_SIZE, major_label_font_size=_FONT_SIZE),
        css=[],
        js=[],
        no_prefix=True,
        show_legend=False,
        include_x_axis=True,
        max_scale=6,
        min_scale=3,
        truncate_label=-1,
        x_labels=[label if at % step == 0 else "" for at, label in enumerate(chart.labels)],
        value_formatter=chart.write,
    )
    for series in chart.series:
        drawing.add(series.name, list(series.values))
    svg = drawing.render_tree()
    _keep_only_the_drawing(svg)
    _colour(svg, chart.series)
    return chart._replace(svg=Markup(ElementTree.tostring(svg, encoding="unicode")))


def _keep_only_the_drawing(svg: ElementTree.Element) -> None:
    """Remove pygal's script and styles, what only its script uses, and its dated comments."""
    for parent in list(svg.iter()):
        for child in list(parent):
            is_comment = not isinstance(child.tag, str)
            is_for_script = "tooltip-overlay" in child.get("class", "")
            if is_comment or is_for_script or child.tag in ("defs", "desc", "title"):
                parent.remove(child)
    del svg.attrib["id"]
    svg.set("aria-hidden", "true")  # the table of figures says the same


def _colour(svg: ElementTree.Element, all_series: Sequence[Series]) -> None:
    for number, series in enumerate(all_series):
        for group in svg.iterfind(f".//g[@class='series serie-{number} color-{number}']"):
            group.set("class", f"series {series.colour}")
