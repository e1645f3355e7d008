"""What the suite has to be told about the scheduler under test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runnerd.backends.batch.dialect import Dialect


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """How to reach a scheduler, and how to make it do what a test needs.

    A test is skipped if what it needs is None.
    """

    # The keys of a [backends.NAME] section, such as `type`, `ssh` and `prologue`. The nodes must
    # share its `work_dir`, which is ~/.runnerd by default.
    backend: Mapping[str, Any]
    # The keys of a pool whose jobs start soon. With `gpus`, the GPU variables are tested too.
    pool: Mapping[str, Any] = field(default_factory=dict)
    # Keys that replace those of `pool`, so that a job is accepted but stays in the queue.
    waiting: Mapping[str, Any] | None = None
    # Keys that replace those of `pool`, so that the scheduler refuses the job.
    refused: Mapping[str, Any] | None = None
    # Takes a running job's handle, and has the scheduler preempt or evict that job.
    evict: Callable[[str], object] | None = None
    # Whether a job that has run stays in the listing for a while, with the cause of its end.
    lists_ended: bool = True
    # How many seconds to wait for anything, such as a job's start.
    patience: float = 300.0
    # The dialect to test, if it is not the one that the backend's `type` names.
    dialect: Dialect | None = None
