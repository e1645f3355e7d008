"""Laying out one runner's directories and starting its process."""

import contextlib
import os
import shlex
import subprocess
from typing import Dict

from . import containers, files, guard, messages, processes, root

# What Slurm says about the hardware that it granted.
_FORWARDED = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_CPUS_ON_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURMD_NODENAME",
)
_FORWARDED_WITHOUT_CONTAINER = ("PATH", "LD_LIBRARY_PATH", "USER", "LOGNAME", "SLURM_CONF")


def lay_out(directory: str) -> None:
    os.mkdir(directory, 0o700)
    for name in ("root", "home", "tmp", "control", "engine"):
        os.mkdir(os.path.join(directory, name))


def start(spec: messages.Spec, order: messages.Start, directory: str) -> "subprocess.Popen[bytes]":
    if not os.path.isfile(os.path.join(order.install, "bin", "Runner.Listener")):
        raise OSError("there is no runner in {} on this node".format(order.install))
    if spec.engine:
        inside, install_inside = containers.MOUNT, containers.MOUNT + "/install"
        prefix = containers.command(spec, directory, order.install)
        env = containers.environment(directory)
    else:
        inside, install_inside, prefix = directory, order.install, []
        env = _inherited(*_FORWARDED_WITHOUT_CONTAINER)
        env.update(HOME=directory + "/home", TMPDIR=directory + "/tmp")
    env[processes.TAG] = spec.allocation

    root.build(os.path.join(directory, "root"), order.install, install_inside)
    if not order.config_args:
        root.unpack_jit_config(os.path.join(directory, "root"), order.credential)
    files.create(directory + "/control/start.sh", _script(spec, order, inside).encode())

    child = subprocess.Popen(
        [*prefix, "bash", inside + "/control/start.sh"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        cwd=directory + "/home",
        env=env,
        start_new_session=True,
    )
    assert child.stdin
    with child.stdin, contextlib.suppress(BrokenPipeError):
        if order.config_args:
            child.stdin.write(order.credential.encode() + b"\n")
    return child


def _inherited(*names: str) -> Dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _script(spec: messages.Spec, order: messages.Start, inside: str) -> str:
    """Variables go in a script because the engines shell-evaluate the ones that they pass on."""
    env = {"LANG": "C.UTF-8", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}  # needs no libicu
    env.update(spec.env)
    env.update(_inherited(*_FORWARDED))
    env[processes.TAG] = spec.allocation
    env["ACTIONS_RUNNER_HOOK_JOB_STARTED"] = "{}/control/{}".format(inside, guard.HOOK)

    lines = ["set -e", "umask 022", "cd " + shlex.quote(inside + "/root")]
    lines += ["export " + shlex.quote("{}={}".format(*item)) for item in sorted(env.items())]
    if order.config_args:
        arguments = " ".join(shlex.quote(argument) for argument in order.config_args)
        lines.append("IFS= read -r token")
        lines.append(
            "ACTIONS_RUNNER_INPUT_TOKEN=$token RUNNER_ALLOW_RUNASROOT=1 ./config.sh " + arguments
        )
    # Not run.sh, which hides failures, retries for ever and forwards no signals.
    lines.append("exec bin/Runner.Listener run </dev/null")
    return "\n".join(lines) + "\n"
