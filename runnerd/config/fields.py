"""Kinds of value that several sections share."""

import difflib
import ipaddress
import re
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from runnerd.config.durations import parse_duration
from runnerd.config.locate import ConfigError, local_path, read_text

# The directory of the file being loaded. pydantic-settings passes no context to validators.
base_dir: ContextVar[Path] = ContextVar("base_dir")
_MAX_MEMORY_DIGITS = 12


class Section(BaseModel):
    """A table of the config file. It is frozen, and an unknown key in it is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    # The keys that the first release's digests include even at their defaults, with spaces between.
    # A class adds to those of its bases. Never add a key, and never set this on a new class:
    # either would change the digests, and so outdate every stored record.
    first_release_keys: ClassVar[str] = ""


class SeveralProblems(ValueError):
    """What a validator raises to report each of a table's problems on a line of its own."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class BadSetting(NamedTuple):
    """A setting that cannot work, in a config that must load because an earlier release took it.

    It pauses its pool and fails `runnerd check`.
    """

    key: str  # within the pool's table, such as "slurm.args"
    problem: str
    fix: str


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean X?" for a choice that is close to the word, or else nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def read_secret(path: Path, keep_blank_lines: bool = False) -> SecretStr:
    """Return a secret file's text. It raises ValueError, which pydantic reports under the key."""
    try:
        text = read_text(path)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return SecretStr(text if keep_blank_lines else text.strip())


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _local_path(value: Any) -> Path:
    if not isinstance(value, str | Path) or not str(value) or "\0" in str(value):
        raise ValueError("should be a path in quotes")
    return local_path(str(value), base_dir.get(Path()))


def is_backend_path(text: str) -> bool:
    """Return whether the text starts with /, ~/ or a variable, as a path on a backend must."""
    return bool(re.match(r"/|~/|\$([A-Za-z_]|\{[A-Za-z_]\w*\})", text))


def _backend_path(text: str) -> str:
    if not is_backend_path(text):
        raise ValueError(
            f"{text!r} is a path on the backend, so it must start with /, ~/ or a $VARIABLE"
        )
    return text.rstrip("/") or "/"


def _bindable_path(text: str) -> str:
    if found := re.search(r"[:,%\\]", text):
        raise ValueError(
            f"schedulers and container engines cannot take a path with {found[0]} in it"
        )
    return text


def parse_memory(value: Any) -> str:
    """Return an amount of memory as a whole number and one letter, such as "60G"."""
    match = re.fullmatch(r"([0-9]+) ?([KMGT])I?B?", str(value).strip().upper())
    if not match:
        raise ValueError('should be a whole number with a unit, such as "60G"')
    return match[1] + match[2]


def _some_memory(memory: str) -> str:
    if len(memory) > _MAX_MEMORY_DIGITS or not int(memory[:-1]):
        raise ValueError('should be more than zero and fit in a machine, such as "60G"')
    return memory


T = TypeVar("T")

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Word = Annotated[str, Field(pattern=r"^[^\s\x00]+$")]
Count = Annotated[int, Field(ge=1, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
DurationOrZero = Annotated[float, BeforeValidator(parse_duration)]
Duration = Annotated[DurationOrZero, AfterValidator(_positive)]
Memory = Annotated[str, BeforeValidator(parse_memory), AfterValidator(_some_memory)]
# On this machine. A relative path starts at the config file.
LocalPath = Annotated[Path, BeforeValidator(_local_path)]
# On the backend, which expands ~ and variables.
BackendPath = Annotated[Text, AfterValidator(_backend_path)]
# The same, for a directory that goes into mount options and a scheduler's file name patterns.
BackendDir = Annotated[BackendPath, AfterValidator(_bindable_path)]
# For text that TOML makes easy to leave unquoted, such as a number.
MayBeUnquoted = BeforeValidator(lambda v: str(v).lower() if isinstance(v, int | float) else v)
# A list, where a lone item may stand without its brackets.
Several = Annotated[
    tuple[T, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | dict) else v)
]
