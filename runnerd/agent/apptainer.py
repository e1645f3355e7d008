"""Command lines for Singularity and Apptainer."""

import os
from typing import Dict, List, Sequence

from . import commands, messages

# It runs the image's ENTRYPOINT and CMD, or its %runscript.
RUNSCRIPT = "/.singularity.d/runscript"


def command(
    container: messages.Container, setting: messages.Setting, image: str, options: Sequence[str]
) -> List[str]:
    """What goes before a command, to run it in the container."""
    # --containall hides the home directory, the site's binds and other processes.
    argv = [container.engine, "--quiet", "exec", "--containall", "--no-mount", "hostfs"]
    # Without --workdir, /tmp is a 64 MB RAM disk.
    argv += ["--workdir", os.path.join(setting.directory, "tmp"), *options]
    gpu = container.gpu
    if gpu == "auto":
        gpu = _vendor_flag(setting.gpus)
    if gpu != "none":
        argv.append("--" + gpu)
    if os.getuid() == 0 and _is_unprivileged(container.engine):
        argv.append("--userns")
    if must_unpack(container.engine, image):
        argv.append("--unsquash")
    return [*argv, *container.args, image]


def environment(setting: messages.Setting) -> Dict[str, str]:
    """The engine's own. Site modules set bind variables, which even --containall obeys."""
    # With TMPDIR there, an unpacked image goes with the workspace.
    return dict(setting.host_env, TMPDIR=os.path.join(setting.directory, "engine"))


def reclaim(engine: str, setting: messages.Setting, images: List[str]) -> None:
    """Take back the files that --fakeroot gave to other users."""
    for image in images:
        argv = [engine, "exec", "--fakeroot", "--containall", "--bind", setting.directory + ":/mnt"]
        argv += ["--unsquash"] * must_unpack(engine, image)
        if commands.run([*argv, image, "chown", "-hR", "0:0", "/mnt"], 600).code == 0:
            return


def must_unpack(engine: str, image: str, overlay: bool = False) -> bool:
    """Without its setuid helper Apptainer needs FUSE to mount a SIF file, and has no fallback.

    An overlay on top of that is fuse-overlayfs, under which node hangs.
    """
    can_mount = os.access("/dev/fuse", os.R_OK | os.W_OK) and not overlay
    return os.path.isfile(image) and not can_mount and _is_unprivileged(engine)


def _is_unprivileged(engine: str) -> bool:
    return "APPTAINER_SUID_INSTALL=0" in commands.run([engine, "buildcfg"], 30).stdout


def _vendor_flag(leased: List[messages.Gpu]) -> str:
    is_amd = leased[0].vendor == "amd" if leased else os.path.exists("/dev/kfd")
    return "rocm" if is_amd else "nv"
