"""What the pages share: their result, reading their query, and dividing a long list."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from runnerd.config.fields import suggest
from runnerd.model.errors import RunnerdError
from runnerd.reports.status_types import Status

T = TypeVar("T")

Query = Mapping[str, str]  # the values of a request's query and of its path
_LONGEST_VALUE = 300


class Page(NamedTuple):
    template: str
    values: Mapping[str, Any]


class BadRequest(RunnerdError):
    code = "bad-request"
    status = 400


class NotFound(BadRequest):
    code = "not-found"
    status = 404


def text(query: Query, key: str) -> str:
    value = query.get(key, "").strip()
    if len(value) > _LONGEST_VALUE:
        raise BadRequest(f"{key} is longer than {_LONGEST_VALUE} characters")
    return value


def choice(query: Query, key: str, choices: Collection[str], default: str = "") -> str:
    """Return the query's value, which must be one of the choices."""
    value = text(query, key)
    if value and value not in choices:
        hint = suggest(value, choices) or f"; choose from: {', '.join(choices)}"
        raise BadRequest(f"{key} cannot be {value}{hint}")
    return value or default


def pools_to_offer(status: Status, chosen: str) -> list[str]:
    """Return the choices of a filter by pool. The chosen one may have left the config."""
    names = [*(pool["name"] for pool in status["pools"]), chosen]
    return list(dict.fromkeys(filter(None, names)))


class Part(NamedTuple, Generic[T]):
    """One page's worth of a list."""

    items: Sequence[T]
    number: int  # counted from 1
    last_number: int
    first: int  # the position of its first item, counted from 1
    total: int


def part_of(items: Sequence[T], query: Query, size: int) -> Part[T]:
    """Return the part that the query asks for. Past the end, that is the last, as lists shrink."""
    asked = text(query, "page") or "1"
    if not asked.isdecimal() or not int(asked):
        raise BadRequest(f"{asked} is not a page number", fix="give a number from 1")
    last_number = max(-(-len(items) // size), 1)
    number = min(int(asked), last_number)
    start = (number - 1) * size
    return Part(items[start : start + size], number, last_number, start + 1, len(items))
