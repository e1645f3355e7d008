"""Status as tables. Outside text is never read as markup, and never reaches a terminal raw."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from runnerd.text import printable, span

Item = dict[str, Any]

_STYLES = {
    **dict.fromkeys(("ready", "busy", "occupied", "in_progress"), "green"),
    **dict.fromkeys(("queued", "waiting", "requested", "pending", "full", "idle"), "yellow"),
    **dict.fromkeys(("paused", "retrying", "unreachable", "quarantined"), "red"),
}
_MAX_JOBS = 30
_MAX_ENDED = 5


class Row(NamedTuple):
    cells: Sequence[str]  # the second is a state
    note: str = ""  # goes on lines of its own, so that a long reason stays readable


def print_status(status: Item) -> None:
    console = Console(highlight=False)
    if status["live"]:
        console.print(Text(f"runnerd runs on {status['host']} as process {status['pid']}."))
    else:
        _paragraph(
            console,
            f"No daemon answers on this machine. This snapshot is from {status['host']}, "
            f"{_moment(status['time'])} ({_age(status['time'])} ago).",
            style="yellow",
        )
    for problem in status["problems"]:
        _paragraph(console, problem, "! ", "red")

    jobs = status["jobs"]
    _table(console, ("POOL", "STATE", "IN USE", "BACKEND", "LABELS"), map(_pool, status["pools"]))
    hosts = [host for host in status["hosts"] if host["gpus"] or host["state"] == "quarantined"]
    _table(console, ("HOST", "STATE", "BACKEND", "GPUS"), map(_host, hosts))
    _table(console, ("JOB", "STATE", "AGE", "REPOSITORY", "NAME"), map(_job, jobs[:_MAX_JOBS]))
    if len(jobs) > _MAX_JOBS:
        console.print(f"... and {len(jobs) - _MAX_JOBS} more; --json lists them all.")
    allocations = map(_allocation, status["allocations"])
    _table(console, ("ALLOCATION", "STATE", "AGE", "ID", "NODE"), allocations)
    _table(console, ("RUNNER", "STATE", "AGE", "JOB", "SCOPE"), map(_runner, status["runners"]))
    if not (jobs or status["allocations"] or status["runners"]):
        console.print("\nNo job is waiting or running.")
    ended = [item for item in status["ended"] if item["kind"] == "allocation"][-_MAX_ENDED:]
    rows = (Row([item["name"], _age(item["ended_at"]), item["reason"]]) for item in ended)
    _table(console, ("ENDED", "AGO", "REASON"), rows)


def _pool(pool: Item) -> Row:
    used = f"{pool['allocations']}/{pool['max_runners']}"
    note = pool["reason"]
    if pool["retry_at"] and _seconds(pool["retry_at"]) > time.time():
        note += f" (next try in {span(_seconds(pool['retry_at']) - time.time())})"
    return Row([pool["name"], pool["state"], used, pool["backend"], ",".join(pool["labels"])], note)


def _host(host: Item) -> Row:
    counts = Counter(gpu["state"] for gpu in host["gpus"])
    summary = ", ".join(f"{count} {state}" for state, count in counts.items()) or "-"
    notes = [f"GPU {gpu['index']}: {gpu['reason']}" for gpu in host["gpus"] if gpu["reason"]]
    cells = [host["name"], host["state"], host["backend"], summary]
    return Row(cells, host["reason"] or "; ".join(notes))


def _job(job: Item) -> Row:
    cells = [str(job["id"]), job["state"], _age(job["created_at"]), job["repository"], job["name"]]
    return Row(cells, job["reason"])


def _allocation(item: Item) -> Row:
    notes = [item["reason"]]
    if item["expected_start"]:
        notes.append(f"expected to start {_moment(item['expected_start'])}")
    where = item["node"] or item["host"] or "-"
    cells = [
        item["name"],
        item["state"],
        _age(item["created_at"]),
        item["backend_id"] or "-",
        where,
    ]
    return Row(cells, "; ".join(filter(None, notes)))


def _runner(item: Item) -> Row:
    job = str(item["job"] or "-")
    cells = [item["name"], item["state"], _age(item["created_at"]), job, item["scope"]]
    return Row(cells, item["reason"])


def _table(console: Console, header: Sequence[str], items: Iterable[Row]) -> None:
    rows = [Row([printable(cell) for cell in row.cells], row.note) for row in items]
    if not rows:
        return
    columns = zip(header, *(row.cells for row in rows), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]

    def line(cells: Sequence[str]) -> Text:
        text = Text("  ").join(
            Text(set_cell_size(cell, width), _STYLES.get(cell, "") if number == 1 else "")
            for number, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        text.rstrip()
        if console.is_terminal:  # a pipe gets every character
            text.truncate(console.width, overflow="ellipsis")
        return text

    console.print()
    console.print(line(header), style="bold", soft_wrap=True)
    for row in rows:
        console.print(line(row.cells), soft_wrap=True)
        if row.note:
            _paragraph(console, row.note, "  ", "dim")


def _paragraph(console: Console, text: str, lead: str = "", style: str = "") -> None:
    width = console.width if console.is_terminal else 10_000
    lines = textwrap.wrap(
        printable(text),
        max(width, 20),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
    )
    console.print(Text("\n".join(lines), style), soft_wrap=True)


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _age(moment: str | None) -> str:
    return span(time.time() - _seconds(moment)) if moment else "-"


def _moment(moment: str) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(_seconds(moment)))
