"""The text that runnerd puts in a job's log.

Anyone may read it, and its reader may have no account on the cluster. So it names no account, and
its advice is either a change to the workflow that the pool's limits allow, or to ask a maintainer.
"""

from typing import Dict, List, NamedTuple, Optional

from .. import messages, schedulers
from ..gpus import devices
from ..scheduler import Cause
from .gpu_use import GpuUse
from .memory import MemoryUse

# A job that is shorter, in seconds, has too few samples for advice to rest on.
_LONG_ENOUGH = 30
_WORTH_SAVING_KIB = 1 << 20
_RUNNER_WAITED = 10  # seconds for which a runner was idle, after which no job was queued for it


class Usage(NamedTuple):
    """What a job has used so far."""

    seconds: float
    memory: MemoryUse
    gpus: Dict[str, GpuUse]


def place(setting: messages.Setting) -> str:
    """Return the log's first line, which says where the job runs."""
    known = dict(setting.spec.env, **setting.hardware)
    scheduler = schedulers.for_spec(setting.spec)
    first = scheduler.node_name(known)
    parts = ["nodes " + ",".join([first, *setting.other_nodes])]
    if not setting.other_nodes:
        parts = ["node " + first]
    if scheduler.profile.job_variable in known:
        parts.append(
            "{} job {}".format(scheduler.profile.name, known[scheduler.profile.job_variable])
        )
    if devices.TPU_NAME_VARIABLE in known:
        parts.append("TPU VM " + known[devices.TPU_NAME_VARIABLE])
    gpus = ["GPU {} ({})".format(gpu.number, gpu.name or gpu.vendor) for gpu in setting.gpus]
    where = " on " + first if setting.other_nodes else ""
    parts.append(", ".join(gpus) + where if gpus else "no GPU")
    if setting.other_nodes:
        parts += filter(None, [scheduler.advice_on_nodes(setting.spec)])
    return "runnerd: {}; allocation {}".format("; ".join(parts), setting.spec.allocation)


