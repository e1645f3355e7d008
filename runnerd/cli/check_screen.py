"""What `runnerd check` shows: findings, and live progress or, in a pipe, lines on stderr."""

import contextlib
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from runnerd.cli.page import new_console
from runnerd.onboarding.findings import Finding, Level
from runnerd.onboarding.trials import Step
from runnerd.text import counted, printable, span

_STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.FAILURE: "bold red"}
_INDENT = " " * 8
_PLAIN_INTERVAL = 15.0  # between two lines about one fetch


class Screen:
    def __init__(self) -> None:
        self._out = new_console(soft_wrap=True)
        self._width = max(min(self._out.width, 80), 40)
        self._counts: Counter[Level] = Counter()
        self._steps: dict[str, tuple[Step, float]] = {}  # each with when it began, or was printed
        self._spinner = Spinner("dots")
        self._live: Live | None = None
        if sys.stdout.isatty() and self._out.is_interactive:
            self._live = Live(console=self._out, get_renderable=self._progress, transient=True)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    @property
    def failures(self) -> int:
        return self._counts[Level.FAILURE]

    def section(self, title: str, findings: Sequence[Finding]) -> None:
        if not findings:
            return
        lines = [Text(printable(title), "bold")]
        for finding in findings:
            self._counts[finding.level] += 1
            first, *rest = self._wrap(": ".join(filter(None, [finding.key, finding.text])))
            rest += self._wrap(f"Fix: {finding.fix}") if finding.fix else []
            level = Text(f"  {finding.level:6}", _STYLES.get(finding.level, ""))
            lines += [Text.assemble(level, first), *(Text(_INDENT + line) for line in rest)]
        self._print(Text("\n").join(lines))

    def summary(self, launched: bool) -> None:
        counts = ((self.failures, "failure"), (self._counts[Level.WARNING], "warning"))
        text = " and ".join(counted(*count) for count in counts if count[0]) or "All is well"
        if not self.failures:
            text += ". Next: runnerd " + ("run" if launched else "check --launch")
        self._print(Text(f"\n{text}{'.' if self.failures else ''}"))

    def step(self, name: str, step: Step | None) -> None:
        if step is None:
            self._steps.pop(name, None)
            return
        now = time.monotonic()
        last, since = self._steps.get(name, (Step(""), now))
        if self._live:
            self._steps[name] = step, since
        elif name and (step.text != last.text or (step.done and now - since > _PLAIN_INTERVAL)):
            self._steps[name] = step, now
            line = " ".join(filter(None, [f"{name}: {step.text}", _amount(step)]))
            with contextlib.suppress(OSError):  # the allocation must still be given back
                print(*self._wrap(line), sep="\n  ", file=sys.stderr, flush=True)

    def _print(self, text: Text) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._out.print(text)
            return
        with self._out.capture() as captured:  # on a closed pipe, Rich would exit there and then
            self._out.print(text)
        with contextlib.suppress(OSError):
            os.write(sys.stdout.fileno(), captured.get().encode(errors="backslashreplace"))

    def _wrap(self, text: str) -> list[str]:
        return textwrap.wrap(printable(text), self._width - len(_INDENT), break_on_hyphens=False)

    def _progress(self) -> Table:
        table = Table.grid(padding=(0, 1))
        for name, (step, since) in list(self._steps.items()):
            label = ": ".join(filter(None, [name, step.text]))
            text = Text(f"{printable(label)} ({span(time.monotonic() - since)})")
            table.add_row(self._spinner, text)
            if step.done:
                row = Table.grid(padding=(0, 1))
                row.add_row(ProgressBar(step.total or None, step.done, 40), Text(_amount(step)))
                table.add_row("", row)
        return table


def _amount(step: Step) -> str:
    whole = f" of {decimal(step.total)}" if step.total else ""
    return decimal(step.done) + whole if step.done else ""
