"""The types of backend, and where the parts of each are.

This is the only place that lists them. The config imports this module, and so do commands that
must start fast, so it imports a backend's modules only when they are asked for. The same goes for
plug-ins, which are not even looked for while a config names only the types in `TYPES`.
"""

import contextlib
import importlib
import pkgutil
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from runnerd.backends.plugins.loading import Loaded
    from runnerd.config.backends import BackendBase

ENTRY_POINT_GROUP = "runnerd.schedulers"


@dataclass(frozen=True)
class BackendType:
    """One type of backend. Its package has modules with fixed names, one for each property."""

    package: str
    settings_class: str  # as "MODULE:CLASS"
    is_scheduler: bool = False  # it has a `dialect` for the batch backend, and no `backend`
    has_interview: bool = False

    @property
    def settings(self) -> "type[BackendBase]":
        """The model of its [backends.NAME] section."""
        return cast("type[BackendBase]", pkgutil.resolve_name(self.settings_class))

    @property
    def backend(self) -> ModuleType:
        """The backend itself, which that module's function `create` makes."""
        return self._module("backend")

    @property
    def dialect(self) -> ModuleType:
        """A scheduler's commands and parsers, as that module's `DIALECT`."""
        return self._module("dialect")

    @property
    def checks(self) -> ModuleType:
        """What `runnerd check` tests on such a backend."""
        return self._module("checks")

    @property
    def interview(self) -> ModuleType | None:
        """What `runnerd init` detects and asks about such a scheduler, if anything."""
        return self._module("interview") if self.has_interview else None

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")


# By the `type` of a [backends.NAME] section.
TYPES = {
    "slurm": BackendType(
        "runnerd.backends.slurm",
        "runnerd.config.slurm.settings:SlurmBackend",
        is_scheduler=True,
        has_interview=True,
    ),
    "htcondor": BackendType(
        "runnerd.backends.htcondor",
        "runnerd.config.htcondor.settings:HTCondorBackend",
        is_scheduler=True,
        has_interview=True,
    ),
    "pbs": BackendType(
        "runnerd.backends.pbs",
        "runnerd.config.pbs.settings:PbsBackend",
        is_scheduler=True,
        has_interview=True,
    ),
    "hosts": BackendType("runnerd.backends.hosts", "runnerd.config.backends.hosts:HostsBackend"),
    "tpu": BackendType("runnerd.backends.tpu", "runnerd.config.backends.tpu:TpuBackend"),
}

# The plug-ins that this process has loaded, by their `type`.
PLUGINS: "dict[str, Loaded]" = {}


def installed_plugins(with_ignored: bool = False) -> "dict[str, list[EntryPoint]]":
    """Return the plug-ins' entry points by name, and import none. A name in TYPES is ignored."""
    found: dict[str, list[EntryPoint]] = {}
    for entry_point in _entry_points():
        if with_ignored or entry_point.name not in TYPES:
            found.setdefault(entry_point.name, []).append(entry_point)
    return dict(sorted(found.items()))


def _entry_points() -> "list[EntryPoint]":
    """Return our group's entry points, and skip any package whose file of them is damaged."""
    from importlib import metadata

    importlib.invalidate_caches()  # a package may have been installed since the daemon started
    by_package: dict[str, metadata.EntryPoints] = {}
    for package in metadata.distributions():  # `metadata.entry_points` would fail as a whole
        with contextlib.suppress(OSError, ValueError, TypeError):
            if offered := package.entry_points.select(group=ENTRY_POINT_GROUP):
                by_package.setdefault(package.name, offered)  # the first on the path is imported
    return [entry_point for offered in by_package.values() for entry_point in offered]


def load_plugin(name: str) -> "Loaded | None":
    """Put the plug-in of this name in PLUGINS, even if it is broken. None means there is none."""
    if not (entry_points := installed_plugins().get(name)):
        return None
    loading = importlib.import_module("runnerd.backends.plugins.loading")
    PLUGINS[name] = loading.load(name, entry_points)
    return PLUGINS[name]


def settings_classes() -> "dict[str, type[BackendBase]]":
    """Return the model of each type's section, with those of the loaded plug-ins."""
    built_in = {name: entry.settings for name, entry in TYPES.items()}
    return built_in | {name: loaded.settings for name, loaded in PLUGINS.items()}


def by_options_key() -> "dict[str, type[BackendBase]]":
    """Return the settings classes that have a table in each pool, by the key of that table."""
    classes = settings_classes().values()
    return {settings.options_key: settings for settings in classes if settings.options_key}
