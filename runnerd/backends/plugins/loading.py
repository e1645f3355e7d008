"""Finding the installed plug-ins, and importing one."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

from runnerd.backends import registry
from runnerd.backends.batch.dialect import Dialect
from runnerd.backends.checks import BackendChecks
from runnerd.backends.plugins import settings
from runnerd.backends.plugins.description import Plugin
from runnerd.backends.plugins.dialects import GuardedDialect, MissingDialect
from runnerd.backends.plugins.guard import Guard, PluginError
from runnerd.config.backends.base import LOCAL, InheritedVariables
from runnerd.config.backends.batch import BatchOptions, BatchSettings
from runnerd.config.pools import Pool
from runnerd.config.settings import Config

_OPERATIONS = ("clusters_of", "cluster_of", "submit", "list_jobs", "cancel", "enter")
_SIZES = ("gpus", "cpus", "memory", "nodes", "tasks", "time")
_INIT_ANSWERS = (LOCAL, "ssh")  # `init --backend` takes these beside the types


@dataclass(frozen=True)
class Loaded:
    """A plug-in's parts, guarded. If it is broken, they are substitutes, and `error` is set."""

    guard: Guard
    settings: type[BatchSettings]
    table: type[BatchOptions]
    dialect: Dialect
    plugin: Plugin | None = None
    error: PluginError | None = None

    def try_on(self, config: Config) -> None:
        """Ask the plug-in about its pools now, so that a mistake shows in `guard` at load time."""
        for name, pool in config.pools.items():
            backend = config.backends.get(pool.backend)
            if backend and backend.type == self.guard.name:
                _ = pool.bad_settings, pool.probed_gpus, pool.has_gpus
                list(backend.pool_warnings(name, pool))
                try:
                    self.dialect.clusters_of(pool)
                    with self.guard.calling("writing its settings as JSON"):  # as digests do
                        _ = pool.model_dump_json(), backend.model_dump_json()
                except PluginError as error:
                    self.guard.settings_error = self.guard.settings_error or error

    def without_its_code(self) -> "Loaded":
        """Return substitutes for a plug-in whose settings' code has failed."""
        assert self.guard.settings_error
        return _unusable(self.guard.name, self.guard.package, self.guard.settings_error)


def load(name: str, entry_points: Sequence[metadata.EntryPoint]) -> Loaded:
    """Import the plug-in that these entry points of one name offer. This raises nothing."""
    guard = Guard(name, _package_of(entry_points[0]))
    try:
        if others := ", ".join(map(_package_of, entry_points[1:])):
            raise guard.error(f"has the same name as one from {others}", "uninstall all but one")
        if problem := _why_name_is_unusable(name):
            raise guard.error(problem, "have its authors rename its entry point")
        # What it prints must not spoil the output of --json.
        with guard.calling("its import"), contextlib.redirect_stdout(sys.stderr):
            plugin = entry_points[0].load()
        with guard.calling("its description"):
            _require_sound(plugin, guard)
            dialect = GuardedDialect(plugin.dialect, guard)
            models = settings.settings_of(plugin, guard), settings.table_of(plugin, guard)
            return Loaded(guard, *models, dialect, plugin)
    except PluginError as error:
        return _unusable(name, guard.package, error)


def ignored() -> Iterator[PluginError]:
    """Yield an error for each plug-in that has the name of a built-in type, which wins."""
    for name, entry_points in registry.installed_plugins(with_ignored=True).items():
        for entry_point in entry_points if name in registry.TYPES else ():
            problem = "is ignored, as runnerd has a type of that name itself"
            yield Guard(name, _package_of(entry_point)).error(problem, "uninstall that package")


def _unusable(name: str, package: str, error: PluginError) -> Loaded:
    key = f"table of {name}" if _is_pools_own(name) else name
    models = settings.missing_settings(name, key), settings.missing_table(error)
    return Loaded(Guard(name, package), *models, MissingDialect(name, error), error=error)


def _package_of(entry_point: metadata.EntryPoint) -> str:
    package = entry_point.dist
    return f"{package.name} {package.version}" if package else entry_point.value


def _is_pools_own(name: str) -> bool:
    return name in Pool.model_fields or hasattr(Pool, name) or name.startswith(("_", "model_"))


def _why_name_is_unusable(name: str) -> str:
    if _is_pools_own(name) or name in _INIT_ANSWERS:
        return "has a name that runnerd uses for something else"
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,29}", name):
        return "needs a name of at most 30 lower-case letters, digits, - and _"
    return ""


def _require_sound(plugin: object, guard: Guard) -> None:
    """Raise PluginError unless this is a Plugin, with the right kind of thing in each field."""
    if not isinstance(plugin, Plugin):
        raise guard.error(f"is a {type(plugin).__name__}, and should be a runnerd.plugin.Plugin")
    bases = {"options": BatchOptions, "settings": BatchSettings, "checks": BackendChecks}
    for field, base in bases.items():
        value = getattr(plugin, field)
        if not (isinstance(value, type) and issubclass(value, base)):
            raise guard.error(f"needs a subclass of {base.__name__} as its `{field}`")
        if not getattr(value, "__pydantic_complete__", True):
            value.model_rebuild()  # type: ignore[attr-defined]  # it names the undefined type
    if isinstance(plugin.dialect, type):
        raise guard.error("needs an instance as its `dialect`, and has a class")
    if missing := [op for op in _OPERATIONS if not callable(getattr(plugin.dialect, op, None))]:
        raise guard.error(f"has a dialect without {', '.join(missing)}")
    if not plugin.dialect.profile.name:
        raise guard.error("has a dialect whose profile has no name")
    re.compile(plugin.dialect.profile.container_variables)
    if not guard.checked("`programs`", plugin.programs, Sequence[str]):
        raise guard.error("names no `programs`")
    if not set(guard.checked("`sizes`", plugin.sizes, Sequence[str])) <= set(_SIZES):
        raise guard.error(f"has other `sizes` than {', '.join(_SIZES)}")
    # These go into the script that starts every backend's relay.
    rules = plugin.settings.inherited_variables
    guard.checked("inherited_variables", rules, InheritedVariables)
    for variable in (*rules.unset_prefixes, *rules.kept):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise guard.error(f"has {variable!r} in inherited_variables, which is no name")
