"""Giving a job's container a /tmp that outlasts it, for a kept workspace or a hold."""

import re
from typing import List

from ... import messages
from ...job import temporary
from ...system import commands
from ..docker_options import RUN_SWITCHES, parse
from . import docker_cli

_MOUNTING = ("--volume", "--mount", "--tmpfs")
_AT_TMP = re.compile(r"(^|:|(target|dst|destination)=)/tmp/?($|[:,](?!/))")  # in their values
_TARGET = "/runnerd-tmp"
# Entry by entry, as `cp -a /tmp/.` would also give the directory itself to root.
_COPY = """\
cd /tmp || exit 0
for name in * .[!.]* ..?*; do
    if [ -e "$name" ] || [ -L "$name" ]; then cp -a "./$name" {}/ || exit; fi
done
""".format(_TARGET)
_COPY_TIMEOUT = 120


def prepare(setting: messages.Setting, engine: str, image: str, others: List[str]) -> List[str]:
    """Fill the directory for /tmp from the image, and return the options that mount it.

    There are none if no such /tmp is wanted, or if the container's `others` options mount one. Nor
    are there if the copy fails, since the job may need what its image has in /tmp.
    """
    mounts = (o.value or "" for o in parse(others, RUN_SWITCHES)[0] if o.name in _MOUNTING)
    if not temporary.outlives_container(setting.spec) or any(map(_AT_TMP.search, mounts)):
        return []
    volume = "--volume={}:".format(temporary.of_container(setting))
    argv = [engine, "run", "--rm", "--pull=never", "--network=none", "--user=0:0"]
    argv += ["--label=" + docker_cli.label(setting), "--env=NVIDIA_VISIBLE_DEVICES=void"]
    if engine == "podman":  # or SELinux hides the mount
        argv.append("--security-opt=label=disable")
    argv += [volume + _TARGET, "--entrypoint=sh", "--", image, "-c", _COPY]
    is_copied = commands.run(argv, _COPY_TIMEOUT, env=setting.host_env).code == 0
    return [volume + "/tmp"] if is_copied else []
