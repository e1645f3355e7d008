"""The small scripts through which a job's containers come back to this package."""

import os
import shlex
import shutil
import signal
import sys
from typing import Dict, List

from . import docker, files, lease, messages
from .commands import utf8

_HOST_PATHS = ("PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR")


def install(setting: messages.Setting, setting_path: str) -> Dict[str, str]:
    """Returns the variables that make a runner use them."""
    engine = setting.spec.job_containers.engine
    if not engine:
        return {}
    control = os.path.join(setting.directory, "control")
    arguments = [setting_path, shutil.which(engine) or engine]
    if engine not in docker.ENGINES:
        hook = os.path.join(control, "containers.sh")
        _write(hook, "container_hook", arguments)
        return {"ACTIONS_RUNNER_CONTAINER_HOOKS": hook}
    os.mkdir(os.path.join(control, "bin"))
    for name in {"docker", engine}:
        _write(os.path.join(control, "bin", name), "docker_shim", arguments)
    path = setting.spec.env.get("PATH") or setting.host_env.get("PATH", os.defpath)
    env = {name: text for name, text in setting.host_env.items() if name.startswith("DOCKER_")}
    if engine == "podman":  # the job's logins must not end up among the account's
        env["REGISTRY_AUTH_FILE"] = os.path.join(setting.directory, "engine", "auth.json")
        files.create(env["REGISTRY_AUTH_FILE"], b'{"auths": {}}')
    return dict(env, PATH="{}/bin:{}".format(control, path))


def _write(path: str, module: str, arguments: List[str]) -> None:
    main = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "main.py")
    argv = " ".join(map(shlex.quote, [sys.executable, "-I", "-S", main, module, *arguments]))
    files.create(path, '#!/bin/sh\nexec {} "$@"\n'.format(argv).encode())
    os.chmod(path, 0o700)


def load(setting_path: str) -> messages.Setting:
    return messages.decode_as(messages.Setting, files.read(setting_path, messages.MAX_MESSAGE))


def job_environment(setting: messages.Setting) -> Dict[str, str]:
    """What a job's containers get of the runner's variables, the vendors' own aside."""
    env = dict(setting.spec.env, **setting.hardware)
    left_out = (*_HOST_PATHS, *lease.BY_INDEX)
    return {name: value for name, value in env.items() if name not in left_out}


def become(argv: List[str], env: Dict[str, str]) -> None:
    """Keep our process id, so that the runner's signals and the exit code pass straight through."""
    for signum in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores them, and children inherit that
        signal.signal(signum, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(argv[0], list(map(utf8, argv)), {utf8(k): utf8(v) for k, v in env.items()})
