"""One daemon per state directory, and the id that marks what is its own."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from runnerd.store.records import StoreError


@contextlib.contextmanager
def own(state_dir: Path) -> Iterator[None]:
    """The kernel drops the lock when its owner dies, so a restart takes over at once."""
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(state_dir / "owner", os.O_RDWR | os.O_CREAT, 0o600)
            file = stack.enter_context(open(descriptor, "r+"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate()
            file.write(f"process {os.getpid()} on {os.uname().nodename}\n")
            file.flush()
        except BlockingIOError:
            owner = file.readline().strip() or "another process"
            raise StoreError(f"runnerd already runs with {state_dir}, as {owner}") from None
        except OSError as error:
            raise StoreError(
                f"cannot use state_dir {state_dir}: {error.strerror}; choose another"
            ) from None
        yield


def installation_id(state_dir: Path) -> str:
    """Kept apart from the database, so that it outlives the loss of that."""
    path = state_dir / "installation"
    try:
        if not path.exists() or not path.read_text().strip():
            with path.open("w") as file:
                file.write(f"rd-{secrets.token_hex(3)}\n")
                file.flush()
                os.fsync(file.fileno())
        return path.read_text().strip()
    except OSError as error:
        raise StoreError(f"cannot use {path}: {error.strerror}") from None
