"""Installing the shims: small scripts through which a runner's use of containers reaches us.

Each shim runs a module of this package in a new process, with the path of the job's `Setting`.
"""

import os
import shutil
import signal
import sys
from typing import Dict, List

from .. import messages
from ..gpus import vendors
from ..system import commands, files
from ..system.commands import own_module, utf8
from .docker import docker_cli

COMPOSE = "docker-compose"
HOOKS_VARIABLE = "ACTIONS_RUNNER_CONTAINER_HOOKS"
# The container hook of a runner that has no way to start a container. It only says so.
REFUSING_HOOK = "no-containers.sh"
_DOCKER_SHIM = "containers.docker.docker_shim"
_CONTAINER_HOOK = "containers.apptainer.container_hook"
_HOST_PATHS = ("PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR")
_REFUSAL = """\
[[ $(</dev/stdin) =~ \\"command\\":\\ *\\"cleanup_job\\" ]] && exit
echo "::error::runnerd cannot start this job's container, services or Docker action: {}"
exit 1
"""
_IN_CONTAINER = (
    "its pool sets 'container', so the runner is already in one. "
    "Use a pool that sets 'job_containers' instead, or remove them from the job."
)
_NO_DOCKER = (
    "this node has no docker. Set 'job_containers' in its pool, "
    "with the engine that the node has: apptainer, singularity or podman."
)


def install(setting: messages.Setting, setting_path: str) -> Dict[str, str]:
    """Write the shims for the pool's engine. Returns the variables that turn them on."""
    engine = setting.spec.job_containers.engine
    control = os.path.join(setting.directory, "control")
    path = setting.spec.env.get("PATH") or setting.host_env.get("PATH", os.defpath)
    if not engine:
        return _install_refusal(setting, path)
    arguments = [setting_path, shutil.which(engine) or engine]
    if engine not in docker_cli.ENGINES:
        hook = os.path.join(control, "containers.sh")
        _write_shim(hook, _CONTAINER_HOOK, arguments)
        return {HOOKS_VARIABLE: hook}
    os.mkdir(os.path.join(control, "bin"))
    for name in {"docker", engine}:
        _write_shim(os.path.join(control, "bin", name), _DOCKER_SHIM, arguments)
    compose = shutil.which(COMPOSE, path=path)
    if compose:
        _write_shim(os.path.join(control, "bin", COMPOSE), _DOCKER_SHIM, [setting_path, compose])
    _offer_plugins(setting)
    env = {name: text for name, text in setting.host_env.items() if name.startswith("DOCKER_")}
    if engine == "podman":  # the job's logins must not end up among the account's
        env["REGISTRY_AUTH_FILE"] = os.path.join(setting.directory, "engine", "auth.json")
        files.create(env["REGISTRY_AUTH_FILE"], b'{"auths": {}}')
    return dict(env, PATH="{}/bin:{}".format(control, path))


def _install_refusal(setting: messages.Setting, path: str) -> Dict[str, str]:
    """Write a hook that explains why no container can be started, where that is so.

    Without it, the job's log would say only "docker: command not found".
    """
    hook = os.path.join(setting.directory, "control", REFUSING_HOOK)
    if setting.spec.container.engine:  # enter.sh turns the hook on, if the image has no docker
        files.create(hook, _REFUSAL.format(_IN_CONTAINER).encode())
    elif not shutil.which("docker", path=path) and HOOKS_VARIABLE not in setting.spec.env:
        files.create(hook, _REFUSAL.format(_NO_DOCKER).encode())
        return {HOOKS_VARIABLE: hook}
    return {}


def _offer_plugins(setting: messages.Setting) -> None:
    """Let the job use the account's Docker plug-ins, such as Compose and Buildx.

    A user without root installs them in the account's home, and the job has a different HOME.
    """
    plugins = os.path.join(setting.host_env.get("HOME", "/"), ".docker", "cli-plugins")
    if os.path.isdir(plugins):
        own = os.path.join(setting.directory, "home", ".docker", "cli-plugins")
        os.makedirs(own, exist_ok=True)
        for name in os.listdir(plugins):
            # Not a link, through which a job that installs its own would overwrite the account's.
            _write_script(os.path.join(own, name), [os.path.join(plugins, name)])


def _write_shim(path: str, module: str, arguments: List[str]) -> None:
    """Write a script that calls `main` of one of this package's modules."""
    _write_script(path, own_module(module, *arguments))


def _write_script(path: str, argv: List[str]) -> None:
    # Debian's sh would drop a variable such as INPUT_GITHUB-TOKEN. -p ignores a step's BASH_ENV.
    script = '#!/bin/bash -p\nexec {} "$@"\n'.format(commands.shell_line(argv))
    files.create(path, utf8(script))
    os.chmod(path, 0o700)


def load(setting_path: str) -> messages.Setting:
    """Read the job's `Setting`, in a process that a shim has started."""
    return messages.decode_as(messages.Setting, files.read(setting_path, messages.MAX_MESSAGE))


def job_environment(setting: messages.Setting) -> Dict[str, str]:
    """Return the variables that each of a job's containers gets, except for the GPU vendors'."""
    env = dict(setting.spec.env, **setting.hardware)
    left_out = (*_HOST_PATHS, *vendors.BY_INDEX)
    return {name: value for name, value in env.items() if name not in left_out}


def become(argv: List[str], env: Dict[str, str]) -> None:
    """Replace this process with a command, so that signals and its exit code pass through."""
    # Python ignores these two, and the command would inherit that.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(argv[0], list(map(utf8, argv)), {utf8(k): utf8(v) for k, v in env.items()})
