"""The variables and the directory that a shell gets: those of the job's step, as far as known.

A job chooses all of these. So they may be used only where the job itself runs.
"""

import os
import re
import shlex
from typing import Dict, List

from .. import messages
from ..containers import runner_container
from ..joblog.job_processes import JobProcesses, variables_if_in_job
from ..system import commands, processes
from . import notes

_MAX_EXPORTS = 100000  # bytes; the script travels in one variable, which Linux limits to 128 KiB
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\Z")
_WITHHELD = re.compile(
    # The runner's credentials, the job's token, and an action's inputs, which often hold it.
    r"(ACTIONS|INPUT|STATE|_RUNNERD|RUNNERD_GITHUB_|RUNNERD_WEBHOOK_)_.*|(GITHUB|GH)_TOKEN"
    # What a command writes to these files would change the job's later steps.
    r"|GITHUB_(ENV|PATH|OUTPUT|STATE|STEP_SUMMARY)"
    # At the job's end the runner kills every process that has this one.
    r"|RUNNER_TRACKING_ID"
    # These are a shell's own.
    r"|_|PWD|OLDPWD|SHLVL|TERM|(BASH|SHELL)OPTS|BASH_VERSINFO|E?UID|PPID"
)


def of_job(setting: messages.Setting) -> notes.Step:
    """Return the job's running step or else its latest, without what a shell must not have."""
    step = notes.read_step(setting) or notes.Step(_of_running_step(setting))
    env = {name: value for name, value in step.env.items() if not _WITHHELD.fullmatch(name)}
    if setting.spec.container.entrypoint:  # the image chooses the variable for the runner's token
        env = {name: value for name, value in env.items() if name == "GITHUB_WORKSPACE"}
    if not step.container:
        env = dict(_of_pool(setting), **env)
    return step._replace(env=env, directory=env.get("GITHUB_WORKSPACE", step.directory))


def _of_pool(setting: messages.Setting) -> Dict[str, str]:
    """Return what any of the job's steps starts with, for when none of them can be seen."""
    env = dict(setting.spec.env, **setting.hardware)
    env[processes.TAG] = setting.spec.allocation
    if setting.spec.container.engine:
        return runner_container.environment(setting, env)
    own = {"HOME": setting.directory + "/home", "TMPDIR": setting.tmp_dir}
    return dict({"PATH": setting.host_env.get("PATH", os.defpath)}, **dict(own, **env))


def _of_running_step(setting: messages.Setting) -> Dict[str, str]:
    job = JobProcesses(setting.spec.allocation)
    job.refresh()
    for pid in [*job.steps(), *filter(None, [job.worker])]:
        env = variables_if_in_job(pid, setting)
        if env:
            return env
    # A runner that has no worker: take the newest process that is in a step.
    newest_first = reversed(processes.tagged(setting.spec.allocation))
    of_steps = (variables_if_in_job(pid, setting) for pid in newest_first)
    return next((env for env in of_steps if "GITHUB_RUN_ID" in env), {})


def exports(step: notes.Step) -> List[str]:
    """Return lines of sh that set the step's variables in a container."""
    pairs = ((name, value) for name, value in step.env.items() if _NAME.match(name))
    lines = sorted(("export " + shlex.quote("{}={}".format(*pair)) for pair in pairs), key=len)
    while len(commands.utf8("".join(lines))) > _MAX_EXPORTS:  # leave out the largest
        del lines[len(lines) * 99 // 100 :]
    if step.prepend_path:
        lines.append('export PATH={}:"$PATH"'.format(shlex.quote(":".join(step.prepend_path))))
    return lines
