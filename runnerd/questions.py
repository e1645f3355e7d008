"""How `runnerd init` gets an answer: from a flag, by asking at the terminal, or from a default.

This is outside `init/` because each scheduler asks its own questions, and a backend may not import
`init`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from pydantic import ValidationError

from runnerd.config.fields import suggest
from runnerd.config.locate import ConfigError

T = TypeVar("T")


@dataclass
class Flags:
    """The options given to `runnerd init`. None means that the option was left out."""

    scope: str | None = None
    repositories: str | None = None
    url: str | None = None
    token: str | None = field(default=None, repr=False)  # as read from stdin
    token_file: Path | None = None
    app_id: str | None = None
    private_key_file: Path | None = None
    backend: str | None = None
    partition: str | None = None
    account: str | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    engine: str | None = None
    image: str | None = None
    labels: str | None = None
    work_dir: str | None = None
    runner_dir: str | None = None
    allow_unconfined: bool = False
    runner_group: str | None = None
    cpus: str | None = None
    memory: str | None = None
    ssh: str | None = None
    ssh_config: Path | None = None
    ssh_client: str | None = None
    pool_name: str | None = None
    backend_name: str | None = None

    def first_given(self, names: Iterable[str]) -> str:
        """Return the first of these options that was given, as it is typed, or "" if none was."""
        return next((_as_typed(name) for name in names if getattr(self, name) is not None), "")


def _as_typed(name: str) -> str:
    return "--" + name.replace("_", "-")


class Terminal(Protocol):
    """Where the user reads questions and types answers."""

    def ask(self, question: str, default: str | None, secret: bool = False) -> str: ...

    def tell(self, text: str) -> None: ...


@dataclass(frozen=True)
class Questions:
    """Gets the answer for each flag. With no terminal, or with `yes`, defaults are taken."""

    flags: Flags
    terminal: Terminal | None
    yes: bool

    def explain(self, name: str, text: str) -> None:
        """Print `text`, but only if the user is about to be asked for the flag `name`."""
        if self.terminal and not self.yes and getattr(self.flags, name) is None:
            self.terminal.tell(text)

    def answer(
        self,
        name: str,
        question: str,
        default: str | None,
        parse: Callable[[str], T],
        obvious: bool = False,
    ) -> T:
        """Return the parsed value of the flag `name`, asking for it if it was left out.

        `parse` raises ValueError for a bad value. That repeats the question, or becomes a
        ConfigError if the value came from the flag. An `obvious` default is taken without asking.
        """
        given, flag = getattr(self.flags, name), _as_typed(name)
        takes_default = default is not None and (obvious or self.yes)
        while given is None and self.terminal and not takes_default:
            try:
                return parse(self.terminal.ask(question, default))
            except ValueError as error:
                self.terminal.tell(_describe(error))
        if given is None and default is None:
            raise ConfigError(
                "there is no terminal to ask on",
                code="no-terminal",
                fix=f"pass {flag} for: {question}",
            )
        try:
            return parse(str(default if given is None else given).strip())
        except ValueError as error:
            raise ConfigError(f"{flag}: {_describe(error)}") from None


def _describe(error: ValueError) -> str:
    """Return what is wrong with an answer. pydantic's own messages would mean little to a user."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    is_ours = first["type"] == "value_error"
    return str(first["ctx"]["error"]) if is_ours else "is empty, or malformed"


def one_of(choices: list[str]) -> Callable[[str], str]:
    """Return a parser that accepts only these words, and suggests the nearest for any other."""

    def parse(text: str) -> str:
        if text not in choices:
            hint = suggest(text, choices)
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}{hint}")
        return text

    return parse


def split_list(text: str) -> list[str]:
    """Split a list that is typed as `a,b`, or pasted from a workflow as `[a, "b"]`."""
    return re.findall(r"[^\s,\[\]\"']+", text)
