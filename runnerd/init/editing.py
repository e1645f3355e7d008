"""Adding tables to an existing config, and changing nothing else about the file.

The new tables go at the end as text, so every byte before them stays. TOML allows that for any
layout but one: an inline table, as in `pools = { ... }`, is closed. Only that is edited in place.
"""

import codecs
import contextlib
import os
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from runnerd.config.locate import ConfigError, read_toml
from runnerd.config.settings import Config
from runnerd.config.without_secrets import load_without_secrets
from runnerd.init.writing import not_loadable

# These codecs keep a byte order mark as a character, so it is written back too.
_CODECS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BYTE_ORDER_MARK = "\ufeff"


def add_tables(path: Path, tables: list[str]) -> Config:
    """Add these tables, each as TOML text, to a config file. Return the config that results.

    The file is replaced in one step, and only if the result loads. Otherwise this raises
    ConfigError. The file is read only now, so an edit made during init's questions is kept.
    """
    real_path = Path(os.path.realpath(path))  # so that a link stays a link
    try:
        expected = read_toml(real_path)
        data = real_path.read_bytes()
        codec = _CODECS.get(data[:2], "utf-8")
        text = data.decode(codec)
        for table in tables:
            _merge(expected, tomllib.loads(table))
            text = _with_table(text, table)
        if _parse(text) != expected:
            raise ValueError("its other settings would change")
        return _replace(real_path, text.encode(codec))
    except (OSError, ValueError, TOMLKitError) as error:
        cause = getattr(error, "strerror", None) or error
        by_hand = "\n\n".join(tables)
        raise ConfigError(
            f"cannot add to {path}: {cause}. It is unchanged; add this by hand:\n\n{by_hand}",
            code="config-not-edited",
        ) from None


def _merge(values: dict[str, Any], table: dict[str, Any]) -> None:
    """Add one table, such as {"pools": {"a100": ...}}, to a config's values."""
    for section, entries in table.items():
        for name, entry in entries.items():
            if name in values.setdefault(section, {}):
                raise ValueError(f"it has {section}.{name} already")
            values[section][name] = entry


def _parse(text: str) -> dict[str, Any]:
    lines = text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\r", "\n")
    return tomllib.loads(lines)


def _with_table(text: str, table: str) -> str:
    newline = next((ending for ending in ("\r\n", "\n", "\r") if ending in text), "\n")
    gap = next(newline * n for n in (0, 1, 2) if (text + newline * n).endswith(newline * 2))
    appended = text + gap + f"{table}\n".replace("\n", newline)
    with contextlib.suppress(tomllib.TOMLDecodeError):
        _parse(appended)
        return appended

    mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
    document = tomlkit.parse(text.removeprefix(mark))
    for section, entries in tomllib.loads(table).items():
        for name, entry in entries.items():
            inline: Any = document[section]
            inline[name] = _inline(entry)
    return mark + document.as_string()


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(item) for key, item in value.items()})
    return table


def _replace(path: Path, data: bytes) -> Config:
    """Replace the file by one with the same owner and permissions, if that loads as a config."""
    path.open("r+b").close()  # a rename would replace even a file that its owner has protected
    before = path.stat()
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    draft = Path(name)
    try:
        with open(descriptor, "wb") as file:
            now = os.fstat(descriptor)
            if (now.st_uid, now.st_gid) != (before.st_uid, before.st_gid):
                os.fchown(descriptor, before.st_uid, before.st_gid)
            shutil.copystat(path, draft)  # the mode, and any access control list
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        try:
            config = load_without_secrets(draft)
        except ConfigError as error:
            raise not_loadable(error) from None
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return config
