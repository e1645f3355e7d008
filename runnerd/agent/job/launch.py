"""Laying out one runner's directories, and starting its process.

A runner's directory holds:

    root/     the runner's program, its identity and its work folder
    home/     the job's HOME
    tmp/      in its own tmp/, the /tmp of the job's container; see `temporary.of_container`
    control/  the scripts and hooks that the agent gives the runner
    engine/   the files of the job's container engine

The runner is started by a generated bash script, `control/start.sh`, which works the same with and
without a container.
"""

import contextlib
import os
import shlex
import subprocess
from typing import Callable, Dict, List, Sequence, Tuple

from .. import messages, schedulers
from ..caches import job_cache
from ..containers import runner_container, shims
from ..containers.docker import docker_cli
from ..errors import SettingError
from ..gpus import lease
from ..joblog import completed_hook
from ..mailbox import Mailbox, path_of
from ..nodes import other_nodes
from ..system import commands, files, processes
from . import certificates, hooks, root, slots, temporary, trust_check, variables
from .node_checks import SHARE_IT


def setting(
    spec: messages.Spec,
    runner: str,
    scratch: str,
    leased: List[messages.Gpu],
    cache_dir: str,
    finishing: Sequence[str] = (),
    others: Sequence[str] = (),
) -> messages.Setting:
    """Decide where a runner will work, and with what. Without a container, this takes a slot.

    `others` names the allocation's nodes, except for this one.
    """
    scheduler = schedulers.for_spec(spec)
    hardware = dict(variables.from_scheduler(spec), **lease.environment(spec, leased))
    hardware["RUNNERD_NODES"] = ",".join([scheduler.node_name(), *others])
    directory = os.path.join(scratch, runner)
    host_env = variables.for_engines()
    if spec.job_containers.engine == "docker" and "DOCKER_HOST" not in host_env:
        host_env.update(docker_cli.context_variables())
    found = messages.Setting(spec, runner, directory, leased, cache_dir, host_env, hardware)
    found = found._replace(other_nodes=list(others))
    if scheduler.launches_in_container(spec):
        return temporary.with_task_directories(found)
    if spec.container.engine:
        return found
    slot = slots.take(spec.scratch_dir, runner, path_of(cache_dir, spec.allocation), finishing)
    return found._replace(
        slot=slot, directory=temporary.plain_name(slot), tmp_dir=temporary.new_name()
    )


def prepare(
    setting: messages.Setting,
    mailbox: Mailbox,
    is_cancelled: Callable[[], bool] = lambda: False,
    finishing: Sequence[str] = (),
) -> None:
    """Lay out the runner's directories and run the before hook. `finishing` is as in `Start`."""
    spec = setting.spec
    # Record what needs cleaning up first, so that the relay can do it if this agent is killed.
    files.publish(mailbox.setting_path(setting.runner), messages.encode(setting))
    if setting.slot:
        temporary.create(setting, mailbox.path)
    else:
        os.mkdir(setting.directory, 0o700)
    for name in ("root", "home", "tmp", "control", "engine"):
        os.mkdir(os.path.join(setting.directory, name))
    temporary.create_for_container(setting)
    certificates.write_bundle(setting)
    job_cache.prepare(setting, finishing)
    other_nodes.prepare(setting)  # last, as they look at the workspace and the cache
    if spec.after:
        files.create(mailbox.hook_marker(setting.runner), b"")
    if spec.before:
        log = os.path.join(setting.directory, "before.log")
        hooks.run("before", spec.before, setting, log, is_cancelled)


def start(
    setting: messages.Setting, setting_path: str, order: messages.Start, preamble: str = ""
) -> "subprocess.Popen[bytes]":
    """Start the runner, after `prepare`. `setting_path` is where `setting` is stored.

    `preamble` is bash to run first, in the runner's container and environment.

    The credential is in no argument list, environment or script. A JIT config is unpacked into the
    runner's root, and a token goes through stdin.
    """
    spec, directory = setting.spec, setting.directory
    inside = _directory_inside(setting)
    if not spec.container.entrypoint:
        _build_root(setting, order.install)
        # By default the runner finds its work folder by its own real path, with links resolved. If
        # that path is not safe unquoted, it must be told to go through the link.
        needs_link = setting.slot and not temporary.is_plain(os.path.realpath(directory))
        work = directory + "/root/_work" if needs_link else ""
        if not order.config_args:
            root.unpack_jit_config(directory + "/root", order.credential, work)
        elif work:
            order = order._replace(config_args=[*order.config_args, "--work", work])
    env = _runner_environment(setting, inside)
    env.update(order.variables, **shims.install(setting, setting_path))
    if setting.slot:
        mailbox = Mailbox(os.path.dirname(setting_path))
        path = env.get("PATH") or os.environ.get("PATH", os.defpath)
        record = mailbox.submissions_path(setting.runner)
        env["PATH"] = schedulers.for_spec(spec).record_submissions(record, path, setting)
    child = _spawn(setting, order.install, _runner_script(spec, order, inside, env, preamble))
    assert child.stdin
    with child.stdin, contextlib.suppress(BrokenPipeError):
        if order.config_args or order.token_variable:
            child.stdin.write(order.credential.encode() + b"\n")
    return child


