"""What a job has in the /tmp of each of its nodes, or the like.

A job without a container has two things there:

- The job's TMPDIR. It must be short enough for the path of a Unix socket, and should not be on a
  network filesystem.
- A link to the job's slot, if the slot's own path has a space or another character that the runner
  cannot handle.

A job in a container has two directories, which the containers of its tasks get as their /tmp and
their /dev/shm. The first task on a node makes them.
"""

import contextlib
import glob
import os
import re
import stat
import zlib
from typing import List

from .. import messages
from ..errors import SettingError
from ..system import files
from . import owners

_PREFIX = "runnerd-job-"
# A socket's path has room for 107 bytes, and Python's multiprocessing adds 32 to TMPDIR.
_MAX_PARENT = 40
_SHM = "/dev/shm"


def is_plain(path: str) -> bool:
    """Return whether a path is safe unquoted, which is how the runner passes scripts to bash."""
    return bool(re.match(r"/[\w@+=./-]*\Z", path))


def _parents() -> List[str]:
    """Return the usable temporary directories, with the site's or the prologue's choice first."""
    paths = [os.environ.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp", _SHM]
    return [
        path
        for path in paths
        if is_plain(path)
        and len(os.fsencode(path)) <= _MAX_PARENT
        and os.path.isdir(path)
        and os.access(path, os.W_OK | os.X_OK)
    ]


def _in_parent(name: str) -> str:
    parents = _parents()
    if not parents:
        raise SettingError(
            "cannot write to /tmp",
            code="no-temporary-directory",
            key="backend.prologue",
            fix="export a short TMPDIR in the backend's prologue",
        )
    return os.path.join(parents[0], name)


def new_name() -> str:
    """Return a path for a job's TMPDIR, which nobody else can guess and create first."""
    return _in_parent(_random_name())


def with_task_directories(setting: messages.Setting) -> messages.Setting:
    """Return the setting with paths for its tasks' /tmp and /dev/shm. Nothing is made yet."""
    parent = [*_parents(), "/tmp"][0]  # most jobs start no task, and need neither
    return setting._replace(
        tasks_tmp_dir=os.path.join(parent, _random_name()),
        tasks_shm_dir=os.path.join(_SHM, _random_name()),
    )


def of_tasks(setting: messages.Setting) -> List[str]:
    """Return the directories that a job's confined tasks have made on this node."""
    return list(filter(is_own_directory, [setting.tasks_tmp_dir, setting.tasks_shm_dir]))


def of_container(setting: messages.Setting) -> str:
    """Return the directory that is /tmp in the job's container, be it the pool's or the workflow's.

    Apptainer always has it there. Docker and Podman do only if `outlives_container`.
    """
    return os.path.join(setting.directory, "tmp", "tmp")


def outlives_container(spec: messages.Spec) -> bool:
    """Return whether somebody may want to see a container's /tmp after the job has failed."""
    return bool(spec.keep_failed_workspace or spec.hold_failed_allocation)


def create_for_container(setting: messages.Setting) -> None:
    if outlives_container(setting.spec):
        os.mkdir(of_container(setting))
        os.chmod(of_container(setting), 0o1777)  # for any of its users; the parent keeps others out


def _random_name() -> str:
    return _PREFIX + os.urandom(4).hex()


def plain_name(slot: str) -> str:
    """Return the slot's path if that is plain, or else the path for a link to the slot.

    The link's path is the same from job to job, unless somebody else has taken it.
    """
    if is_plain(slot):
        return slot
    link = _in_parent("runnerd-slot-{:08x}".format(zlib.crc32(os.fsencode(slot))))
    if os.path.lexists(link) and not _is_our_link(link, slot):
        return "{}-{}".format(link, os.urandom(4).hex())
    return link


def _is_our_link(link: str, slot: str) -> bool:
    try:
        return os.lstat(link).st_uid == os.getuid() and os.readlink(link) == slot
    except OSError:
        return False


def create(setting: messages.Setting, mailbox: str) -> None:
    """Make the job's TMPDIR, and the link to its slot if it needs one."""
    ensure(setting.tmp_dir, setting.runner, mailbox)
    if setting.directory != setting.slot and not _is_our_link(setting.directory, setting.slot):
        os.symlink(setting.slot, setting.directory)


def ensure(directory: str, runner: str, mailbox: str) -> None:
    """Make a temporary directory of a job's, unless another of its tasks or nodes has done so."""
    # A site's TMPDIR for the allocation may so far exist only on the first node.
    os.makedirs(os.path.dirname(directory), 0o700, exist_ok=True)
    try:
        os.mkdir(directory, 0o700)
    except FileExistsError:
        if not is_own_directory(directory):  # others can read its name on the first node
            raise
    else:
        owners.claim(directory, runner, mailbox)


def is_own_directory(path: str) -> bool:
    """Return whether a path is a directory of this account's, and not a link to one."""
    try:
        info = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid()


def remove_link(setting: messages.Setting) -> None:
    """Remove the link to the job's slot. Do so before freeing the slot, as the next job uses it."""
    is_ours = owners.owner(setting.slot) == setting.runner
    if is_ours and _is_our_link(setting.directory, setting.slot):
        os.unlink(setting.directory)


def remove_abandoned() -> None:
    """Remove the directories of jobs whose agents were killed, or could not reach this node."""
    for parent in _parents():
        for path in glob.glob(os.path.join(parent, _PREFIX + "[0-9a-f]" * 8)):
            if owners.is_abandoned(path, owners.owner(path)):
                with contextlib.suppress(OSError):
                    files.remove_tree(path)
