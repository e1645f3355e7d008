"""A pool's `container`, in which the runner itself runs, with its whole job."""

import os
import shlex
from typing import Dict, List, Tuple

from .. import messages
from ..caches import job_cache
from ..gpus import vendors
from ..shell import notes
from ..system import files
from ..system.mounts import RUNNER_DIRECTORY
from . import shims
from .apptainer import apptainer_cli, loader_cache
from .docker import docker_cli, docker_user, kept_tmp

# Where the container sees the runner's directories. Their real paths could reveal the home's.
MOUNT = RUNNER_DIRECTORY
# The container's first script, for what can only be decided inside. It needs no more than bash.
_ENTER = """\
{index_driver}
ulimit -S -l hard
USER={user}
[[ $UID != 0 ]] || USER=root
while IFS=: read -r name _ id _; do
    [[ $id != "$UID" ]] || {{ USER=$name; break; }}
done 2>/dev/null </etc/passwd
export USER LOGNAME=$USER
if [[ -z ${hooks} ]] && ! PATH=$PATH:{path} type -P docker >/dev/null; then
    export {hooks}={refusing_hook}
fi
exec "$BASH" "$@"
"""
# An image's own runner aborts without libicu, and we cannot change that runner's configuration.
_WITHOUT_ICU = """\
for library in /usr/{,local/}lib*/{,*/}libicuuc.so* none; do [[ ! -e $library ]] || break; done
[[ $library != none ]] || export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
"""


def bash(setting: messages.Setting, install: str) -> Tuple[List[str], Dict[str, str]]:
    """Return the command that starts bash in the container, and the environment for the engine."""
    container, directory = setting.spec.container, setting.directory
    engine_dir = os.path.join(directory, "engine")
    binds = list(job_cache.binds(setting))
    # Not the whole release: a runner_dir that was once configured by hand holds that runner's key.
    for name in ("bin", "externals") if install else ():
        source = os.path.realpath(os.path.join(install, name))
        if os.path.isdir(source):
            binds.append("{}:{}/install/{}:ro".format(source, MOUNT, name))
    if container.engine not in docker_cli.ENGINES:
        cache, index_driver = loader_cache.index_driver(
            container, setting, container.image, engine_dir
        )
        options = apptainer_options(setting, binds + cache)
        argv = apptainer_cli.command(container, setting, container.image, options)
        notes.write_command(engine_dir, [*argv, "bash"])
        return [*argv, "bash", *_enter(setting, index_driver)], apptainer_cli.environment(setting)
    options = ["--volume=" + item for item in _own_binds(setting, "root", "control") + binds]
    if not container.entrypoint:
        options += ["--volume=" + _own_binds(setting, "home")[0], "--env=HOME=" + MOUNT + "/home"]
        options += docker_user.options(setting, MOUNT + "/home")
    options += kept_tmp.prepare(setting, container.engine, container.image, container.args)
    argv = docker_cli.command(setting, options)
    notes.write_command(engine_dir, argv)
    return [*argv, *_enter(setting, "")], setting.host_env


def apptainer_options(setting: messages.Setting, binds: List[str]) -> List[str]:
    """Return the options that give a container the runner's directories, and `binds`."""
    options = ["--home", *_own_binds(setting, "home"), "--pwd", MOUNT + "/root"]
    return options + ["--bind=" + item for item in _own_binds(setting, "root", "control") + binds]


def _own_binds(setting: messages.Setting, *names: str) -> List[str]:
    return ["{0}/{1}:{2}/{1}".format(setting.directory, name, MOUNT) for name in names]


def _enter(setting: messages.Setting, index_driver: str) -> List[str]:
    """Write the container's first script, and return the arguments with which bash runs it.

    The script sets the container up, and then runs bash again with any further arguments.
    """
    script = _ENTER.format(
        index_driver=index_driver,
        user=shlex.quote(docker_user.account_name()),
        path=shlex.quote(setting.spec.env.get("PATH", "/usr/bin")),
        hooks=shims.HOOKS_VARIABLE,
        refusing_hook="{}/control/{}".format(MOUNT, shims.REFUSING_HOOK),
    )
    if setting.spec.container.entrypoint:
        script = _WITHOUT_ICU + script
    path = os.path.join(setting.directory, "control", "enter.sh")
    files.publish(path, script)
    os.chmod(path, 0o644)  # for any user of the container
    return [MOUNT + "/control/enter.sh"]


def environment(setting: messages.Setting, env: Dict[str, str]) -> Dict[str, str]:
    """Adapt the runner's variables to the container."""
    container = setting.spec.container
    others = {name: value for name, value in env.items() if name not in vendors.BY_INDEX}
    if container.engine in docker_cli.ENGINES:  # it has only its own GPUs, numbered from 0
        return others
    inside = apptainer_cli.hardware_variables(container, setting)
    return env if inside == setting.hardware else dict(others, **inside)


def entry_point(container: messages.Container) -> List[str]:
    """Return the command with which an image starts a runner of its own."""
    if container.engine in docker_cli.ENGINES:
        return docker_cli.image_command(container.engine, container.image)
    return [apptainer_cli.RUNSCRIPT]
