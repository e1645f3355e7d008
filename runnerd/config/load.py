"""Loading a config, with every problem named by its key."""

import contextlib
import copy
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from runnerd.backends import registry
from runnerd.config import plugins
from runnerd.config.backends import LOCAL
from runnerd.config.fields import SeveralProblems, base_dir, suggest
from runnerd.config.locate import ConfigError, read_toml
from runnerd.config.settings import Config, no_such_backend
from runnerd.text import printable

_MOST_PROBLEMS = 50
_INLINE_SECRETS = (("github", "token"), ("webhook", "secret"), ("notify", "urls"))
# A pool that has misspelt one of these is not checked further. Without the key, it would only get
# more errors that have the same cause.
_KEYS_THAT_OTHERS_NEED = ("backend", "scopes", "gpus", "container", "allow_unconfined", "tpu")
# Plainer words for pydantic's types of error.
_WORDING = {
    "missing": "is missing",
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
    "string_type": "should be text in quotes",
    "string_pattern_mismatch": "is empty, or has a character that is not allowed",
    "int_type": "should be a whole number, without quotes",
    "tuple_type": "should be a list, in [ ]",
    "dict_type": "should be a table",
    "model_type": "should be a table",
    "model_attributes_type": "should be a table",
}


def load(path: Path) -> Config:
    """Return the config in a file, or raise a ConfigError that lists all of its problems."""
    values = read_toml(path)
    config = build_from_file(values, path)
    for name, backend in config.backends.items():
        if (needed := backend.requires) and not _is_installed(needed.module):
            problem = _needs(backend.traits.name, needed.package, needed.extra)
            raise ConfigError(f"{path}: backends.{name}: {problem}")
    if config.notify and config.notify.all_urls and not _is_installed("apprise"):
        key = config.notify.all_urls[0].key
        raise ConfigError(f"{path}: {key}: {_needs('sending to a URL', 'apprise', 'notify')}")
    if any(key in values.get(section, ()) for section, key in _INLINE_SECRETS):
        config.note_secret_source(path)
    return config


def _needs(what: str, package: str, extra: str) -> str:
    return (
        f"{what} needs {package}; run: "
        f"pip install 'runnerd[{extra}]', or: pipx inject runnerd {package}"
    )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # not even its parent package is there
        return False


def build_from_file(values: dict[str, Any], path: Path) -> Config:
    """Like `build`, for values whose relative paths start at that file's directory."""
    token = base_dir.set(path.parent)
    try:
        return build(values, str(path))
    finally:
        base_dir.reset(token)


