"""Following a workflow's `container:` through the runner's own calls of `docker`.

That is for looking into a job: `runnerd shell` has to find the container, a held job needs it to
stay, and a kept workspace needs its /tmp.
"""

import contextlib
import os
from typing import List

from ... import messages
from ...shell import notes
from .. import used_images
from ..docker_options import RUN_SWITCHES, Option, parse
from . import kept_tmp


def is_called_by_runner() -> bool:
    """Return whether the runner itself has called the shim, and not a step."""
    with contextlib.suppress(OSError), open("/proc/{}/comm".format(os.getppid()), "rb") as file:
        return file.read().strip() == b"Runner.Worker"
    return False


def with_kept_tmp(args: List[str], setting: messages.Setting) -> List[str]:
    """Return the runner's arguments, with a mount at /tmp if they create the job's container."""
    if args[:1] != ["create"] or args[-2:] != ["-f", "/dev/null"]:  # it runs `tail -f /dev/null`
        return args
    containers, rest = setting.spec.job_containers, parse(args[1:], RUN_SWITCHES)[1]
    if not rest:
        return args
    image = containers.images.get(rest[0], rest[0])
    used_images.note_image(setting, image)  # the copy may hold root's files
    mount = kept_tmp.prepare(setting, containers.engine, image, [*containers.args, *args[1:]])
    return ["create", *mount, *args[1:]]


def note_step(given: List[Option], rest: List[str], setting: messages.Setting) -> None:
    """Note the step that the runner starts with these options and other arguments of `exec`."""
    env, directory = {}, ""
    for option in given:
        name, equals, value = (option.value or "").partition("=")
        if option.name == "--env" and (equals or name in os.environ):
            env[name] = value if equals else os.environ[name]
        elif option.name == "--workdir":
            directory = option.value or ""
    if directory and rest:  # the runner's own probes of the image name no directory
        notes.write_step(setting, notes.Step(env, directory, rest[0]))


def must_stay(args: List[str], setting: messages.Setting) -> bool:
    """Return whether the runner is removing the job's container or its network too early.

    If the job has failed, a shell may yet enter it. The agent removes both in any case.
    """
    step = notes.read_step(setting) if setting.spec.hold_failed_allocation else None
    if step is None:
        return False
    return args[:2] == ["network", "rm"] or (args[:1] == ["rm"] and args[-1] == step.container)
