"""The results, and how they are printed."""

from typing import NamedTuple

_HEADINGS = ("measure", "figure", "floor", "ratio", "target", "")
_VERDICTS = {True: "met", False: "missed", None: ""}


class Row(NamedTuple):
    measure: str
    unit: str
    figure: float
    floor: float | None = None
    target: str = ""
    met: bool | None = None  # None for a line that only informs


def render(rows):
    lines = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "{:<%d}  {:>%d}  {:>%d}  {:>%d}  {:<%d}  {:<%d}" % tuple(widths)  # noqa: UP031
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def _cells(row):
    ratio = f"{row.figure / row.floor:.2f}" if row.floor else ""
    amounts = (_amount(value, row.unit) for value in (row.figure, row.floor))
    return row.measure, *amounts, ratio, row.target, _VERDICTS[row.met]


def _amount(value, unit):
    if value is None:
        return ""
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()
