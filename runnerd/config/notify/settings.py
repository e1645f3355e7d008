"""The model of the [notify] section."""

import re
import shlex
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from runnerd.config.fields import LocalPath, Section, Several, Text, base_dir, read_secret
from runnerd.config.locate import local_path

_MAX_URLS = 10  # each is sent to by a process of its own
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}://[^\x00-\x1f]*")
_COMMENT = re.compile(r"(?:^|\s)#.*")  # a # within a URL starts a channel's name
_SHELL_OPERATOR = re.compile(r"[|&;<>]")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_NOT_A_URL = "is not one of Apprise's URLs, which look like slack://... or mailto://..."


class Url(NamedTuple):
    """One of Apprise's URLs."""

    key: str  # "notify.urls" or "notify.urls_file"
    position: str  # such as "URL 2" or "line 5"
    secret: SecretStr


class Notify(Section):
    """A command, Apprise's URLs, or both. Every message goes to each of them."""

    command: tuple[Text, ...] = Field((), repr=False)  # its arguments may hold a secret
    urls: Several[SecretStr] = ()
    urls_file: LocalPath | None = None

    @field_validator("command", mode="before")
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        """Split a command that is given as text into words, as a shell would."""
        if not isinstance(value, str):
            return value
        try:
            words = shlex.split(value)
        except ValueError:
            raise ValueError("has a quote that is not closed") from None
        if _SHELL_OPERATOR.search(_QUOTED.sub("", value)):
            raise ValueError(
                "runs without a shell, so | & ; < and > must be in quotes; "
                'for a pipe or a redirection, write ["sh", "-c", "..."]'
            )
        return words

    @field_validator("command")
    @classmethod
    def _find_program(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        if not words or not words[0]:
            raise ValueError("must not be empty")
        program, *arguments = words
        if _URL.fullmatch(program):
            raise ValueError("should be a program; a URL goes in urls")
        if "/" in program:
            program = str(local_path(program, base_dir.get(Path())))
        return program, *arguments

    @field_validator("urls_file", mode="before")
    @classmethod
    def _check_is_no_url(cls, value: Any) -> Any:
        """Catch this slip here, as the error about a missing file would quote the URL."""
        if isinstance(value, str) and "://" in value:
            raise ValueError("should be the path of a file; a URL goes in urls")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.command and not self.all_urls:
            raise ValueError("set command, urls or urls_file")
        for key, position, secret in self.all_urls:
            if not _URL.fullmatch(secret.get_secret_value()):
                raise ValueError(f"{position} of {key.removeprefix('notify.')} {_NOT_A_URL}")
        if len(self.all_urls) > _MAX_URLS:
            raise ValueError(f"there may be at most {_MAX_URLS} URLs")
        return self

    @cached_property
    def all_urls(self) -> tuple[Url, ...]:
        """The URLs of `urls` and then those of `urls_file`, each once."""
        found = [
            Url("notify.urls", f"URL {number}", SecretStr(url.get_secret_value().strip()))
            for number, url in enumerate(self.urls, start=1)
        ]
        if self.urls_file:
            found += _read_urls(self.urls_file)
        return tuple({url.secret: url for url in found}.values())


def _read_urls(path: Path) -> list[Url]:
    """Return the URLs in a file that has one on each line, and perhaps comments."""
    lines = read_secret(path, keep_blank_lines=True).get_secret_value().split("\n")
    found = [
        Url("notify.urls_file", f"line {number}", SecretStr(url))
        for number, line in enumerate(lines, start=1)
        if (url := _COMMENT.sub("", line).strip())
    ]
    if not found:
        raise ValueError(f"{path} has only comments; write a URL on each line")
    return found