def build(values: dict[str, Any], source: str) -> Config:
    """Validate a config's values. `source` is what an error calls them, such as a file's name."""
    # pydantic-settings would take a key that starts with _ for an option of its own.
    unknown = [f"{key}: unknown key" for key in values if key.startswith("_")]
    values = {key: value for key, value in values.items() if not key.startswith("_")}
    named = plugins.load_named(values)
    while True:
        config, problems = _validate(plugins.model_for(named), plugins.with_tables(values, named))
        if not plugins.disable_failed(named, config):
            break
    problems = unknown + problems
    if config and not problems:
        return config
    lines = [printable(problem) for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append("and more; correct these first")
    separator = " " if len(lines) == 1 else "\n  "
    raise ConfigError(separator.join([f"{source}:", *lines]), problems=lines)


def _validate(model: type[Config], values: dict[str, Any]) -> tuple[Config | None, list[str]]:
    """Return the config, if each of its sections is valid, and all of its problems."""
    try:
        config = model(**values)
    except ValidationError as error:
        errors = error.errors()
        return None, _describe_all(model, errors) + _problems_of_the_rest(model, values, errors)
    return config, list(config.problems())


def _problems_of_the_rest(
    model: type[Config], values: dict[str, Any], errors: list[ErrorDetails]
) -> list[str]:
    """Run the checks that span sections on the valid part of a config that has errors."""
    rest = copy.deepcopy(values)
    with contextlib.suppress(ValidationError, LookupError, TypeError, AttributeError):
        for error in errors:
            _leave_out(rest, error)
        return list(model(**rest).problems()) + _unknown_backends(values, rest["pools"])
    return _unknown_backends(values, ())


def _unknown_backends(values: dict[str, Any], checked: Collection[str]) -> list[str]:
    """Return a problem for each pool, other than those `checked`, whose backend does not exist."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        known = [*values.get("backends", ()), LOCAL]
        return [
            f"pools.{name}.{no_such_backend(pool['backend'], known)}"
            for name, pool in values["pools"].items()
            if name not in checked and pool.get("backend", LOCAL) not in known
        ]
    return []


def _leave_out(values: dict[str, Any], error: ErrorDetails) -> None:
    """Remove from the values the key or section that has the error, and what depends on it."""
    match error["loc"]:
        case ("pools", name, key) if error["type"] == "extra_forbidden" and not suggest(
            str(key), _KEYS_THAT_OTHERS_NEED
        ):
            values["pools"].get(name, {}).pop(key, None)
        case ("pools", name, *_):
            values["pools"].pop(name, None)
        case ("backends", name, *_):
            values["backends"].pop(name, None)
            values["pools"] = {n: p for n, p in values["pools"].items() if p.get("backend") != name}
        case ("github", *_):
            values["github"] = {"scopes": values["github"]["scopes"], "token": "left-out"}
        case (key, *_):
            values.pop(str(key), None)


def _describe_all(model: type[Config], errors: list[ErrorDetails]) -> list[str]:
    # pydantic calls a list too short once it has dropped the list's bad items.
    parents = {error["loc"][:n] for error in errors for n in range(len(error["loc"]))}
    kept = [e for e in errors if e["type"] != "too_short" or e["loc"] not in parents]
    return [line for error in kept[: _MOST_PROBLEMS + 1] for line in _describe(model, error)]


def _describe(model: type[Config], error: ErrorDetails) -> list[str]:
    """Return a line of "KEY: PROBLEM" for each problem in one of pydantic's errors."""
    location = list(error["loc"])
    if location[:1] == ["backends"] and len(location) > 2:
        del location[2]  # the backend's type, which is no key
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.200}" for part in location)
    return [f"{key[1:]}: {problem}" for problem in _problems_in(model, error)]


def _problems_in(model: type[Config], error: ErrorDetails) -> list[str]:
    kind, context = error["type"], error.get("ctx", {})
    if kind == "value_error":  # from a validator of ours
        raised = context["error"]
        return raised.problems if isinstance(raised, SeveralProblems) else [str(raised)]
    if kind == "extra_forbidden":
        *table, key = error["loc"]
        return ["unknown key" + suggest(str(key), _keys_at(model, table))]
    if kind in ("union_tag_not_found", "union_tag_invalid"):
        known, given = [*registry.TYPES, *registry.installed_plugins()], str(context.get("tag", ""))
        *others, last = (f'"{name}"' for name in known)
        hint = suggest(given.lower(), known)
        if given and not hint:
            hint = "; for another scheduler, install its plug-in where runnerd is installed"
        return [f"needs type = {', '.join(others)} or {last}{hint}"]
    return [_WORDING.get(kind) or error["msg"].removeprefix("Input ")]


def _keys_at(config: type[Config], location: list[str | int]) -> list[str]:
    """Return the keys that are allowed in the table at one of pydantic's locations."""
    models: list[type[BaseModel]]
    match location:
        case ["backends", _, str(backend_type), *inner]:
            models = [registry.settings_classes()[backend_type]]
        case ["pools", _, *inner]:
            models = _models_in(config.model_fields["pools"].annotation)
        case _:
            models, inner = [config], location
    for part in map(str, inner):
        fields = [model.model_fields[part] for model in models if part in model.model_fields]
        models = [model for field in fields for model in _models_in(field.annotation)] or models
    named = (item for model in models for item in model.model_fields.items())
    return [str(field.validation_alias or key) for key, field in named]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    """Return the models in a type annotation, such as the one in `Container | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for inner in get_args(annotation) for model in _models_in(inner)]
