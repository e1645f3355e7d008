"""File operations that are safe on shared filesystems and against a job's leftovers."""

import contextlib
import os
import shutil
import stat
import subprocess

_REMOVE_TIMEOUT = 600


def publish(path: str, text: str) -> None:
    """Write an owner-only file that readers see whole or not at all."""
    directory, name = os.path.split(path)
    partial = os.path.join(directory, ".{}.{}".format(name, os.urandom(4).hex()))
    try:
        create(partial, text.encode())
        os.rename(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def create(path: str, data: bytes) -> None:
    """Write an owner-only file that must not exist yet."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)


def try_writing(directory: str) -> None:
    """A quota can be spent on a filesystem that still shows free space."""
    path = os.path.join(directory, ".runnerd-" + os.urandom(4).hex())
    try:
        create(path, bytes(1 << 20))
    except OSError as error:
        raise OSError("cannot write to {}: {}".format(directory, error.strerror)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def read(path: str, limit: int, tail: bool = False) -> str:
    """Read a regular file, following no link. A longer one is an error, unless its tail will do."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        info = os.fstat(file.fileno())
        if not stat.S_ISREG(info.st_mode):
            raise OSError("{} is not a regular file".format(path))
        if info.st_size > limit:
            if not tail:
                raise OSError("{} is larger than {} bytes".format(path, limit))
            file.seek(info.st_size - limit)
        return file.read(limit).decode(errors="replace")


def remove_tree(path: str) -> None:
    """Remove a directory whatever its modes and depth, following no link."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    unlock = ["find", path, "-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}"]
    try:
        for argv in ([*unlock, ";"], ["rm", "-rf", "--", path]):
            done = subprocess.run(
                argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_REMOVE_TIMEOUT
            )
    except subprocess.TimeoutExpired:
        raise OSError("removing {} timed out".format(path)) from None
    if os.path.lexists(path):
        raise OSError(done.stdout[-300:].decode(errors="replace").strip())