def start_script(setting: messages.Setting, install: str, script: str) -> "subprocess.Popen[bytes]":
    """Run bash in place of a runner: in its root, its container and its environment."""
    if install:
        _build_root(setting, install)
    inside = _directory_inside(setting)
    lines = _exports(_runner_environment(setting, inside))
    if install:
        lines.append("cd " + shlex.quote(inside + "/root"))
    child = _spawn(setting, install, "\n".join([*lines, script]))
    assert child.stdin
    child.stdin.close()
    return child


def _directory_inside(setting: messages.Setting) -> str:
    """Return the runner's directory as the runner sees it, which differs in a container."""
    return runner_container.MOUNT if setting.spec.container.engine else setting.directory


def _build_root(setting: messages.Setting, install: str) -> None:
    if not os.path.isfile(os.path.join(install, "bin", "Runner.Listener")):
        problem = "there is no runner in {} on this node".format(install)
        raise SettingError(problem, code="runner-missing", key="backend.runner_dir", fix=SHARE_IT)
    seen_at = runner_container.MOUNT + "/install" if setting.spec.container.engine else install
    root.build(setting.directory + "/root", install, seen_at)


def _spawn(setting: messages.Setting, install: str, script: str) -> "subprocess.Popen[bytes]":
    """Run a script in the runner's place, in a session of its own."""
    spec, directory = setting.spec, setting.directory
    files.create(directory + "/control/start.sh", script.encode())
    if spec.container.entrypoint:
        _open_to_any_user(directory + "/control")
    argv, process_env = _bash(setting, install)
    return subprocess.Popen(
        [*argv, _directory_inside(setting) + "/control/start.sh"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        cwd=directory + "/home",
        env=dict(process_env, **{processes.TAG: spec.allocation}),
        start_new_session=True,
    )


def _bash(setting: messages.Setting, install: str) -> Tuple[List[str], Dict[str, str]]:
    """Return the command and environment that start bash, in the pool's container if any."""
    if setting.spec.container.engine:
        return runner_container.bash(setting, install)
    private = {"HOME": setting.directory + "/home", "TMPDIR": setting.tmp_dir}
    return ["bash"], dict(variables.for_unconfined_job(setting.spec), **private)


def _open_to_any_user(control: str) -> None:
    """Let whichever user the image chooses use `control`. Its parent keeps others out."""
    os.chmod(control, 0o777)
    for name in os.listdir(control):
        os.chmod(os.path.join(control, name), 0o666)


def _runner_environment(setting: messages.Setting, inside: str) -> Dict[str, str]:
    spec = setting.spec
    has_locale = "LANG" in os.environ and not spec.container.engine
    env = {} if has_locale else {"LANG": "C.UTF-8"}
    env.update(certificates.environment(setting, inside + "/control/ca.pem"))
    env.update(job_cache.variables(setting))
    env.update(spec.env)
    env.update(setting.hardware)
    if spec.container.engine:
        env = runner_container.environment(setting, env)
    env[processes.TAG] = spec.allocation
    env["ACTIONS_RUNNER_HOOK_JOB_STARTED"] = "{}/control/{}".format(inside, trust_check.HOOK)
    return env


def _exports(env: Dict[str, str]) -> List[str]:
    """Return lines of bash that set the variables.

    They go in a script because the engines shell-evaluate or store the variables that they pass on.
    """
    return ["export " + shlex.quote("{}={}".format(*item)) for item in sorted(env.items())]


def _runner_script(
    spec: messages.Spec, order: messages.Start, inside: str, env: Dict[str, str], preamble: str
) -> str:
    """Return the script that tests the job-started hook and then becomes the runner."""
    lines = ["set -e", "umask " + variables.umask(spec), *_exports(env), preamble]
    lines.append(trust_check.SELF_TEST)
    if spec.container.entrypoint:
        lines.append("IFS= read -r {0}; export {0}".format(order.token_variable))
        entry_point = runner_container.entry_point(spec.container)
        lines.append("exec {} </dev/null".format(commands.shell_line(entry_point)))
        return "\n".join(lines) + "\n"
    lines += [completed_hook.TURN_ON, "cd " + shlex.quote(inside + "/root")]
    if order.config_args:
        lines.append("IFS= read -r token")
        inputs = "ACTIONS_RUNNER_INPUT_TOKEN=$token RUNNER_ALLOW_RUNASROOT=1"
        lines.append("{} ./config.sh {}".format(inputs, commands.shell_line(order.config_args)))
    # Not run.sh, which hides failures, retries for ever and forwards no signals.
    lines.append("exec bin/Runner.Listener run </dev/null")
    return "\n".join(lines) + "\n"
