"""Removing a job's files, or keeping a failed job's workspace for a while.

A job can leave files that this account may not remove: a container's root or `sudo` made them. They
are first given back to this account, by the same means that the job had.
"""

import contextlib
import os
import time

from .. import messages
from ..containers import used_images
from ..containers.apptainer import apptainer_cli
from ..containers.docker import docker_cleanup, docker_cli
from ..system import commands, files
from . import slots, temporary

_UNTIL = ".until-"  # in a kept workspace's name, before the time at which it expires
_KEPT_TMP = "_job_tmp"  # the name of the job's /tmp in a kept workspace
_MOVE_TIMEOUT = 600


def remove(setting: messages.Setting, engine: str, keep: bool) -> str:
    """Remove all of a runner's files, except for its workspace and its /tmp if `keep`.

    Returns where the workspace is kept, or "". `engine` is the container engine that the job had.
    """
    if setting.slot:
        temporary.remove_link(setting)
        setting = setting._replace(directory=slots.vacate(setting.slot, setting.runner))
    work = _work_folder(setting.directory) if keep else ""
    kept = ""
    if work:
        reclaim(engine, setting, setting.directory)
        kept = _keep(work, setting)
    if kept:
        with contextlib.suppress(OSError):  # the workspace is worth keeping without it
            _keep_tmp(engine, setting, kept)
    for directory in filter(None, [setting.tmp_dir, *temporary.of_tasks(setting)]):
        _remove_directory(engine, setting, directory)
    # If the files have just been reclaimed, spare the walk that would look for others' files again.
    _remove_directory("" if work else engine, setting, setting.directory)
    return kept


def _remove_directory(engine: str, setting: messages.Setting, directory: str) -> None:
    if not os.path.lexists(directory):
        return
    if engine:  # reclaim first, since the image that it needs may be in this directory
        reclaim(engine, setting, directory)
    try:
        files.remove_tree(directory)
    except OSError:
        reclaim("", setting, directory)
        files.remove_tree(directory)


def reclaim(engine: str, setting: messages.Setting, directory: str) -> None:
    """Make this account the owner of files that the job made as another user."""
    if os.path.islink(directory) or not _has_other_users_files(directory):
        return
    if engine:
        tools = docker_cleanup if engine in docker_cli.ENGINES else apptainer_cli
        tools.reclaim(engine, setting._replace(directory=directory), used_images.read(setting))
    if not engine or _has_other_users_files(directory):
        commands.try_sudo("chown", "-hR", "{}:{}".format(os.getuid(), os.getgid()), directory)


def _has_other_users_files(directory: str) -> bool:
    find = ["find", directory, "!", "-user", str(os.getuid()), "-print", "-quit"]
    return bool(commands.run(find, 600).stdout)


def _work_folder(directory: str) -> str:
    """Return the runner's `_work`, or "" if it is missing or the job has put a link in its path.

    Nothing else is ever kept, since the rest of the directory holds the runner's key.
    """
    work = os.path.join(directory, "root", "_work")
    is_in_place = os.path.realpath(work) == os.path.join(os.path.realpath(directory), "root/_work")
    return work if is_in_place and os.path.isdir(work) else ""


def _keep(work: str, setting: messages.Setting) -> str:
    """Move a workspace to where it is kept. Returns its new path, or "" if it cannot be kept."""
    parent = _own_kept_directory(setting.spec.scratch_dir, create=True)
    if not parent:
        return ""
    until = int(time.time() + setting.spec.keep_failed_workspace) + 1
    kept = os.path.join(parent, setting.runner + _UNTIL + str(until))
    os.rename(work, kept)
    return kept


def _keep_tmp(engine: str, setting: messages.Setting, kept: str) -> None:
    """Move the /tmp of the job's container, or else the job's TMPDIR, into its kept workspace."""
    source = temporary.of_container(setting)
    if setting.tmp_dir and not (temporary.is_own_directory(source) and os.listdir(source)):
        source = setting.tmp_dir
        reclaim(engine, setting, source)
    if temporary.is_own_directory(source):
        target = os.path.join(kept, _KEPT_TMP)
        files.remove_tree(target)  # the job may have put a link there
        # TMPDIR is often on another filesystem, and may hold sockets and pipes.
        commands.run(["mv", "-T", source, target], _MOVE_TIMEOUT)


def remove_expired(scratch_dir: str) -> None:
    """Remove the kept workspaces whose time is up."""
    with contextlib.suppress(OSError):
        parent = _own_kept_directory(scratch_dir)
        for name in os.listdir(parent) if parent else ():
            until = name.rpartition(_UNTIL)[2]
            if until.isdecimal() and int(until) <= time.time():
                files.remove_tree(os.path.join(parent, name))


def _own_kept_directory(scratch_dir: str, create: bool = False) -> str:
    """Return the directory of this account's kept workspaces, or "" if somebody else owns it.

    That can happen where scratch_dir is shared, as /tmp is.
    """
    path = os.path.join(scratch_dir, "kept-{}".format(os.getuid()))
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    return path if os.lstat(path).st_uid == os.getuid() else ""
