"""The agent's side of checking, preparing and cleaning its allocation's other nodes."""

import contextlib
import os
import time
from typing import Callable, List, Sequence

from .. import messages, output, schedulers
from ..errors import NodeError, SettingError
from ..gpus.fitness import Unfit
from ..system import commands

CHECK, PREPARE, CLEAN = "check", "prepare", "clean"
ANSWER_MARKER = "@runnerd-node "  # comes before a node's answer, which is an encoded `Report`
UNREACHABLE = "nodes-unreachable"  # the code of the error for a node that gives no answer
# Times are in seconds.
_TIMEOUT = 60
_LOSS_TIMEOUT = 360  # by default, Slurm gives up a silent node after 300
_LOSS_RETRY = 30


def check(spec: messages.Spec) -> List[messages.Report]:
    """Test the other nodes, and return their reports in the scheduler's order.

    Raises Unfit if a node's GPUs are at fault, and OSError for any other problem.
    """
    if schedulers.for_spec(spec).node_count(spec) == 1:
        return []
    # The launcher waits until the site's own prolog has finished on every node.
    timeout = spec.probe_timeout + max(spec.ready_timeout, _TIMEOUT)
    return _visit(spec, CHECK, spec, timeout)


def prepare(setting: messages.Setting) -> None:
    """Give a job without a container its TMPDIR and its paths on the other nodes."""
    if setting.other_nodes and setting.slot:
        _visit(setting.spec, PREPARE, setting, 2 * _TIMEOUT)


def clean(setting: messages.Setting) -> None:
    """End a job's processes on the other nodes, and remove its files. May raise NodeError."""
    spec = setting.spec
    # The relay also cleans up after runners, but it is in no allocation, and so counts one node.
    if setting.other_nodes and schedulers.for_spec(spec).node_count(spec) > 1:
        _visit(spec, CLEAN, setting, _TIMEOUT, setting.other_nodes)


def all_answer(setting: messages.Setting) -> bool:
    """Return whether every one of the allocation's nodes can still run a command."""
    if not setting.other_nodes:
        return True
    spec = setting.spec
    printed = schedulers.for_spec(spec).run_on_each_node(spec, ["echo", "alive"], "", _TIMEOUT)
    return len(printed.stdouts) > len(setting.other_nodes)


def await_loss(setting: messages.Setting, is_signalled: Callable[[], bool]) -> bool:
    """Return whether the scheduler ends the allocation, after `clean` has found a node silent.

    A job can fail for want of a node minutes before the scheduler gives that node up. If the agent
    exited meanwhile, the allocation would count as completed, and the job would not be re-run.
    """
    deadline = time.monotonic() + _LOSS_TIMEOUT
    retry_at = time.monotonic() + _LOSS_RETRY
    while not is_signalled() and time.monotonic() < deadline:
        time.sleep(0.2)
        if time.monotonic() > retry_at:
            with contextlib.suppress(NodeError):
                clean(setting)
                break  # the node is alive after all
            retry_at = time.monotonic() + _LOSS_RETRY
    return is_signalled()


def _visit(
    spec: messages.Spec,
    action: str,
    message: messages.Message,
    timeout: float,
    names: Sequence[str] = (),
) -> List[messages.Report]:
    """Have every node do `action`, and return the other nodes' reports. Raises if any failed.

    `names` are the nodes that should answer, where those are known.
    """
    scheduler = schedulers.for_spec(spec)
    own, count = scheduler.node_name(), scheduler.node_count(spec)
    argv = commands.own_module("nodes.visit", action, own, os.uname().nodename)
    printed = scheduler.run_on_each_node(spec, argv, messages.encode(message), timeout)
    reports = [report for text in printed.stdouts for report in _parse(text)]
    for report in reports:
        if report.blame:
            raise Unfit(report.reason, report.blame, node=report.node)
        if report.failed:
            problem = "on the job's node {}: {}".format(report.node, report.problem)
            raise SettingError(problem, code=report.code, key=report.key, fix=report.fix)
    if len(reports) < count:
        silent = sorted(set(names) - {report.node for report in reports})
        who = ", ".join(silent) or "{} of its {} nodes".format(count - len(reports), count)
        raise NodeError(
            "{} gave no answer: {}".format(who, commands.last_lines(printed.stderr)),
            code=UNREACHABLE,
            key="backend.work_dir",
            fix="make sure that every node is up, shares work_dir, and has the backend's python",
        )
    for line in printed.stderr.splitlines()[:100]:
        output.warn(spec.allocation, "from its nodes: " + line)
    return [report for report in reports if report.node != own]


def _parse(text: str) -> List[messages.Report]:
    """Return the report in what one node printed, or [] if there is none."""
    # A launcher may break a long line. The JSON itself has no line break.
    answer = text.replace("\n", "").partition(ANSWER_MARKER)[2]
    try:
        return [messages.decode_as(messages.Report, answer[: answer.rfind("}") + 1])]
    except ValueError:
        return []
