"""Finding a cluster's scratch or project filesystem, to propose as `work_dir`."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from runnerd.agent.relay.detach import user_name
from runnerd.agent.system import filesystems
from runnerd.config.backends import BackendBase
from runnerd.init.ssh_shell import SshShell

_SHARED_FILESYSTEMS = ("lustre", "gpfs", "nfs", "nfs4", "beegfs", "ceph", "wekafs", "panfs")
_PROJECT_VARIABLES = ("WORK", "PROJECT")
_TIMEOUT = 15


def propose_work_dir(account: str, in_container: bool) -> str:
    """Return a directory on the first filesystem that runners can work on, or an empty text."""
    for place in _places(account):
        if not (os.path.isabs(place) and os.path.isdir(place) and os.access(place, os.W_OK)):
            continue
        with contextlib.suppress(OSError, ValueError):
            # In a shared directory the name includes the user, as others may run runnerd too.
            is_own = os.stat(place).st_uid == os.getuid() and not os.stat(place).st_mode & 0o022
            path = os.path.join(place, "runnerd" if is_own else f"runnerd-{user_name()}")
            if not filesystems.defects(path, "", in_container, docker=False):
                return str(BackendBase(work_dir=path).work_dir)
    return ""


def propose_over_ssh(shell: SshShell, account: str) -> str:
    """Do the same on another machine, going only by its variables. `check` tests the filesystem."""
    variables = shell.facts.variables
    project_places = (variables.get(name, "") for name in _PROJECT_VARIABLES)
    for place in filter(os.path.isabs, (*_scratch_places(account, variables), *project_places)):
        if shell.run(["test", "-d", place, "-a", "-w", place], _TIMEOUT).code == 0:
            is_own = shell.run(["test", "-O", place], _TIMEOUT).code == 0
            return os.path.join(place, "runnerd" if is_own else f"runnerd-{shell.user}")
    return ""


def _scratch_places(account: str, variables: Mapping[str, str]) -> Iterator[str]:
    for name in ("SCRATCH", "CINECA_SCRATCH", "VSC_SCRATCH", f"SCRATCH_{account}"):
        yield variables.get(name, "")
    if account and variables.get("MEMBERWORK"):  # at OLCF
        yield os.path.join(variables["MEMBERWORK"], account)


def _places(account: str) -> Iterator[str]:
    """Yield personal scratch space first, then the project's, then space that is not purged."""
    yield from _scratch_places(account, os.environ)
    # These paths are guesses, so they count only on a shared filesystem: compute nodes cannot
    # see a login node's own /scratch.
    for name in filter(None, (user_name(), account)):
        if filesystems.filesystem_type(f"/scratch/{name}") in _SHARED_FILESYSTEMS:
            yield f"/scratch/{name}"
    for name in _PROJECT_VARIABLES:
        yield os.environ.get(name, "")