class Wording:
    """Words the rest of one job's log."""

    def __init__(self, setting: messages.Setting, terms: messages.Terms, time_limit: float) -> None:
        self._setting = setting
        self._terms = terms
        self._time_limit = span(time_limit)
        scheduler = schedulers.for_spec(setting.spec)
        self._scheduler = scheduler.profile.name
        # Where the pool leaves them open, the scheduler's defaults apply.
        granted = scheduler.granted(setting.spec)
        self._cpus = terms.cpus or granted.cpus
        self._memory_kib = terms.memory_kib or granted.memory_kib

    def opening(self, queued: Optional[float], runner_idle: float) -> str:
        """Return the second line. `queued` is for how long the job waited, if that is known."""
        hardware = [_counted(self._cpus, "CPU")] if self._cpus else []
        hardware += [size(self._memory_kib) + " of memory"] if self._memory_kib else []
        each = " on each node" if self._setting.other_nodes else ""
        parts = [" and ".join(hardware) + each] if hardware else []
        parts.append("time limit " + self._time_limit)
        if queued is not None:
            parts.append("queued for " + span(queued))
        elif runner_idle >= _RUNNER_WAITED:
            parts.append("a runner was already waiting for it")
        if self._terms.allocation_waited and (queued is not None or runner_idle < _RUNNER_WAITED):
            waited = span(self._terms.allocation_waited)
            parts.append("its allocation waited {} for {}".format(waited, self._scheduler))
        return "runnerd: " + "; ".join(parts)

    # The closing

    def closing(self, usage: Usage) -> str:
        """Return the lines on what a job has used, and on what it could do without."""
        lines = self._figures(usage)
        if usage.seconds >= _LONG_ENOUGH and not usage.memory.kills:
            lines += self._savings(usage)
        lines += self._hold("if this job has failed, ")  # the runner does not tell its hooks
        return "\n".join("runnerd: " + line for line in lines)

    def _hold(self, condition: str = "") -> List[str]:
        spec = self._setting.spec
        if not spec.hold_failed_allocation:
            return []
        text = "{}its allocation is now held for {}. A maintainer can look inside with: {}"
        command = "runnerd shell " + spec.allocation
        return [text.format(condition, span(spec.hold_failed_allocation), command)]

    def _figures(self, usage: Usage) -> List[str]:
        where = " on the first node" if self._setting.other_nodes else ""
        parts = ["ran for {} of its {}".format(span(usage.seconds), self._time_limit)]
        if usage.memory.peak_kib:
            parts.append("peak memory{} {}".format(where, self._memory_figure(usage.memory)))
        lines = ["; ".join(parts)]
        for gpu in self._setting.gpus:
            figures = _gpu_figures(usage.gpus.get(gpu.id, GpuUse()))
            lines.append("GPU {}{}: {}".format(gpu.number, where, figures))
        return lines

    def _memory_figure(self, memory: MemoryUse) -> str:
        asked = self._memory_kib or memory.limit_kib
        text = size(memory.peak_kib) + (" of its " + size(asked) if asked else "")
        if memory.ceiling_kib > 1.25 * memory.peak_kib:
            text += " ({} with cached files and brief spikes)".format(size(memory.ceiling_kib))
        if self._has_unmeasured_containers:
            text += ", not counting its containers"
        return text

    @property
    def _has_unmeasured_containers(self) -> bool:
        return self._setting.spec.job_containers.engine in ("docker", "podman")

    def _savings(self, usage: Usage) -> List[str]:
        spare = {}
        peak, asked = usage.memory.peak_kib, self._memory_kib
        is_measured = peak and not self._has_unmeasured_containers
        if is_measured and asked - peak > max(peak, _WORTH_SAVING_KIB):
            spare["memory"] = "less than half of its memory"
        uses = [usage.gpus.get(gpu.id, GpuUse()) for gpu in self._setting.gpus]
        idle_mib = self._setting.spec.idle_gpu_mib
        unused = sum(
            u.total_mib > 0 and u.peak_mib <= idle_mib and not u.busy_seconds for u in uses
        )
        if unused and len(uses) > 1:
            spare["gpus"] = "only {} of its {} GPUs".format(len(uses) - unused, len(uses))
        lines = []
        for key, what in spare.items():
            how = "a maintainer can lower its pool's " + key
            if key in self._terms.sizable:
                how = "ask for less with {}= in its runs-on label".format(key)
            text = "it was seen to use {}. If that is usual, {}: smaller jobs often start sooner."
            lines.append(text.format(what, how))
        return lines

    # Endings

    def ending(self, cause: Cause, usage: Usage, can_rerun: bool = True) -> str:
        """Return the lines that say why a job is being ended, and what it had used."""
        what_follows = self._what_follows(cause, self._terms.reruns if can_rerun else 0)
        text = "::error::runnerd: {} {}".format(self._why(cause, usage), what_follows)
        lines = self._figures(usage) + (self._hold() if cause is Cause.JOB_TIMEOUT else [])
        return "\n".join([text, *("runnerd: " + line for line in lines)])

    def _why(self, cause: Cause, usage: Usage) -> str:
        if cause is Cause.JOB_TIMEOUT:
            advice = self._ask_for_more("time", "make it shorter")
            return "this job reached its time limit of {}. {}".format(self._time_limit, advice)
        if cause is Cause.MEMORY:
            return "this job was ended for lack of memory. " + self._memory_advice(usage.memory)
        if cause is Cause.SHUTDOWN and devices.TPU_NAME_VARIABLE in self._setting.spec.env:
            return "this job's VM is shutting down, as when it is preempted. " + _NOT_ITS_FAULT
        return _WHY[cause].format(self._scheduler)

    def _what_follows(self, cause: Cause, reruns: int) -> str:
        """Say whether a re-run follows. The daemon decides that, in planner/reruns.py."""
        if cause in _LOSSES and reruns:
            return (
                "runnerd will ask GitHub to re-run it once the whole run has finished, unless it "
                "has done so {} already, an earlier step failed, or the run is cancelled."
            ).format("once" if reruns == 1 else "{} times".format(reruns))
        if cause is Cause.UNKNOWN and reruns:
            return (
                "runnerd re-runs it only if it was preempted or lost a node; a maintainer can too."
            )
        if cause in (Cause.JOB_TIMEOUT, Cause.MEMORY):
            return "It will not be re-run automatically."
        return "It will not be re-run automatically: ask a maintainer to re-run it, or push again."

    def memory_kill(self, memory: MemoryUse) -> str:
        """Return the line for a job that goes on after the kernel has killed a process."""
        what = "one of this job's processes for lack of memory."
        if not memory.is_own_cgroup:
            what = 'a process on this machine for lack of memory. If a step says "Killed" or '
            what += "exits with code 137, it was this job's."
        advice = self._memory_advice(memory)
        return "::warning::runnerd: the kernel killed {} {}".format(what, advice)

    def _memory_advice(self, memory: MemoryUse) -> str:
        has = memory.limit_kib or self._memory_kib
        advice = self._ask_for_more("memory", "make it use less")
        return "The job has {}. {}".format(size(has), advice) if has else advice

    def _ask_for_more(self, key: str, otherwise: str) -> str:
        label = self._terms.largest.get(key)
        if label:
            text = "Ask for more with {}= in its runs-on label, up to `runs-on: {}`, or {}."
            return text.format(key, label, otherwise)
        return "Ask a maintainer for more {}, or {}.".format(key, otherwise)


