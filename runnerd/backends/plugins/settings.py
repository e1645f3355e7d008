"""The models of a plug-in's [backends.NAME] section, and of its table in a pool."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ConfigDict, ValidationError, create_model, model_validator

from runnerd.backends.plugins.description import Plugin
from runnerd.backends.plugins.guard import Guard, PluginError
from runnerd.config.backends import BackendBase, Traits
from runnerd.config.backends.batch import BatchOptions, BatchSettings
from runnerd.config.fields import BadSetting, Section
from runnerd.config.pools import Pool
from runnerd.model import Shape

Model = TypeVar("Model", bound=Section)


def settings_of(plugin: Plugin, guard: Guard) -> type[BatchSettings]:
    """Return the plug-in's settings, with the rules that hold for every plug-in."""
    scheduler, sizes = plugin.dialect.profile.name, {*plugin.sizes, "time"}

    class Settings(_guarded(plugin.settings, [BatchSettings, BackendBase], guard)):  # type: ignore[misc]
        def why_not_sized(self, key: str, pool: Pool) -> str:
            if key not in sizes:
                return f"the plug-in for {scheduler} cannot ask for {key}; remove this key"
            return str(super().why_not_sized(key, pool))

        def pool_problems(self, pool: Pool) -> Iterator[str]:
            if pool.hosts:
                yield f"hosts: {scheduler} chooses the node; remove this key"
            if pool.gpus and (why := self.why_not_sized("gpus", pool)):
                yield f"gpus: {why}"
            elif pool.gpus == "all":
                yield f"gpus: {scheduler} needs a count"
            yield from super().pool_problems(pool)

    return _of_type(Settings, guard.name, guard.name, scheduler)


def table_of(plugin: Plugin, guard: Guard) -> type[BatchOptions]:
    return _guarded(plugin.options, [BatchOptions], guard)


def missing_settings(name: str, options_key: str) -> type[BatchSettings]:
    """Return settings for a plug-in that cannot be loaded. They take any key that it may have."""

    class Settings(BatchSettings):
        model_config = ConfigDict(extra="ignore")

    return _of_type(Settings, name, options_key, name)


def missing_table(error: PluginError) -> type[BatchOptions]:
    """Return a table for a plug-in that cannot be loaded. It takes any key, and pauses its pool."""

    class Options(BatchOptions):
        model_config = ConfigDict(extra="allow")

        @property
        def args_ask_for_gpus(self) -> bool:
            return bool(self.model_extra)  # they may, and a pool with a budget must still load

        def bad_settings(self, shape: Shape) -> list[BadSetting]:
            return [BadSetting("backend", error.problem, error.fix)]

    return Options


def _of_type(
    base: type[BatchSettings], name: str, options_key: str, scheduler: str
) -> type[BatchSettings]:
    only_name: Any = Literal[name]
    settings = create_model(base.__name__, __base__=base, type=(only_name, ...))
    settings.options_key = options_key
    settings.traits = Traits(scheduler, chooses_node=True, release_returns_early=True)
    return settings


def _guarded(model: type[Model], ours: Sequence[type[Section]], guard: Guard) -> type[Model]:
    """Return a subclass in which validators, and what overrides a method of `ours`, are guarded."""

    def validate(_model: type, value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            with guard.calling(f"a validator of {model.__name__}", ValidationError):
                return handler(value)
        except PluginError as error:
            guard.settings_error = guard.settings_error or error
            raise ValueError(str(error)) from None

    members: dict[str, Any] = {"__module__": __name__}
    members["_guard_validators"] = model_validator(mode="wrap")(classmethod(validate))  # type: ignore[arg-type]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        usual, own = inspect.getattr_static(ours[0], name), inspect.getattr_static(model, name)
        if own is not usual and (inspect.isfunction(usual) or isinstance(usual, property)):
            members[name] = _with_fallback(f"{model.__name__}.{name}", own, usual, guard)
    return type(model.__name__, (model,), members)


def _with_fallback(what: str, own: Any, usual: Any, guard: Guard) -> Any:
    """Return a method or property that answers as `own` does or, if that fails, as `usual` does."""
    is_property = isinstance(usual, property)
    function = usual.fget if is_property else usual
    kind = function.__annotations__["return"]

    def answer(self: Section, *args: Any, **named: Any) -> Any:
        try:
            with guard.calling(what):
                value = own.__get__(self, type(self))
                value = value if is_property else value(*args, **named)
                if get_origin(kind) is Iterator:
                    item: Any = get_args(kind)[0]
                    return iter([guard.checked(what, each, item) for each in value])
                return guard.checked(what, value, kind)
        except PluginError as error:
            guard.settings_error = guard.settings_error or error
            return function(self, *args, **named)

    return property(answer) if is_property else answer
