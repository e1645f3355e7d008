"""The short process that checks, prepares or cleans one node for the agent.

It reads the allocation's `Spec` or the runner's `Setting` on stdin, and prints a `Report`.
"""

import contextlib
import os
import sys
import time
from typing import Callable, List

from .. import errors, messages, schedulers
from ..caches import places
from ..gpus import lease
from ..gpus.fitness import Unfit
from ..job import node_checks, owners, temporary
from ..mailbox import path_of, scratch_path
from ..system import files, processes
from . import other_nodes

# Seconds. A name that has never been used shows up on other nodes at once. One that had other
# contents before, as a slot has, can be served from an NFS client's cache for a minute.
_NEW_NAME_TIMEOUT = 3
_OLD_NAME_TIMEOUT = 75


def main(action: str, agents_node: str, agents_host: str) -> None:
    """Do `action`, except where the agent does the same itself, and print the answer."""
    os.umask(0o077)
    message = messages.decode(sys.stdin.read())
    assert isinstance(message, (messages.Spec, messages.Setting))
    spec = message if isinstance(message, messages.Spec) else message.spec
    report = messages.Report(
        messages.READY, schedulers.for_spec(spec).node_name(), os.uname().machine
    )
    try:
        if isinstance(message, messages.Spec):
            if report.node != agents_node:
                report = report._replace(gpus=_check(spec))
        elif os.uname().nodename != agents_host:  # a site may run several nodes on one machine
            {other_nodes.PREPARE: _prepare, other_nodes.CLEAN: _clean}[action](message)
    except Unfit as error:
        report = report._replace(failed=True, reason=str(error), blame=error.blame)
    except OSError as cause:
        found = errors.as_runnerd_error(cause)
        report = report._replace(
            failed=True, problem=found.problem, code=found.code, key=found.key, fix=found.fix
        )
    print(other_nodes.ANSWER_MARKER + messages.encode(report))


def _check(spec: messages.Spec) -> List[messages.Gpu]:
    """Test that the job's tasks could run here, and return the node's GPUs."""
    temporary.remove_abandoned()
    gpus = lease.probe(spec)
    has_confined_tasks = schedulers.for_spec(spec).launches_in_container(spec)
    if has_confined_tasks or not spec.container.engine:
        scratch = scratch_path(spec.scratch_dir, spec.allocation)
        _await_shared(scratch, lambda: os.path.isdir(scratch), _NEW_NAME_TIMEOUT)
    if has_confined_tasks:
        node_checks.check_apptainer(spec.container.engine, [spec.container.image])
    return gpus


def _prepare(setting: messages.Setting) -> None:
    slot = setting.slot
    _await_shared(slot, lambda: owners.owner(slot) == setting.runner, _OLD_NAME_TIMEOUT)
    places.refresh(setting)
    with errors.about("backend.prologue", "export a TMPDIR there that every node can write to"):
        temporary.create(setting, path_of(setting.cache, setting.spec.allocation))


def _clean(setting: messages.Setting) -> None:
    spec, scheduler = setting.spec, schedulers.for_spec(setting.spec)
    survivors = processes.kill_all(
        lambda: sorted({*processes.tagged(spec.allocation), *scheduler.launched_processes()})
    )
    if setting.slot:
        with contextlib.suppress(FileNotFoundError):  # the nodes may share a temporary directory
            temporary.remove_link(setting)
    for directory in filter(
        temporary.is_own_directory, [setting.tmp_dir, *temporary.of_tasks(setting)]
    ):
        files.remove_tree(directory)
    if survivors:
        problem = "its processes {} cannot be killed".format(sorted(survivors))
        raise errors.NodeError(problem, code="cleanup-failed")


def _await_shared(path: str, is_visible: Callable[[], bool], timeout: float) -> None:
    """Wait until a directory that the agent has made in scratch_dir can be seen from here."""
    scratch_dir, deadline = os.path.dirname(path), time.monotonic() + timeout
    while not is_visible():
        if time.monotonic() > deadline:
            raise errors.SettingError(
                "the workspace in {} cannot be seen there".format(scratch_dir),
                code="scratch-dir-not-shared",
                key="backend.scratch_dir",
                fix="set scratch_dir to a directory that all nodes share, or remove it",
            )
        time.sleep(0.2)
        for directory in (os.path.dirname(scratch_dir), scratch_dir):
            with contextlib.suppress(OSError):
                os.listdir(directory)  # this makes NFS drop what it has cached about the names
