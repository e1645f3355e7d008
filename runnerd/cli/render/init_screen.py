"""The terminal of `runnerd init`: its prompts, and what it prints before and after them."""

import getpass
import json
import os
import re
import shlex
import sys
import textwrap
from collections import Counter
from pathlib import Path

from runnerd.agent.messages import Inventory
from runnerd.agent.relay.detach import lingers
from runnerd.cli.common import fail
from runnerd.config import locate
from runnerd.config.warning import ConfigWarning
from runnerd.init import systemd_unit
from runnerd.init.answers import Answers
from runnerd.init.detection import Detected
from runnerd.text import printable

_WIDTH = 80
_NOT_TEXT = ("true", "false", "null", "yes", "no", "on", "off")  # YAML reads these as other types


class Terminal:
    """Asks on stderr, so that the questions show even when stdout is piped."""

    def __init__(self) -> None:
        self._gap = "\n"  # before the first question

    def ask(self, question: str, default: str | None, secret: bool = False) -> str:
        prompt = printable(question + (f" [{default}]" if default else ""))
        prompt, self._gap = f"{self._gap}{_fill(prompt, width=_WIDTH - 2)}: ", ""
        try:
            if secret:
                return getpass.getpass(prompt)
            print(prompt, end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.buffer.readline()):
                raise EOFError
        except (EOFError, KeyboardInterrupt, UnicodeError):
            print(file=sys.stderr)
            fail("stopped; nothing was written", 130)
        return line.decode(errors="replace").strip() or default or ""

    def tell(self, text: str) -> None:
        print(_fill(text, "  "), file=sys.stderr)


def show_detected(seen: Detected) -> None:
    """Print what init found on the machines that it looked at."""
    machines, rows = seen.machines, []
    if machines and not machines.shell:
        return
    if remote := seen.remote:
        rows.append(("git remote", "/".join(filter(None, remote))))
    for cluster in seen.clusters.values():
        rows += cluster.describe()
    rows.append(("engines", ", ".join(seen.engines) or "none"))
    if machines:
        found = machines.inventories.items()
        rows += [("GPUs", f"{target}: {_gpus(inventory)}") for target, inventory in found]
        print(_fill(f"Found on {', '.join(machines.targets)}"))
    else:
        rows.append(("local GPUs", _gpus(seen.inventory)))
        print("Found here")
    for title, text in rows:
        print(_fill(text, f"  {title:12}"))
    sys.stdout.flush()


def _gpus(inventory: Inventory) -> str:
    models = Counter(gpu.name for gpu in inventory.gpus)
    return ", ".join(f"{count} {name}" for name, count in models.items()) or "none"


def show_notes(answers: Answers) -> None:
    """Print what each job will get, and what the user still has to see to."""
    for note in answers.notes:
        print("\n" + _fill(note))


def show_address(url: str) -> None:
    print(f"\nThe credential will be sent to {printable(url)}")


def show_ending(written: list[Path], config: Path, labels: list[str], has_unit: bool) -> None:
    """Print the files that were written, and the next steps."""
    print()
    for path in written:
        print(f"Wrote {printable(_short(path))}")
    option = _config_option(config)
    steps = [f"runnerd check --launch{option}", f"runnerd run{option}"]
    if has_unit:
        steps[1:] = ["systemctl --user daemon-reload", "systemctl --user enable --now runnerd"]
    print("\nNext, test it with a real allocation, and start the daemon:")
    print(*(f"  {printable(step)}" for step in steps), sep="\n")
    if has_unit and not lingers():
        advice = (
            f"Lingering is off, so the service ends when you log out: {systemd_unit.LINGER_ADVICE}."
        )
        print("\n" + _fill(advice))
    if has_unit and any(name.lower() == "https_proxy" for name in os.environ):
        advice = "The service will not have your https_proxy. Set it with Environment= in the unit."
        print("\n" + _fill(advice))
    _show_runs_on(labels)


def show_addition(
    config: Path, tables: list[str], answers: Answers, warnings: list[ConfigWarning], is_live: bool
) -> None:
    """Print what was added to a config, its new warnings, and the next steps."""
    print(f"\nAdded to {printable(_short(config))}:")
    for table in tables:
        print("", *(f"  {printable(line)}" for line in table.split("\n")), sep="\n")
    for warning in warnings:
        print("\n" + _fill(f"Warning: {warning}"))
    option = _config_option(config)
    print("\nNext, test it with a real allocation, and have the daemon take it up:")
    print(printable(f"  runnerd check --launch --pool {answers.name}{option}"))
    print(printable(f"  runnerd reload{option}"))
    if not is_live:
        print(_fill("No daemon answers on this machine. One that starts later needs no reload."))
    _show_runs_on(answers.pool["labels"])


def _config_option(config: Path) -> str:
    return "" if locate.find(None) == config else f" --config {_short(config)}"


def _show_runs_on(labels: list[str]) -> None:
    print("\nThen, in a workflow's job:")
    print(f"  runs-on: [{', '.join(map(_yaml, labels))}]")


def _yaml(label: str) -> str:
    """Return the label as a workflow file needs it, in quotes only where YAML requires them."""
    is_plain = re.fullmatch(r"[A-Za-z][\w.-]*", label) and label.lower() not in _NOT_TEXT
    return label if is_plain else json.dumps(label)


def _short(path: Path) -> str:
    """Return the path as one would type it in a shell, with ~ for the home directory."""
    home = Path(os.path.expanduser("~"))
    if path.is_relative_to(home) and home != Path("/"):
        return "~/" + shlex.quote(str(path.relative_to(home)))
    return shlex.quote(str(path))


def _fill(text: str, lead: str = "", width: int = _WIDTH) -> str:
    wrapper = textwrap.TextWrapper(width, lead, " " * len(lead), break_on_hyphens=False)
    return wrapper.fill(printable(text))
