"""The models for a config that names plug-ins.

Each plug-in has a model for its backends, and a table in the pools. `Config` and `Pool` cannot know
those, so such a config is an instance of subclasses that are made when it is loaded.
"""

import functools
import operator
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Discriminator, Field, create_model

from runnerd.backends import registry
from runnerd.config.backends import LOCAL
from runnerd.config.pools import Pool
from runnerd.config.settings import Config


def load_named(values: dict[str, Any]) -> list[str]:
    """Load the plug-ins whose types a config's raw values name, and return their names."""
    others = sorted(set(_types(values).values()) - registry.TYPES.keys())
    return [name for name in others if registry.load_plugin(name)]


def model_for(plugins: Collection[str]) -> type[Config]:
    """Return the class of a config that has these plug-ins, which are loaded."""
    if not plugins:
        return Config
    loaded = [registry.PLUGINS[name] for name in plugins]
    tables: dict[str, Any] = {one.settings.options_key: (one.table | None, None) for one in loaded}
    pool: Any = create_model("Pool", __base__=Pool, **tables)
    classes = [registry.settings_classes()[name] for name in (*registry.TYPES, *plugins)]
    backend: Any = Annotated[functools.reduce(operator.or_, classes), Discriminator("type")]
    return create_model(
        "Config",
        __base__=Config,
        backends=(dict[str, backend], Field(default_factory=dict)),
        pools=(dict[str, pool], Field(min_length=1)),
    )


def with_tables(values: dict[str, Any], plugins: Collection[str]) -> dict[str, Any]:
    """Return the values with an empty table in each pool that lacks its plug-in's.

    So the table's defaults and methods always apply, and a key that it requires is missed.
    """
    if not plugins or not isinstance(values.get("pools"), dict):
        return values
    types, pools = _types(values), dict(values["pools"])
    for name, pool in pools.items():
        kind = types.get(str(pool.get("backend", LOCAL)), "") if isinstance(pool, dict) else ""
        if kind in plugins:
            pools[name] = {registry.PLUGINS[kind].settings.options_key: {}} | pool
    return values | {"pools": pools}


def disable_failed(plugins: Collection[str], config: Config | None) -> bool:
    """Put substitutes in place of the plug-ins whose code has failed on a config's values.

    Return whether there were any. The values must then be validated again.
    """
    has_failed = False
    for name in plugins:
        loaded = registry.PLUGINS[name]
        if config:
            loaded.try_on(config)
        if loaded.guard.settings_error:
            registry.PLUGINS[name], has_failed = loaded.without_its_code(), True
    return has_failed


def _types(values: dict[str, Any]) -> dict[str, str]:
    """Return each backend's type. The values are not validated yet, so any may be malformed."""
    backends = values.get("backends")
    tables = backends.items() if isinstance(backends, dict) else ()
    found = {name: table.get("type") for name, table in tables if isinstance(table, dict)}
    return {name: kind for name, kind in found.items() if isinstance(kind, str)}
