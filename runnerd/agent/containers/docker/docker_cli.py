"""Building command lines for Docker and Podman."""

import json
import os
import re
import resource
import stat
from typing import Dict, List

from ... import errors, messages
from ...gpus import devices, vendors
from ...system import commands
from ..docker_options import RUN_SWITCHES, Option, parse, words

ENGINES = ("docker", "podman")
LABEL = "runnerd.allocation"
_TIMEOUT = 120
_CAP_SYS_RESOURCE = 24


def label(setting: messages.Setting) -> str:
    """Return the label that marks a container, network or volume as this allocation's."""
    return "{}={}".format(LABEL, setting.spec.allocation)


def gpu_variables(container: messages.Container, setting: messages.Setting) -> Dict[str, str]:
    """Return the variables that keep a container to the job's GPUs.

    They also restrict a privileged container, which has every device.
    """
    nvidia = ",".join(gpu.id for gpu in setting.gpus if gpu.vendor == "nvidia")
    amd = [gpu.selector for gpu in setting.gpus if gpu.vendor == "amd"]
    # CUDA images ask for all GPUs, and get them where nvidia is the default runtime.
    for_runtime = nvidia if container.engine == "docker" and container.gpu != "none" else ""
    env = {"NVIDIA_VISIBLE_DEVICES": for_runtime or "void"}
    if not setting.gpus:
        return dict(env, **dict.fromkeys(vendors.VARIABLES.values(), ""))
    # Hide AMD's GPUs from a job that has none of them. NVIDIA's cannot be hidden from an AMD job in
    # the same way, since AMD's HIP obeys an empty CUDA_VISIBLE_DEVICES too.
    if not amd:
        env[vendors.VARIABLES["amd"]] = ""
    # Name GPUs only by UUID. The node's indices are wrong in the container, which counts from 0.
    if nvidia and not nvidia[:1].isdigit():
        env[vendors.VARIABLES["nvidia"]] = nvidia
    if amd and all(selector.startswith("GPU-") for selector in amd):
        env[vendors.VARIABLES["amd"]] = ",".join(amd)
    return env


def gpu_options(container: messages.Container, setting: messages.Setting) -> List[str]:
    """Return the options that give a container exactly the job's GPUs."""
    options = ["--env={}={}".format(*pair) for pair in gpu_variables(container, setting).items()]
    if container.gpu == "none":
        return options
    nvidia = [gpu for gpu in setting.gpus if gpu.vendor == "nvidia"]
    amd = [gpu for gpu in setting.gpus if gpu.vendor == "amd"]
    if container.engine == "podman":  # it accepts --gpus and may ignore it
        # Every CDI spec has indices, but a scheduler's cgroup may have renumbered ours.
        names = [gpu.number if setting.spec.lease else gpu.id for gpu in nvidia]
        options += ["--device=nvidia.com/gpu=" + name for name in names]
    elif nvidia:
        options.append('--gpus="device={}"'.format(",".join(gpu.id for gpu in nvidia)))
    if amd:
        if not all(gpu.device for gpu in amd):
            problem = "the render node of one of the job's AMD GPUs cannot be found in /dev/dri"
            raise errors.NodeError(problem, code="render-node-missing")
        options += _attach(container.engine, [devices.AMD_DRIVER] + [gpu.device for gpu in amd])
    return options


def node_options(engine: str, setting: messages.Setting) -> List[str]:
    """Return options for what the node has and a container lacks: shared memory and devices."""
    half_of_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    options = ["--shm-size={}m".format(half_of_memory >> 20)]  # as Linux sizes /dev/shm
    found = devices.files(setting)
    if found:  # their drivers pin the memory that they transfer
        options += _attach(engine, found) + _locked_memory(engine)
    return options


def with_defaults(defaults: List[str], options: List[str], pool_args: List[str]) -> List[str]:
    """Return `options`, preceded by the `defaults` that neither they nor `pool_args` override."""
    chosen = parse([*options, *pool_args], RUN_SWITCHES)[0]
    decided = set(map(_subject, chosen))
    if any(o.name == "--ipc" and o.value not in ("private", "shareable") for o in chosen):
        decided.add("--shm-size")  # Podman refuses a size for memory that is not the container's
    if any(option.name == "--group-add" for option in chosen):
        decided.add("--group-add=keep-groups")
    kept = [o for o in parse(defaults, RUN_SWITCHES)[0] if _subject(o) not in decided]
    return words(kept) + options


