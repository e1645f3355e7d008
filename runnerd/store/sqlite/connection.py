"""Opening the SQLite file, also on NFS and Lustre, and noticing if it is damaged."""

import errno
import fcntl
import os
import sqlite3
from pathlib import Path

from runnerd.store.sqlite import salvage, schema
from runnerd.store.sqlite.schema import DamagedError

_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# While a file is being opened, SQLite also gives these for a damaged header or schema.
_DAMAGE_CODES_AT_OPENING = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_TOOBIG)


def connect(path: Path) -> sqlite3.Connection:
    """Open the file, check it and bring its schema up to date. Raises DamagedError."""
    if salvage.would_lose_transactions(path):
        raise DamagedError("SQLite would drop part of its write-ahead log")
    connection = connect_unchecked(path)
    try:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        # Or a recovery would find deleted records again, which the monthly totals have counted.
        connection.execute("PRAGMA secure_delete = ON")
        # Try a write, because a damaged header can forbid writes and still allow reads.
        connection.executescript("BEGIN; PRAGMA user_version = 0; ROLLBACK")
        (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise DamagedError(verdict)
        schema.migrate(connection)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        connection.close()
        if isinstance(error, UnicodeDecodeError) or _is_decoding_error(error):
            raise DamagedError("its schema is not text") from None
        if means_damage(error) or _result_code(error) in _DAMAGE_CODES_AT_OPENING:
            raise DamagedError(str(error)) from None
        raise
    return connection


def connect_unchecked(path: Path) -> sqlite3.Connection:
    """Open the file without reading from it."""
    uri = path.as_uri() + ("" if _supports_locks(path) else "?vfs=unix-none")
    connection = sqlite3.connect(uri, uri=True, timeout=2)
    # With an exclusive lock the write-ahead log needs no shared memory, which NFS and Lustre
    # cannot give.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def means_damage(error: sqlite3.Error) -> bool:
    """Whether SQLite says that the file is corrupt."""
    return _result_code(error) in _DAMAGE_CODES


def _result_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_decoding_error(error: sqlite3.Error) -> bool:
    """Whether text was not UTF-8. Python raises that error itself, so it has no result code."""
    return isinstance(error, sqlite3.OperationalError) and not _result_code(error)


def _supports_locks(path: Path) -> bool:
    """Some Lustre mounts refuse locks. There, only the owner file keeps other daemons out."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return True
