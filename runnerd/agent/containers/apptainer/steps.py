"""Running a job's step in a container that has already been started."""

import re
import signal
import sys
from typing import List

from ... import messages
from ...gpus import gpu_selection
from ...shell import notes
from . import apptainer_cli
from .container_request import Json, Unsupported, arguments
from .running import Command, Container, with_driver_libraries

# What a step prints when it fails to install something. It is compiled only if a step fails.
_CANNOT_WRITE = (
    rb"Read-only file system|are you root|superuser privilege|(must|need to) be root"
    rb"|Permission denied.{0,20}/(usr|var|etc|opt)/|/(usr|var|etc|opt)/\S*.{0,20}Permission denied"
)
_SET_WRITABLE = "set writable = true in the pool's job_containers"
_ADD_FAKEROOT = "add --fakeroot to the args of the pool's job_containers"


def run_script(setting: messages.Setting, step: Json, state: Json) -> int:
    """Run a script or a JavaScript action in the job's container, and return its exit status."""
    if not state.get("container"):  # an always() step, after a failed start
        raise Unsupported("the job's container did not start")
    own = step.get("environmentVariables") or {}
    hardware = apptainer_cli.hardware_variables(setting.spec.job_containers, setting)
    command = Command(
        [step["entryPoint"], *arguments(step)],
        {**state["env"], **own, **gpu_selection.for_step(own, hardware)},
        step.get("workingDirectory") or "",
        step.get("prependPath") or [],
    )
    env = with_driver_libraries(command.env)
    noted = notes.Step(env, command.directory, state["container"], command.prepend_path)
    notes.write_step(setting, noted)
    return run(setting, Container(state["container"]), command)


def run(setting: messages.Setting, container: Container, command: Command) -> int:
    """Run a step, passing its output and the runner's signals through."""
    sys.stdout.flush()
    signals: List[int] = []
    # To cancel a step the runner sends SIGINT, then SIGTERM, and then kills only this process.
    signal.signal(signal.SIGINT, lambda *_: signals.append(signal.SIGINT))
    signal.signal(signal.SIGTERM, lambda *_: signals.append(signal.SIGKILL))
    last_output = bytearray()

    def show(stream: int, data: bytes) -> None:
        target = sys.stdout.buffer if stream == 1 else sys.stderr.buffer
        target.write(data)
        target.flush()
        last_output.extend(data)
        del last_output[:-8192]

    process = container.spawn(command)
    code = None
    while code is None:  # the runner and the agent enforce the job's timeouts
        code = process.wait(show, 0.2)
        if signals:
            process.kill(signals.pop(0))
    process.release()
    advice = install_advice(setting.spec.job_containers)
    if code and advice and re.search(_CANNOT_WRITE, last_output):
        print("\n::error::runnerd: if this step has to change the image, " + advice)
    return code


def install_advice(containers: messages.Container) -> str:
    """Say what the pool would need for a step to install packages, or "" if it has it all."""
    lacking = [] if containers.writable else [_SET_WRITABLE]
    if not apptainer_cli.runs_as_root(containers):
        lacking.append("for apt-get or dnf, " + _ADD_FAKEROOT)
    return "; ".join(lacking)
