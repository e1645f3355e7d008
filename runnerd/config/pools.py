"""The [pools.NAME] sections."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from runnerd.backends import registry
from runnerd.config import mount_safety, sizes
from runnerd.config.backends import LOCAL
from runnerd.config.backends.batch import BatchOptions
from runnerd.config.backends.tpu import TpuOptions
from runnerd.config.caches import Cache
from runnerd.config.containers import Container, JobContainers, Mount
from runnerd.config.fields import (
    BackendPath,
    BadSetting,
    Count,
    Duration,
    DurationOrZero,
    MayBeUnquoted,
    Memory,
    Natural,
    Section,
    Several,
    SeveralProblems,
    Text,
    Word,
)
from runnerd.config.forks import AllForks, ApprovedForks, Logins
from runnerd.config.github import ScopeName
from runnerd.config.htcondor.options import HTCondorOptions
from runnerd.config.pbs.options import PbsOptions
from runnerd.config.schedule import Window
from runnerd.config.sizes import Limits, Size
from runnerd.config.slurm.options import SlurmOptions
from runnerd.model import HISTORY, Shape
from runnerd.text import span

# Events that can run a stranger's code with the repository's own rights.
RiskyEvent = Literal["pull_request_target", "workflow_run", "issue_comment"]
RISKY_EVENTS: tuple[RiskyEvent, ...] = ("pull_request_target", "workflow_run", "issue_comment")

# Extra time in an allocation, for its runner to start and stop, and for the agent to clean up.
_LIFETIME_MARGIN = 180.0
_MIN_START_WINDOW = 60.0
_REMEMBERED_SIZES = 4096
_NO_OPTIONS = BatchOptions()


class Hooks(Section):
    """The operator's shell commands, which the agent runs before and after a job."""

    first_release_keys = "before after timeout"

    before: Text = ""
    after: Text = ""
    timeout: Duration = 60.0

    @property
    def total_timeout(self) -> float:
        """The longest that the hooks which are set can take together."""
        return self.timeout * (bool(self.before) + bool(self.after))


class Budget(Section):
    """The most GPU-hours that a pool may use in any stretch of `period`."""

    gpu_hours: float = Field(gt=0, strict=True, allow_inf_nan=False)
    period: Duration

    @field_validator("period")
    @classmethod
    def _check_period(cls, seconds: float) -> float:
        if seconds > HISTORY:
            raise ValueError(f"must be at most {span(HISTORY)}, which is how long records are kept")
        return seconds


