"""Everything that `runnerd init` has learnt, from which it drafts the config."""

from dataclasses import dataclass, field
from typing import Any

from runnerd.backends.interviews import Hardware
from runnerd.config.github import Scope

GITHUB = "https://github.com"
BOXES = "hosts"  # the type of backend for machines with no scheduler


@dataclass
class Answers:
    url: str
    scope: Scope
    app_id: str | None
    secret: str = field(repr=False)  # the token, or the App's private key
    hardware: Hardware | None = None  # None until the user has chosen where jobs run
    name: str = ""  # the pool's
    backend: dict[str, Any] = field(default_factory=dict)  # keys that any type of backend has
    pool: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # printed when the config has been written
    has_backend: bool = False  # the config has the backend already, so only the pool is new
