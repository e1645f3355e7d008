"""The [backends.NAME] sections.

Each type of backend has a settings class, which also answers questions about that type: its
`traits`, and the methods of `BackendBase`. So the planner and the commands never test which type
they have. The registry in `runnerd.backends.registry` says which types there are.
"""

import functools
import operator
from typing import Annotated, Any

from pydantic import Discriminator, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema

from runnerd.backends import registry
from runnerd.config.backends.base import (
    LOCAL,
    BackendBase,
    Host,
    InheritedVariables,
    Target,
    Traits,
    split_target,
)
from runnerd.config.backends.hosts import HostsBackend
from runnerd.config.backends.tpu import TpuBackend

__all__ = [
    "LOCAL",
    "BackendBase",
    "BackendConfig",
    "Host",
    "HostsBackend",
    "Target",
    "TpuBackend",
    "Traits",
    "inherited_variables",
    "split_target",
]


def inherited_variables() -> InheritedVariables:
    """Return the rules of all schedulers together.

    They apply on every machine, whatever its backend, since a plain host may be a login node too.
    """
    rules = [settings.inherited_variables for settings in registry.settings_classes().values()]
    return InheritedVariables(
        tuple(prefix for rule in rules for prefix in rule.unset_prefixes),
        tuple(name for rule in rules for name in rule.kept),
    )


def _any_registered_type(_source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    classes = [entry.settings for entry in registry.TYPES.values()]
    union = functools.reduce(operator.or_, classes)
    return handler.generate_schema(Annotated[union, Discriminator("type")])


# The settings of any registered backend, chosen by `type`. The union is made only when a model
# needs it, because the settings classes import this package.
BackendConfig = Annotated[BackendBase, GetPydanticSchema(_any_registered_type)]