class Pool(Section):  # type: ignore[no-redef]  # two of its fields read one key
    """A kind of runner: its labels, the hardware that it gets, and whose jobs it may take."""

    first_release_keys = """
        backend scopes labels hosts gpus job_timeout idle_timeout ready_timeout max_lifetime
        registration env tpu container job_containers hooks keep_failed_workspace proxy no_proxy
        ca_file allow_unconfined allow_forks allow_events
    """

    backend: str = LOCAL
    scopes: Several[ScopeName] | None = Field(None, min_length=1)
    labels: Several[str] = Field(min_length=1, max_length=100)
    hosts: Several[str] | None = Field(None, min_length=1)
    max_runners: Count = 4
    gpus: int | Literal["all"] = 0  # per node
    cpus: Count | None = None  # per task
    memory: Memory | None = None  # per node
    nodes: Count = 1
    tasks: Count = 1  # per node
    limits: Limits = Limits()
    job_timeout: Duration = 6 * 3600.0
    idle_timeout: Duration = 300.0
    ready_timeout: Duration = 300.0
    max_lifetime: Duration | None = None
    reuse_timeout: DurationOrZero = 0.0
    min_idle: Natural = 0
    schedule: Several[Window] = ()
    spill_after: Duration | None = None
    budget: Budget | None = None
    wait_timeout: Duration | None = None
    cancel_after_wait: bool = False
    rerun_preempted: Natural = Field(0, le=50)  # GitHub re-runs a run at most 50 times
    registration: Literal["jit", "token"] = "jit"
    env: dict[str, Annotated[Text, MayBeUnquoted]] = Field(default_factory=dict)
    # One table for each type of backend that has options. See `BackendBase.options_key`.
    # `config/plugins.py` adds those of plug-ins.
    slurm: SlurmOptions = SlurmOptions()
    htcondor: HTCondorOptions = HTCondorOptions()
    pbs: PbsOptions = PbsOptions()
    tpu: TpuOptions | None = None
    container: Container | None = None
    job_containers: JobContainers | None = None
    listed_mounts: Several[Mount] = Field((), alias="mounts")  # the property `mounts` has more
    cache: Cache | None = None
    hooks: Hooks = Hooks()
    keep_failed_workspace: Duration | None = None
    hold_failed_allocation: Duration | None = None
    proxy: Word | None = None
    no_proxy: Several[Word] = ()
    ca_file: BackendPath | None = None
    allow_unconfined: bool = False
    allow_forks: AllForks = False
    forks_need_approval: ApprovedForks = Field(False, validation_alias="allow_forks")
    trusted_authors: Logins = ()
    allow_events: Several[RiskyEvent] = ()

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        for label in labels:
            if not re.fullmatch(r"[^\s,]{1,256}", label) or not label.isprintable():
                raise ValueError(f'{label!r} is not one label; list them as ["linux", "gpu"]')
        return tuple({label.lower(): label for label in labels}.values())

    @field_validator("gpus", mode="before")
    @classmethod
    def _check_gpus(cls, value: Any) -> Any:
        if value != "all" and (type(value) is not int or value < 0):
            raise ValueError('should be a whole number without quotes, or "all"')
        return value

    @field_validator("proxy")
    @classmethod
    def _add_scheme(cls, text: str) -> str:
        text = text if "://" in text else f"http://{text}"  # the runner needs a scheme
        with contextlib.suppress(ValueError):  # urlsplit's error could quote the password
            if (url := urlsplit(text)).hostname and url.port != 0:
                return text
        raise ValueError("should be [user:password@]host:port, with the password percent-encoded")

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not a variable's name")
            if name in ("ACTIONS_RUNNER_HOOK_JOB_STARTED", "RUNNERD_ALLOCATION"):
                raise ValueError(f"{name} is not allowed: runnerd sets it")
        return env

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problems := list(self._problems()):
            raise SeveralProblems(problems)
        return self

    def _problems(self) -> Iterator[str]:
        if self.start_window < _MIN_START_WINDOW:
            least = span(self.lifetime - self.start_window + _MIN_START_WINDOW)
            yield (
                f"max_lifetime is too short for one job; make it at least {least}, "
                "or lower job_timeout or idle_timeout"
            )
        if self.most_idle > self.max_runners:
            yield f"min_idle = {self.most_idle} does not fit in max_runners = {self.max_runners}"
        if self.cancel_after_wait and not self.wait_timeout:
            yield 'cancel_after_wait needs a deadline, such as wait_timeout = "30m"'
        if self.budget and not self.may_ask_for_gpus and not self.batch_options.args_ask_for_gpus:
            yield "budget counts GPU-hours, and the pool has no gpus; remove the budget"
        yield from self.batch_options.problems(has_gpus=self.may_ask_for_gpus)
        yield from self._size_problems()
        if self.listed_mounts and not (self.container or self.job_containers):
            yield "mounts are for a container; set container or job_containers, or remove mounts"
        if self.container and self.job_containers:
            yield "set either container, for the runner, or job_containers, not both"
        if self.starts_own_runner and self.registration != "token":
            yield 'container.entrypoint needs registration = "token"'
        for key in ("keep_failed_workspace", "hold_failed_allocation"):
            if self.starts_own_runner and getattr(self, key):
                yield f"{key} cannot work with container.entrypoint; remove one of them"
        if self.trusted_authors and not self.forks_need_approval:
            yield 'trusted_authors needs allow_forks = "approved"'
        if self.forks_need_approval and self.allow_unconfined and not self.container:
            yield (
                'allow_forks = "approved" cannot go with allow_unconfined, as a stranger\'s job '
                "could read the daemon's secrets; set container, or give the pool's backend an "
                "account of its own, and remove allow_unconfined"
            )

    def _size_problems(self) -> Iterator[str]:
        if self.limits.given and self.registration != "jit":
            yield 'limits needs registration = "jit", as only then can a runner have just one label'
        for key, setting in self.size_settings.items():
            if rival := self.batch_options.rival_of(key):
                yield f"{setting} and {rival} decide the same thing; remove one of the two"
        in_table = self.batch_options.complete(Shape())
        for key in ("cpus", "memory"):
            if getattr(self, key) and getattr(in_table, key):
                yield f"{key} is also set in the scheduler's table; remove it there"

    @property
    def size_settings(self) -> dict[str, str]:
        """For each key of a size that the pool or its jobs may set, one setting that allows that.

        A pool's own `gpus` and `job_timeout` are left out, since every backend has rules for those.
        """
        own = self.model_dump(include={"cpus", "memory", "nodes", "tasks"}, exclude_defaults=True)
        return {key: f"limits.{key}" for key in self.limits.given} | {key: key for key in own}

    @property
    def batch_options(self) -> BatchOptions:
        """The pool's table for a scheduler, whichever that is, or an empty one."""
        given = (getattr(self, key) for key in sorted(self.model_fields_set))
        return next((table for table in given if isinstance(table, BatchOptions)), _NO_OPTIONS)

    @cached_property
    def bad_settings(self) -> list[BadSetting]:
        """The mistakes that pause the pool, but let the config load."""
        return self.batch_options.bad_settings(self.shape)

    @cached_property
    def shape(self) -> Shape:
        """The size of the pool's allocations, unless a job's label asks for another."""
        own = Shape(
            gpus=0 if self.gpus == "all" else self.gpus,
            cpus=self.cpus or 0,
            memory=self.memory or "",
            nodes=self.nodes,
            tasks=self.tasks,
            time=self.job_timeout,
            whole_host=self.gpus == "all",
        )
        return self.batch_options.complete(own)

    def shape_for(self, size: Size) -> Shape:
        """Return the pool's shape with what a label asks for. This does not check `limits`."""
        usual = {key: sizes.amount(key, getattr(self.shape, key)) for key in size if key != "time"}
        other = {k: value for k, value in size.items() if sizes.amount(k, value) != usual.get(k)}
        if not other:
            return self.shape
        shape = dataclasses.replace(
            self.shape,
            **other,
            whole_host=self.shape.whole_host and "gpus" not in other,
            size=sizes.written(other),
            has_own_time="time" in other,
        )
        return self.batch_options.complete(shape)

    @cached_property
    def sized(self) -> Callable[[str], Shape]:
        """A function from the size in a label, such as "gpus=2", to its shape. It raises BadSize.

        It remembers its answers, since the planner asks for each size in every pass.
        """

        @lru_cache(_REMEMBERED_SIZES)
        def shape_of(text: str) -> Shape:
            size = sizes.parse(text)
            self.limits.check(size)
            return self.shape_for(size)

        return shape_of

    def shape_of_label(self, label: str) -> Shape:
        """Return the shape for a sized label, or the pool's own for "". Raises BadSize."""
        return self.sized(sizes.split(label.lower(), self.label_set)[1]) if label else self.shape

    def has_labels(self, labels: Collection[str]) -> bool:
        """Return whether each of a job's labels is one of the pool's, with a size or without."""
        known = self.label_set
        return all(label in known or sizes.split(label, known)[0] for label in labels)

    @property
    def may_ask_for_gpus(self) -> bool:
        """Whether `gpus` is set, for the pool or in its `limits`."""
        return bool(self.gpus or self.limits.gpus)

    @property
    def total_gpus(self) -> int:
        """An allocation's GPUs on all its nodes. It is 0 for "all", where the host decides."""
        return self.shape.total_gpus

    @cached_property
    def probed_gpus(self) -> int:
        """`probed_gpus_of` the pool's own shape."""
        return self.probed_gpus_of(self.shape)

    def probed_gpus_of(self, shape: Shape) -> int:
        """Return how many GPUs an agent must find granted on each node. It is 0 for "all" too."""
        return shape.gpus if self.batch_options.names_granted_gpus(shape) else 0

    @property
    def starts_own_runner(self) -> bool:
        """Whether the image's entry point starts a runner, so that the agent does not."""
        return self.container is not None and self.container.entrypoint

    @property
    def mounts(self) -> list[str]:
        """The backend's paths that the pool's containers mount, by the key or by `args`."""
        return list(mount_safety.mounted(self.engine_args))

    @property
    def engine_args(self) -> list[str]:
        """The options for the pool's container engine: those for `mounts`, and then its `args`."""
        engine = self.container or self.job_containers
        return [*map(engine.mount_option, self.listed_mounts), *engine.args] if engine else []

    def key_of_mount(self, source: str) -> str:
        """Return the pool's key that names this item of the property `mounts`."""
        if any(mount.partition(":")[0] == source for mount in self.listed_mounts):
            return "mounts"
        return "container.args" if self.container else "job_containers.args"

    @property
    def gpu_vendor(self) -> str | None:
        """The vendor that the container's `gpu` key names, if it names one."""
        engine = self.container or self.job_containers
        vendors = {"nv": "nvidia", "rocm": "amd", "rocm-devices": "amd"}
        return vendors.get(engine.gpu or "") if engine else None

    @cached_property
    def label_set(self) -> frozenset[str]:
        """The labels in lower case, since GitHub ignores their case."""
        return frozenset(label.lower() for label in self.labels)

    @cached_property
    def has_accelerators(self) -> bool:
        """Whether its allocations have GPUs or a TPU."""
        return self.has_gpus or self.tpu is not None

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus or self.batch_options.args_ask_for_gpus or self.gpu_vendor)

    @property
    def lifetime(self) -> float:
        """The longest that an allocation lasts: max_lifetime, or else enough for one job."""
        return self.max_lifetime or self.job_timeout + self.margins

    @property
    def margins(self) -> float:
        """What an allocation needs beside its job's own time."""
        waits = self.ready_timeout + self.idle_timeout + self.hold_timeout
        return waits + self.hooks.total_timeout + _LIFETIME_MARGIN

    @property
    def hold_timeout(self) -> float:
        """For how long an allocation stays after its job has failed. It is 0 by default."""
        return self.hold_failed_allocation or 0

    def lifetime_of(self, shape: Shape) -> float:
        """Return how long to ask a backend for, for an allocation of this shape."""
        if shape.has_own_time:
            return shape.time + self.margins
        return self.lifetime + (shape.time - self.job_timeout)

    @property
    def start_window(self) -> float:
        """For how long after its allocation began a runner may still start."""
        return self.lifetime - self.idle_timeout - self.job_timeout - self.hold_timeout

    def start_window_of(self, shape: Shape) -> float:
        """Return the `start_window` of an allocation of this shape."""
        return self.lifetime_of(shape) - self.idle_timeout - shape.time - self.hold_timeout

    @cached_property
    def reuse_time(self) -> float:
        """For how long an allocation waits for another job after its last.

        It is 0 if the pool takes strangers' jobs, which could leave something for the next job.
        Where forks need approval, the agent reuses the allocation only after a trusted job.
        """
        return 0 if self.allow_forks or self.allow_events else self.reuse_timeout

    @property
    def instead_of_container(self) -> str:
        """The other fixes for jobs that could read the daemon's secrets, to end a message."""
        if self.forks_need_approval:
            return 'or use an account of its own, as allow_forks = "approved" needs one of the two'
        return "use another account, or accept that with allow_unconfined = true"

    @cached_property
    def confinement(self) -> str:
        """What the pool's jobs run in and whose jobs it takes, such as "container forks".

        An allocation stores this. Its container is fixed when it starts, so it must not be given
        the jobs that only a later config allows.
        """
        inside = "container" if self.container else "bare"
        if self.starts_own_runner:
            inside = "entrypoint"
        forks = ["forks"] if self.allow_forks else []
        if self.forks_need_approval:
            forks = ["approved-forks"]
        return " ".join([inside, *forks, *sorted(self.allow_events)])

    @cached_property
    def hardware(self) -> str:
        """A digest of what the pool asks its backend for. Keys at their defaults do not count."""
        keys = {"backend", "gpus", "cpus", "memory", "nodes", "tasks", *registry.by_options_key()}
        text = self.model_dump_json(include=keys, exclude_defaults=True) + (self.gpu_vendor or "")
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def most_idle(self) -> int:
        """The highest `min_idle` that the pool has at any time of its schedule."""
        return max([self.min_idle, *(window.min_idle for window in self.schedule)])

    @cached_property
    def refused_events(self) -> list[str]:
        """The risky events whose jobs the pool does not take."""
        return [event for event in RISKY_EVENTS if event not in self.allow_events]
