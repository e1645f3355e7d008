"""Loading a config without reading any secret, for commands that do not call GitHub."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runnerd.backends import registry
from runnerd.config.backends import BackendBase
from runnerd.config.load import build_from_file
from runnerd.config.locate import read_toml
from runnerd.config.settings import Config

_APP_KEYS = ("app_id", "private_key_file")


def load_without_secrets(path: Path, for_login: bool = False) -> Config:
    """Return the config with placeholders for its credentials. Its secret files need not exist.

    With `for_login`, the backends keep the files that it takes to reach their machines.
    """
    values = read_toml(path)
    _replace_secrets(values)
    if not for_login:
        _drop_backends_files(values)
    with _no_app_in_environment():
        return build_from_file(values, path)


def _replace_secrets(values: dict[str, Any]) -> None:
    """Change the file's values in place. They are not validated yet, so any may be malformed."""
    # A secret that is given wins over its file, which is then never opened.
    if isinstance(github := values.setdefault("github", {}), dict):
        values["github"] = {k: v for k, v in github.items() if k not in _APP_KEYS} | {"token": "-"}
    if isinstance(webhook := values.get("webhook"), dict):
        webhook["secret"] = "-"
    if isinstance(notify := values.get("notify"), dict) and notify.pop("urls_file", None):
        notify["urls"] = "placeholder://"


def _drop_backends_files(values: dict[str, Any]) -> None:
    backends = values.get("backends")
    for table in backends.values() if isinstance(backends, dict) else ():
        if isinstance(table, dict):
            entry = registry.TYPES.get(str(table.get("type")))
            (entry.settings if entry else BackendBase).drop_private_files(table)


@contextlib.contextmanager
def _no_app_in_environment() -> Iterator[None]:
    """Hide the variables that name a GitHub App, which would clash with the placeholder token."""
    names = [
        name for name in os.environ if name.lower().removeprefix("runnerd_github__") in _APP_KEYS
    ]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
