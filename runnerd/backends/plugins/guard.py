"""Calling a plug-in's code, and holding its answers to their types."""

import contextlib
import dataclasses
import functools
import os
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import runnerd
from runnerd.backends.protocol import BackendError
from runnerd.text import one_line

T = TypeVar("T")

_OUR_CODE = os.path.dirname(runnerd.__file__) + os.sep


class PluginError(BackendError):
    """A plug-in is at fault, and neither the scheduler nor the config."""

    code = "plugin-broken"


class Guard:
    """Blames one plug-in for what goes wrong in its code."""

    def __init__(self, name: str, package: str) -> None:
        self.name = name
        self.package = package  # with its version
        # The first mistake in its settings' code, whose callers expect no error. While it is set,
        # the plug-in's pools start nothing.
        self.settings_error: PluginError | None = None

    def error(self, problem: str, fix: str = "") -> PluginError:
        """Return the error for a problem, which continues the sentence "The plug-in ..."."""
        fix = fix or "upgrade that package or tell its authors"
        return PluginError(
            f"the plug-in {self.name}, from the package {self.package}, {problem}",
            fix=f"{fix}, and then restart the daemon",
        )

    @contextlib.contextmanager
    def calling(self, what: str, *expected: type[Exception]) -> Iterator[None]:
        """Turn whatever the block raises into a PluginError, except for the `expected` errors."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, (PluginError, *expected)):
                raise
            raise self.error(f"fails in {what}: {_describe(error)}") from error

    def checked(self, what: str, value: T, kind: Any) -> T:
        """Return the value, or raise PluginError if it does not fit the type annotation `kind`."""
        if wrong := misfit(value, kind):
            raise self.error(f"gives a wrong value in {what}: {wrong}")
        return value


def misfit(value: Any, kind: Any) -> str:
    """Return which part of a value does not fit a type annotation, or "" if all do."""
    origin, parameters = get_origin(kind), get_args(kind)
    if kind is Any:
        return ""
    if origin in (Union, types.UnionType):
        wrong = [misfit(value, choice) for choice in parameters]
        return wrong[0] if all(wrong) else ""
    wanted: Any = origin or kind or types.NoneType
    accepted: Any = (int, float) if wanted is float else wanted
    is_text_for_list = origin and isinstance(value, str)
    if is_text_for_list or not isinstance(value, accepted):
        return f"{one_line(repr(value))[:60]} is no {wanted.__name__}"
    if isinstance(value, Mapping) and origin:
        parts = [misfit(key, parameters[0]) or misfit(value[key], parameters[1]) for key in value]
    elif origin:  # all of our tuples have one type of item
        parts = [misfit(item, parameters[0]) for item in value]
    else:
        found = ((name, misfit(getattr(value, name), hint)) for name, hint in _fields(wanted))
        parts = [f"{wanted.__name__}.{name}: {part}" for name, part in found if part]
    return next(filter(None, parts), "")


@functools.cache
def _fields(kind: type) -> list[tuple[str, Any]]:
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return list(get_type_hints(kind).items()) if has_fields else []


def _describe(error: BaseException) -> str:
    """Return an exception in one line, with the last place in code that is not runnerd's."""
    text = one_line(traceback.format_exception_only(error)[-1])
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno) for frame in frames]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    not_theirs = (_OUR_CODE, "<", contextlib.__file__)
    for file, line in reversed(places):
        if not file.startswith(not_theirs) and f"{os.sep}importlib{os.sep}" not in file:
            return f"{text} ({os.path.basename(file)}, line {line})"
    return text
