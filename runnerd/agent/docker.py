"""Command lines for Docker and Podman, and removing what a job made with them."""

import json
import os
import time
from typing import Dict, List

from . import commands, lease, messages
from .docker_options import RUN_SWITCHES, parse, words

ENGINES = ("docker", "podman")
LABEL = "runnerd.allocation"
_TIMEOUT = 120


def label(setting: messages.Setting) -> str:
    return "{}={}".format(LABEL, setting.spec.allocation)


def gpu_variables(container: messages.Container, setting: messages.Setting) -> Dict[str, str]:
    """These also hold for a privileged container, which has every device."""
    nvidia = ",".join(gpu.id for gpu in setting.gpus if gpu.vendor == "nvidia")
    amd = [gpu.selector for gpu in setting.gpus if gpu.vendor == "amd"]
    # CUDA images ask for all GPUs, and get them where nvidia is the default runtime.
    by_hook = nvidia if container.engine == "docker" and container.gpu != "none" else ""
    env = {"NVIDIA_VISIBLE_DEVICES": by_hook or "void"}
    # Only UUIDs will do. In the container, indices start again from 0.
    if not nvidia[:1].isdigit():
        env[lease.VARIABLES["nvidia"]] = nvidia
    if all(selector.startswith("GPU-") for selector in amd):
        env[lease.VARIABLES["amd"]] = ",".join(amd)
    return env


def gpu_options(container: messages.Container, setting: messages.Setting) -> List[str]:
    """Exactly the leased devices."""
    options = ["--env={}={}".format(*pair) for pair in gpu_variables(container, setting).items()]
    if container.gpu == "none":
        return options
    nvidia = [gpu for gpu in setting.gpus if gpu.vendor == "nvidia"]
    amd = [gpu for gpu in setting.gpus if gpu.vendor == "amd"]
    if container.engine == "podman":  # it accepts --gpus and may ignore it
        # Every CDI spec has indices, but under Slurm ours may not be the host's.
        names = [gpu.number if setting.spec.lease else gpu.id for gpu in nvidia]
        options += ["--device=nvidia.com/gpu=" + name for name in names]
    elif nvidia:
        options.append('--gpus="device={}"'.format(",".join(gpu.id for gpu in nvidia)))
    if amd:
        if not all(gpu.device for gpu in amd):
            raise OSError("the render node of a leased AMD GPU cannot be found")
        devices = ["/dev/kfd"] + [gpu.device for gpu in amd]
        options += ["--device=" + device for device in devices]
        options += ["--group-add=" + group for group in _groups(container.engine, devices)]
    return options


def with_gpus(
    options: List[str], container: messages.Container, setting: messages.Setting
) -> List[str]:
    """A job's options, then the pool's, then those for the GPUs. The last of a kind wins."""
    ours = gpu_options(container, setting)
    theirs = parse([*options, *container.args], RUN_SWITCHES)[0]
    if "--group-add=keep-groups" in ours:  # Podman takes no other group beside that
        theirs = [option for option in theirs if option.name != "--group-add"]
    return words(theirs) + ours


def _groups(engine: str, devices: List[str]) -> List[str]:
    if engine == "podman":
        return ["keep-groups"]
    return sorted({str(os.stat(device).st_gid) for device in devices if os.path.exists(device)})


def command(setting: messages.Setting, options: List[str]) -> List[str]:
    """What goes before bash's arguments, to run it in the runner's own container."""
    container = setting.spec.container
    argv = [container.engine, "run", "--rm", "--interactive", "--pull=never", "--entrypoint=bash"]
    argv += ["--name=" + setting.runner, "--label=" + label(setting), *options]
    # Without that, SELinux hides the mounts and the GPUs. Podman's --init needs a further package.
    argv.append("--security-opt=label=disable" if container.engine == "podman" else "--init")
    if not container.entrypoint:  # an image that starts its own runner keeps its own user
        argv.append("--user=" + _me_inside(container.engine))
    return [*argv, *with_gpus([], container, setting), container.image]


def _me_inside(engine: str) -> str:
    """The user in a container who is this one outside. For a rootless engine, that is root."""
    if engine == "podman":
        return "0:0"
    info = commands.output([engine, "info", "--format={{json .SecurityOptions}}"], _TIMEOUT)
    return "0:0" if "name=rootless" in info else "{}:{}".format(os.getuid(), os.getgid())


def context_variables() -> Dict[str, str]:
    """The engine that the account has chosen. A job's throwaway home knows nothing of that."""
    result = commands.run(
        ["docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}"], 30
    )
    return {"DOCKER_HOST": result.stdout.strip()} if result.code == 0 else {}


def image_command(engine: str, image: str) -> List[str]:
    text = commands.output([engine, "image", "inspect", "--format={{json .Config}}", image], 60)
    config = json.loads(text)
    argv: List[str] = (config.get("Entrypoint") or []) + (config.get("Cmd") or [])
    if not argv:
        raise OSError("{} has no entry point to start a runner with".format(image))
    return argv


def remove_all(engine: str, setting: messages.Setting) -> None:
    """Containers are the engine's children, so killing a job's processes leaves them running."""
    ours = "--filter=label=" + label(setting)
    for listing, removal in (
        (["ps", "--all"], ["rm", "--force", "--volumes"] + ["--time=0"] * (engine == "podman")),
        (["network", "ls"], ["network", "rm"]),
    ):
        names = commands.output([engine, *listing, "--quiet", ours], _TIMEOUT).split()
        if names:
            result = commands.run([engine, *removal, *names], _TIMEOUT)
            # One with --rm may be removing itself, so what counts is whether any is left.
            if result.code != 0 and _lingers([engine, *listing, "--quiet", ours]):
                raise OSError(commands.complaint([engine], result))


def _lingers(listing: List[str]) -> bool:
    deadline = time.monotonic() + 10
    while commands.output(listing, _TIMEOUT).strip():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.1)
    return False


def reclaim(engine: str, setting: messages.Setting, images: List[str]) -> None:
    """Take back the files that a container's users own, through an image that the job used."""
    if engine == "podman" and os.getuid():
        commands.run([engine, "unshare", "chown", "-hR", "0:0", setting.directory], _TIMEOUT * 5)
        return
    argv = [engine, "run", "--rm", "--pull=never", "--network=none", "--user=0:0"]
    argv += ["--label=" + label(setting), "--env=NVIDIA_VISIBLE_DEVICES=void"]
    argv += ["--volume={}:/reclaim".format(setting.directory), "--entrypoint=chown", "--"]
    for image in images:
        if commands.run([*argv, image, "-hR", _me_inside(engine), "/reclaim"], 600).code == 0:
            return
