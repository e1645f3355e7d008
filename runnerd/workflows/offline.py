"""The config and the repository, as far as routing needs them: with no secret read."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runnerd.config.fields import base_dir, suggest
from runnerd.config.github import scope_name
from runnerd.config.load import build
from runnerd.config.locate import ConfigError, read_toml
from runnerd.config.settings import Config

_APP_KEYS = ("app_id", "private_key_file")


def load(path: Path) -> Config:
    """Its credentials are placeholders, so it is fit for nothing that connects."""
    values = read_toml(path)
    _replace_secrets(values)
    token = base_dir.set(path.parent)
    try:
        with _no_app_in_environment():
            return build(values, str(path))
    finally:
        base_dir.reset(token)


def _replace_secrets(values: dict[str, Any]) -> None:
    # A secret that is given wins over its file, which is then never opened.
    if isinstance(github := values.setdefault("github", {}), dict):
        values["github"] = {k: v for k, v in github.items() if k not in _APP_KEYS} | {"token": "-"}
    if isinstance(webhook := values.get("webhook"), dict):
        webhook["secret"] = "-"
    backends = values.get("backends")
    for backend in backends.values() if isinstance(backends, dict) else ():
        if isinstance(backend, dict):
            backend.pop("ssh_config", None)
            if backend.get("type") == "tpu":
                backend.pop("credentials_file", None)
                backend["default_credentials"] = True


@contextlib.contextmanager
def _no_app_in_environment() -> Iterator[None]:
    names = [
        name for name in os.environ if name.lower().removeprefix("runnerd_github__") in _APP_KEYS
    ]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def repository(config: Config, given: str | None, workflow: Path) -> str:
    """The one given, or the checkout's if the config serves it, or the config's first."""
    scopes = config.github.scopes
    patterns = [pattern for scope in scopes for pattern in scope.patterns]
    name = _repository_name(_origin(workflow) if given is None else given)
    if name and any(scope.covers(name) for scope in scopes):
        return name
    if given is None:
        return patterns[0]
    if not name:
        raise ConfigError(f"--repository should be OWNER/REPO, not {given!r}")
    raise ConfigError(f"github.scopes does not cover {name}{suggest(name, patterns)}")


def _repository_name(text: str) -> str:
    try:
        name = scope_name(text)
    except ValueError:
        return ""
    return name if "/" in name else ""


def _origin(workflow: Path) -> str:
    directory = workflow if os.path.isdir(workflow) else workflow.parent
    command = ["git", "-C", str(directory), "config", "--get", "remote.origin.url"]
    try:
        return os.fsdecode(subprocess.run(command, capture_output=True, timeout=5).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return ""
