"""Writing the files of `runnerd init`: all of them or none, and never over an existing file."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator
from pathlib import Path

from runnerd.config.load import load
from runnerd.config.locate import ConfigError, read_text

_SECRETS = "runnerd-secrets"


def require_absent(path: Path, fix: str = "edit it, or move it away") -> None:
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and init overwrites nothing; {fix}")


def secrets_dir(config: Path) -> Path:
    """Return the directory for the credential: the config's own, if that is private.

    If other users can enter it, or it is in a git checkout, the credential gets a subdirectory.
    The mode of an existing directory is never changed.
    """
    above = Path(os.path.realpath(config.parent), config.name).parents
    in_work_tree = any(os.path.lexists(directory / ".git") for directory in above)
    subdirectory = config.parent / _SECRETS
    for directory in [subdirectory] if in_work_tree else [config.parent, subdirectory]:
        try:
            if not directory.stat().st_mode & 0o077:
                return directory
        except OSError:
            return directory  # it is yet to be made
    raise ConfigError(f"other users can enter {directory}; run: chmod 700 {directory}")


def write(
    config: Path, text: str, secret: Path, content: str, others: dict[Path, str]
) -> list[Path]:
    """Write the config, the credential (`content`) and any other files, and return the new ones.

    If anything fails, or the config does not load, all is removed again and ConfigError is raised.
    """
    files = {secret: content + "\n", config: text, **others}
    if os.path.lexists(secret):
        if read_text(secret).strip() != content:
            raise ConfigError(f"{secret} holds another credential; move it away first")
        if secret.stat().st_mode & 0o077:
            raise ConfigError(f"other users can read {secret}; run: chmod 600 {secret}")
        del files[secret]
    if secret.parent != config.parent:
        ignore = secret.with_name(".gitignore")
        if not os.path.lexists(ignore):
            files = {ignore: "*\n", **files}
        elif "*" not in read_text(ignore).splitlines():
            raise ConfigError(f"git could commit the credential; add the line * to {ignore}")
    with _signals_held_back(), contextlib.ExitStack() as undo:
        for path, body in files.items():
            try:
                _create(path, body, undo)
            except OSError as error:
                raise ConfigError(f"cannot write {path}: {error.strerror}") from None
            except UnicodeError:
                raise ConfigError(f"cannot write {path}: an answer is not UTF-8") from None
        try:
            load(config)
        except ConfigError as error:
            raise not_loadable(error) from None
        undo.pop_all()
    return list(files)


def not_loadable(error: ConfigError) -> ConfigError:
    """Return the error for a config that init has drafted, and that fails to load."""
    problems = "\n  ".join(error.problems) or str(error)
    return ConfigError(f"nothing was written, as the config would not load:\n  {problems}")


def _create(path: Path, text: str, undo: contextlib.ExitStack) -> None:
    """Write a private file whole, and add to `undo` the steps that remove it."""
    for directory in reversed(path.parents):
        if not directory.exists():
            directory.mkdir(0o700)
            undo.callback(directory.rmdir)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)  # unlike a rename, it fails if the name is taken
        undo.callback(path.unlink)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _signals_held_back() -> Iterator[None]:
    """Delay Ctrl-C and the like until the block ends, so that no half-written set is left."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
