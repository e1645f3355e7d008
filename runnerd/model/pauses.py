"""Pauses: an operator's orders to start nothing in some place, or for some repository."""

from dataclasses import dataclass
from enum import StrEnum


class PauseKind(StrEnum):
    """What can be paused. The values are stored, and are part of `status --json`."""

    ALL = "all"  # every pool; its subject is empty
    BACKEND = "backend"
    POOL = "pool"
    HOST = "host"  # or a cloud's zone
    REPOSITORY = "repository"  # its subject is in lower case


def pause_name(kind: str, subject: str) -> str:
    """Return the name under which a pause is stored. `kind` is a PauseKind."""
    return f"{kind} {subject}".rstrip()


@dataclass(frozen=True, slots=True)
class Pause:
    """What `runnerd pause` records. It lasts until `runnerd resume` ends it."""

    name: str  # made by pause_name, and taken apart only by `kind` and `subject`
    note: str  # the operator's --reason
    created_at: float
    ended_at: float | None = None

    @property
    def kind(self) -> str:
        """A PauseKind."""
        return self.name.partition(" ")[0]

    @property
    def subject(self) -> str:
        """The name of what is paused."""
        return self.name.partition(" ")[2]

    @property
    def title(self) -> str:
        """What is paused, such as "pool a100" or "all pools"."""
        return "all pools" if self.kind == PauseKind.ALL else self.name

    @property
    def reason(self) -> str:
        """What `status` says of a job that this pause keeps waiting."""
        verb, arguments = "is", self.subject
        if self.kind == PauseKind.ALL:
            verb, arguments = "are", "--all"
        elif self.kind == PauseKind.BACKEND:  # a pool or a host often has the same name
            arguments = f"--backend {self.subject}"
        note = f" ({self.note})" if self.note else ""
        return f"{self.title} {verb} paused{note}; undo that with: runnerd resume {arguments}"

    def closes_pool(self, pool: str, backend: str) -> bool:
        """Return whether this pause stops the whole of a pool, which is on that backend."""
        whole = ((PauseKind.ALL, ""), (PauseKind.BACKEND, backend), (PauseKind.POOL, pool))
        return (self.kind, self.subject) in whole