def _subject(option: Option) -> str:
    """Return what an option sets: its name or, if it can be repeated, as in "--ulimit=memlock"."""
    if option.name in ("--device", "--group-add", "--ulimit"):
        return "{}={}".format(option.name, re.split("[:=]", option.value or "")[0])
    return option.name


def _attach(engine: str, paths: List[str]) -> List[str]:
    groups = ["--group-add=" + group for group in _groups(engine, paths)]
    return ["--device=" + path for path in paths] + groups


def _locked_memory(engine: str) -> List[str]:
    """Return options for as much locked memory as the engine may allow.

    Asking for more would stop the container from starting.
    """
    if engine == "podman":
        return ["--ulimit=memlock={0}:{0}".format(resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])]
    allowed = _root_may_raise_limits() and not _is_rootless(engine)
    return ["--ulimit=memlock=-1:-1"] if allowed else []


def _root_may_raise_limits() -> bool:
    """Return whether root may raise limits, which it may not if this machine is a container."""
    with open("/proc/self/status", "rb") as file:
        bounds = [int(line.split()[1], 16) for line in file if line.startswith(b"CapBnd:")]
    return any(bound >> _CAP_SYS_RESOURCE & 1 for bound in bounds)


def with_gpus(
    options: List[str], container: messages.Container, setting: messages.Setting
) -> List[str]:
    """Return a job's options, then the pool's, then those for the GPUs. The last of a kind wins."""
    ours = gpu_options(container, setting)
    theirs = parse([*options, *container.args], RUN_SWITCHES)[0]
    if "--group-add=keep-groups" in ours:  # Podman takes no other group beside that
        theirs = [option for option in theirs if option.name != "--group-add"]
    return words(theirs) + ours


def _groups(engine: str, paths: List[str]) -> List[str]:
    """Return the groups that let a container's user open these devices."""
    modes = [os.stat(path) for path in paths if os.path.exists(path)]
    restricted = [info for info in modes if not info.st_mode & stat.S_IWOTH]
    if engine == "podman":
        return ["keep-groups"] if restricted or not modes else []
    return sorted({str(info.st_gid) for info in restricted})


def command(setting: messages.Setting, options: List[str]) -> List[str]:
    """Return the command that runs bash in the runner's own container, up to bash's arguments."""
    container = setting.spec.container
    argv = [container.engine, "run", "--rm", "--interactive", "--pull=never", "--entrypoint=bash"]
    argv += ["--name=" + setting.runner, "--label=" + label(setting), *options]
    # Without label=disable, SELinux hides the mounts and the GPUs from Podman's container. Podman
    # gets no --init, which would need a further package.
    argv.append("--security-opt=label=disable" if container.engine == "podman" else "--init")
    if not container.entrypoint:  # an image that starts its own runner keeps its own user
        argv.append("--user=" + user_inside(container.engine))
    defaults = with_defaults(node_options(container.engine, setting), [], container.args)
    return [*argv, *with_gpus(defaults, container, setting), container.image]


def user_inside(engine: str) -> str:
    """Return the UID:GID in a container that maps to this account. If rootless, that is root."""
    if engine == "podman" or _is_rootless(engine):
        return "0:0"
    return "{}:{}".format(os.getuid(), os.getgid())


def _is_rootless(engine: str) -> bool:
    info = commands.output([engine, "info", "--format={{json .SecurityOptions}}"], _TIMEOUT)
    return "name=rootless" in info


def context_variables() -> Dict[str, str]:
    """Return DOCKER_HOST for the account's Docker context, which a job's own HOME lacks."""
    result = commands.run(
        ["docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}"], 30
    )
    return {"DOCKER_HOST": result.stdout.strip()} if result.code == 0 else {}


def image_command(engine: str, image: str) -> List[str]:
    """Return an image's ENTRYPOINT and CMD, as one command."""
    text = commands.output([engine, "image", "inspect", "--format={{json .Config}}", image], 60)
    config = json.loads(text)
    argv: List[str] = (config.get("Entrypoint") or []) + (config.get("Cmd") or [])
    if not argv:
        problem = "{} has no entry point to start a runner with".format(image)
        raise errors.SettingError(problem, code="no-entry-point", key=errors.IMAGE_KEY)
    return argv
