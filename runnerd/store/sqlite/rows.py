"""Turning records into rows and back. A row has a name, a time of ending, and the record's JSON."""

import dataclasses
import functools
import json
import sqlite3
from collections.abc import Iterable
from typing import Any, TypeVar

import structlog
from pydantic import TypeAdapter

from runnerd.model.log_events import LogEvent
from runnerd.store.sqlite import validation
from runnerd.store.sqlite.schema import TABLES, Record

log = structlog.get_logger()

R = TypeVar("R", bound=Record)

# What `parse_all` takes. As text, one row that is not UTF-8 would make the whole query fail.
COLUMNS = "CAST(name AS BLOB), CAST(record AS BLOB)"

_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in TABLES}
_JSON_OBJECT = TypeAdapter(dict[str, Any])


def put(connection: sqlite3.Connection, record: Record) -> None:
    """Write a record, in place of any earlier one of its kind and name."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    put_json(connection, record, json.dumps(fields, default=dataclasses.asdict))


def put_json(connection: sqlite3.Connection, record: Record, text: str) -> None:
    """Write a record whose JSON is already at hand."""
    connection.execute(
        f"REPLACE INTO {TABLES[type(record)]} VALUES (?, ?, ?)",
        (record.name, getattr(record, "ended_at", None), text),
    )


def with_prefix(connection: sqlite3.Connection, kind: type[R], prefix: str) -> list[R]:
    """Return the records whose names start with this text. Unlike LIKE, it uses the index."""
    query = f"SELECT {COLUMNS} FROM {TABLES[kind]} WHERE name >= ? AND name < ?"
    beyond = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return parse_all(kind, connection.execute(query, (prefix, beyond)))


def parse_all(kind: type[R], rows: Iterable[tuple[bytes | None, bytes | None]]) -> list[R]:
    """Parse rows of a name and JSON. Damaged rows are corrected or left out, with one log line."""
    records, unreadable, corrected = [], 0, 0
    for name, text in rows:
        try:
            stored = _ADAPTERS[kind].validate_json(text or b"")
        except ValueError:
            stored = None
        record = validation.corrected(stored) if stored and stored.name.encode() == name else None
        if record is None:
            unreadable += 1  # if its allocation or runner still exists, the orphan search finds it
            continue
        records.append(record)
        corrected += record is not stored
    if unreadable or corrected:
        log.error(
            f"some records in the database's table {TABLES[kind]} are damaged",
            code=LogEvent.RECORDS_DAMAGED,
            about=TABLES[kind],
            left_out=unreadable,
            numbers_corrected_in=corrected,
        )
    return records


def parse_any(text: bytes) -> Record | None:
    """Parse a record from an unknown table. The names of its fields decide what kind it is."""
    try:
        kind = _kind_with_fields(tuple(_JSON_OBJECT.validate_json(text)))
        record: Record = _ADAPTERS[kind].validate_json(text)
    except ValueError:
        return None
    return record


@functools.lru_cache
def _kind_with_fields(names: tuple[str, ...]) -> Any:
    """Return the kind with the most of these fields and, of several, with the fewest others."""

    def likeness(kind: Any) -> tuple[int, int]:
        fields = kind.__dataclass_fields__.keys()
        return len(fields & names), -len(fields)

    return max(TABLES, key=likeness)