_NOT_ITS_FAULT = "That is no fault of the job's."
_LOSSES = (Cause.PREEMPTED, Cause.EVICTED, Cause.NODE_FAILED, Cause.SHUTDOWN)
_WHY = {
    Cause.PREEMPTED: "{} preempted this job, to give its hardware to work of a higher priority. "
    + _NOT_ITS_FAULT,
    Cause.EVICTED: "{} evicted this job, as it does when its node is needed for other work or is "
    "shut down. " + _NOT_ITS_FAULT,
    Cause.HELD: "{} or an operator put this job on hold, which ends it. A maintainer finds the "
    "reason with `runnerd logs`.",
    Cause.NODE_FAILED: "{} ended this job because one of its nodes failed. " + _NOT_ITS_FAULT,
    Cause.SHUTDOWN: "this job's machine is shutting down, or an operator has stopped the job. "
    + _NOT_ITS_FAULT,
    Cause.ALLOCATION_TIMEOUT: "{} ended this job because its allocation reached its time limit, "
    "before the job reached its own. If that happens again, tell a maintainer.",
    Cause.OPERATOR: "an operator cancelled this job, with `runnerd cancel`.",
    Cause.CANCELLED: "an operator cancelled this job's allocation in {}.",
    Cause.UNKNOWN: "{} or an operator ended this job, and gave no reason.",
}


def _gpu_figures(use: GpuUse) -> str:
    parts = []
    if use.seconds:
        parts.append("{:.0%} busy on average".format(use.busy_seconds / use.seconds))
    if use.total_mib:
        peak, total = size(use.peak_mib * 1024), size(use.total_mib * 1024)
        parts.append("peak memory {} of {}".format(peak, total))
    if not parts:
        return "not measured"
    return "{} ({})".format(", ".join(parts), _counted(use.samples, "sample"))


def size(kib: float) -> str:
    """Return an amount of memory as a label has it, such as 512M or 1.5G."""
    if kib < 1 << 20:
        return "{:.0f}M".format(kib / 1024)
    return "{:.1f}G".format(kib / (1 << 20)).replace(".0G", "G")


def span(seconds: float) -> str:
    """Return a length of time in its two largest units, such as 1h30m."""
    minutes, rest = divmod(max(round(seconds), 0), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "m")] if minutes >= 60 else [(minutes, "m")]
    parts = [*parts, (rest, "s")][:2]
    return "".join("{}{}".format(*part) for part in parts if part[0]) or "0s"


def _counted(count: int, noun: str) -> str:
    return "{} {}{}".format(count, noun, "" if count == 1 else "s")
