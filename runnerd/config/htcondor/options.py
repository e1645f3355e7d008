"""A pool's `htcondor` table."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from runnerd.config.backends.batch import BatchOptions
from runnerd.config.fields import MayBeUnquoted
from runnerd.config.htcondor.reserved import why_reserved

_COMMAND = re.compile(r"(\+|[Mm][Yy]\.)?[A-Za-z_][A-Za-z0-9_]*")
_QUOTED = re.compile(r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'""")


def _as_one_line(text: str) -> str:
    """Join the lines of a value, since a second line would be a submit command of its own."""
    line = re.sub(r"\s*[\n\r\t]\s*", " ", text).strip()
    if not line.isprintable():
        raise ValueError("should have no control characters")
    if line.endswith("\\"):
        raise ValueError("should not end with a backslash, which would join the next line to it")
    return line


Line = Annotated[str, MayBeUnquoted, AfterValidator(_as_one_line)]


class HTCondorOptions(BatchOptions):
    """What a pool asks of HTCondor, beside its size. Values are in the submit language."""

    requirements: Line = ""
    submit: dict[str, Line] = Field(default_factory=dict)

    @field_validator("requirements")
    @classmethod
    def _check_requirements(cls, expression: str) -> str:
        """It is put in parentheses beside our own condition, and must not break out of them."""
        depth = 0
        for bracket in re.findall(r"[()]", _QUOTED.sub("", expression)):
            depth += 1 if bracket == "(" else -1
            if depth < 0:
                break
        if depth:
            raise ValueError("its parentheses do not match")
        return expression

    @field_validator("submit")
    @classmethod
    def _check_commands(cls, commands: dict[str, str]) -> dict[str, str]:
        for name in commands:
            if not _COMMAND.fullmatch(name):
                raise ValueError(f'{name!r} is not a command, such as request_disk or "+Project"')
            if why := why_reserved(name):
                raise ValueError(f"{name} is not allowed: {why}")
        return commands

    @property
    def unquoted_attributes(self) -> list[str]:
        """The custom attributes that were probably meant to be strings, and lack the quotes."""
        word = re.compile(r"(?i)(?!(true|false|undefined)$)[a-z][\w-]*")
        return [
            name
            for name, value in self.submit.items()
            if name.lower().startswith(("+", "my.")) and word.fullmatch(value)
        ]
