"""Running a runner in Singularity or Apptainer."""

import os
import shutil
from typing import Dict, List

from . import commands, messages

# Where a runner's directories appear. Their outside paths could give away the home directory.
MOUNT = "/runnerd"


def check(spec: messages.Spec) -> None:
    """Fail before a credential is minted for a container that cannot start."""
    if not shutil.which(spec.engine):
        raise OSError(commands.not_found(spec.engine))
    if not os.path.exists(spec.image):
        raise OSError("the image {} is missing on this node".format(spec.image))


def command(spec: messages.Spec, directory: str, install: str) -> List[str]:
    """What goes before a command, to run it in the container."""
    # --containall hides the home directory, the site's binds and other processes.
    argv = [spec.engine, "--quiet", "exec", "--containall", "--no-mount", "hostfs"]
    # Without --workdir, /tmp is a 64 MB RAM disk.
    argv += ["--workdir", os.path.join(directory, "tmp")]
    argv += ["--home", "{}/home:{}/home".format(directory, MOUNT)]
    argv += ["--bind", "{}/root:{}/root".format(directory, MOUNT)]
    argv += ["--bind", "{}/control:{}/control".format(directory, MOUNT)]
    argv += ["--bind", "{}:{}/install:ro".format(install, MOUNT)]
    gpu = _detect_gpu() if spec.gpu == "auto" else spec.gpu
    if gpu != "none":
        argv.append("--" + gpu)
    return argv + _site_flags(spec) + spec.engine_args + [spec.image]


def environment(directory: str) -> Dict[str, str]:
    """The engine's own. Site modules set bind variables, which even --containall obeys."""
    kept = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "XDG_RUNTIME_DIR")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    env["TMPDIR"] = os.path.join(directory, "engine")  # an unpacked image goes with the workspace
    return env


def _detect_gpu() -> str:
    if os.path.exists("/dev/nvidiactl"):
        return "nv"
    if os.path.exists("/dev/kfd") or "ROCR_VISIBLE_DEVICES" in os.environ:
        return "rocm"
    return "nv"


def _site_flags(spec: messages.Spec) -> List[str]:
    """Without a setuid helper, Apptainer needs a user namespace, and FUSE to mount a SIF file.

    It does not fall back by itself where FUSE is closed to users, or when run by root.
    """
    unpack = os.path.isfile(spec.image) and not os.access("/dev/fuse", os.R_OK | os.W_OK)
    flags = ["--unsquash"] * unpack + ["--userns"] * (os.getuid() == 0)
    if flags and "APPTAINER_SUID_INSTALL=0" in commands.run([spec.engine, "buildcfg"], 30).stdout:
        return flags
    return []
