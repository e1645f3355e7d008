"""Cleaning up after a runner: its containers, processes, batch jobs, after hook and files.

The agent does this when a runner ends. The relay does it again if the agent was killed or did not
succeed, so every step is safe to repeat.
"""

import contextlib
import os
from typing import Callable, List, NamedTuple

from .. import errors, messages, schedulers
from ..caches import job_cache
from ..containers.docker import docker_cleanup, docker_cli
from ..mailbox import Mailbox
from ..nodes import other_nodes
from ..shell import ending
from ..system import commands, processes
from . import hooks, owners, slots, temporary, workspace


class Outcome(NamedTuple):
    """How a clean-up went."""

    leftovers: List[str]  # in words, each thing that could not be ended or removed
    hook_failure: str  # how the after hook failed, if it did
    kept: str  # where the workspace is kept, if it is
    may_hold_gpus: bool = False  # among the leftovers are processes or containers
    has_silent_node: bool = False  # one of the allocation's other nodes gave no answer


def after_runner(
    setting: messages.Setting,
    mailbox: Mailbox,
    find_processes: Callable[[], List[int]],
    keep_workspace: bool = False,
    is_allocation_ending: bool = False,
) -> Outcome:
    """End and remove all that a runner has left. `find_processes` lists the processes to kill.

    Containers and processes go first and files last, as the scheduler may kill us half-way.
    `is_allocation_ending` says that it is about to, and will start nothing on other nodes.
    """
    spec = setting.spec
    engine = spec.container.engine or spec.job_containers.engine
    leftovers, kept = [], ""
    if setting.slot and owners.owner(setting.slot) != setting.runner:
        # An earlier attempt has freed the slot, so what is in it now is another job's.
        setting = setting._replace(directory=slots.vacated_path(setting.slot, setting.runner))
    scheduler = schedulers.for_spec(spec)
    # Only a job without a container can call the scheduler's launcher itself. On a plain host, any
    # allocation that the scheduler's variables describe is somebody else's.
    has_confined_tasks = bool(setting.tasks_shm_dir) and bool(
        setting.other_nodes or temporary.of_tasks(setting)
    )
    may_have_launched = has_confined_tasks or (bool(setting.slot) and not spec.host)

    def remove_containers() -> None:
        if engine in docker_cli.ENGINES:
            docker_cleanup.remove_all(engine, setting)

    ending.end_shells(setting)
    with contextlib.suppress(OSError):  # before the kill, while Podman's monitors can still tidy up
        remove_containers()
    end_processes(find_processes, mailbox)
    try:
        remove_containers()  # any that a process made meanwhile
    except OSError as error:
        leftovers.append("its containers cannot be removed: {}".format(error))

    try_to_cancel_submissions(setting, mailbox)
    have_tasks_ended = True
    if may_have_launched:
        with contextlib.suppress(OSError):  # they end with the allocation at the latest
            have_tasks_ended = scheduler.end_launched_tasks(is_allocation_ending)

    hook_failure = _run_after_hook(setting, mailbox)
    leftovers += end_processes(find_processes, mailbox)
    may_hold_gpus = bool(leftovers)
    job_cache.give_back(setting, may_still_run=may_hold_gpus or not have_tasks_ended)
    has_silent_node = False
    if not is_allocation_ending:  # before the slot is freed, as the next job takes over its link
        try:
            other_nodes.clean(setting)
        except errors.NodeError as error:
            leftovers.append("its other nodes cannot all be cleaned: " + error.problem)
            has_silent_node = error.code == other_nodes.UNREACHABLE

    try:
        # A slot stays taken while anything still runs that could write into the next job's files.
        if not (setting.slot and may_hold_gpus):
            kept = workspace.remove(setting, engine, keep_workspace)
    except OSError as error:
        leftovers.append("its workspace cannot be removed: {}".format(error))
    if not leftovers:
        with contextlib.suppress(OSError):
            os.unlink(mailbox.setting_path(setting.runner))
    return Outcome(leftovers, hook_failure, kept, may_hold_gpus, has_silent_node)


def _run_after_hook(setting: messages.Setting, mailbox: Mailbox) -> str:
    """Run the after hook, unless it has been run already. Returns how it failed, or ""."""
    marker, failure = mailbox.hook_marker(setting.runner), ""
    if os.path.exists(marker):
        try:
            hooks.run("after", setting.spec.after, setting, log=marker)
        except OSError as error:
            failure = errors.as_runnerd_error(error).problem
        with contextlib.suppress(OSError):
            os.unlink(marker)
    return failure


def try_to_cancel_submissions(setting: messages.Setting, mailbox: Mailbox) -> None:
    """Cancel the batch jobs that are on record for a runner's job."""
    scheduler = schedulers.for_spec(setting.spec)
    with contextlib.suppress(OSError):  # the relay tries again, and reports it
        scheduler.cancel_submissions(mailbox.submissions_path(setting.runner))


def cancel_submissions(mailbox: Mailbox) -> None:
    """Cancel the recorded batch jobs that the agent did not get to. May raise OSError."""
    if not os.path.isdir(mailbox.path):
        return
    for directory in mailbox.unfinished_submissions():
        try:
            scheduler = schedulers.for_spec(mailbox.spec())
        except (OSError, ValueError):  # a scratch purge may have deleted the spec
            scheduler = schedulers.DEFAULT
        scheduler.cancel_submissions(directory)


def end_processes(find: Callable[[], List[int]], mailbox: Mailbox) -> List[str]:
    """Kill the processes that `find` lists. Returns a message naming the survivors, or []."""
    survivors = processes.kill_all(find)
    if survivors:  # the job probably started them with sudo, so try sudo to kill them
        commands.try_sudo("kill", "-KILL", *map(str, survivors))
        survivors = processes.kill_all(find)
    if not survivors:
        return []
    with contextlib.suppress(OSError):  # once recorded, they keep their GPUs from other jobs
        for pid in set(survivors) - {known.pid for known in mailbox.recorded_processes()}:
            mailbox.record_process(pid)
    return ["its processes {} cannot be killed".format(sorted(set(survivors)))]


def expire_workspaces(scratch_dir: str) -> None:
    """Remove kept workspaces whose time is up, and the directories that killed agents have left."""
    slots.free_abandoned(scratch_dir)
    temporary.remove_abandoned()
    workspace.remove_expired(scratch_dir)
