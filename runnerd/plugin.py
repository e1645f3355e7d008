"""All that a package needs in order to add a batch scheduler to runnerd.

The package names a `Plugin` in the entry point group `runnerd.schedulers`. It should import only
this module and, in its tests, `runnerd.testing`: the names here stay when runnerd's code moves.
"Adding a scheduler" in CONTRIBUTING.md walks through an example.
"""

from runnerd.agent.messages import SchedulerProfile
from runnerd.backends.batch.dialect import BaseDialect, Command, Dialect, Operation, Row, Submission
from runnerd.backends.checks import BackendChecks
from runnerd.backends.interviews import Cluster, Hardware, TimeLimit, ask_for_gpu_type, ask_for_gpus
from runnerd.backends.plugins.description import Plugin, options_of
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.backends.shells import Shell
from runnerd.config.backends.base import InheritedVariables
from runnerd.config.backends.batch import BatchOptions, BatchSettings
from runnerd.config.fields import Count, Duration, Several, Text, Word
from runnerd.config.locate import ConfigError
from runnerd.config.pools import Pool
from runnerd.config.sizes import amount
from runnerd.config.warning import ConfigWarning
from runnerd.link.machine import Result
from runnerd.model import Allocation, Fault, Presence, Shape, Sighting
from runnerd.model.findings import Finding, failure, ok, skipped, warning
from runnerd.questions import Questions

__all__ = [  # noqa: RUF022 (grouped by use)
    "Plugin",
    # The dialect
    "BaseDialect",
    "Dialect",
    "SchedulerProfile",
    "Operation",
    "Command",
    "Result",
    "Submission",
    "Pool",
    "Shape",
    "options_of",
    "amount",
    "Row",
    "Sighting",
    "Presence",
    "BackendError",
    "Rejected",
    "Fault",
    # The settings, and types for their keys
    "BatchOptions",
    "BatchSettings",
    "InheritedVariables",
    "Allocation",
    "ConfigWarning",
    "Count",
    "Duration",
    "Several",
    "Text",
    "Word",
    # For `runnerd check`
    "BackendChecks",
    "Finding",
    "ok",
    "skipped",
    "warning",
    "failure",
    # For `runnerd init`
    "Cluster",
    "Shell",
    "Questions",
    "Hardware",
    "TimeLimit",
    "ask_for_gpu_type",
    "ask_for_gpus",
    "ConfigError",
]
