"""Choosing the repository that a command is about, for `explain` and `check --job`."""

import os
import subprocess
from pathlib import Path

from runnerd.config.fields import suggest
from runnerd.config.github import scope_name
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config

BAD_REPOSITORY_FLAG = "bad-repository-flag"
REPOSITORY_NOT_SERVED = "repository-not-served"
NO_WORKFLOWS = "no-workflows"
_WORKFLOWS = ".github/workflows"


def choose(config: Config, given: str | None, workflow: Path) -> str:
    """Return the repository that `--repository` has `given`. Raises ConfigError if not served.

    Without the flag, return the origin of the git checkout that holds the path `workflow`, if the
    config serves that. Otherwise return the config's first repository, which may be "owner/*".
    """
    scopes = config.github.scopes
    patterns = [pattern for scope in scopes for pattern in scope.patterns]
    name = _repository_name(_origin_url(workflow) if given is None else given)
    if name and any(scope.covers(name) for scope in scopes):
        return name
    if given is None:
        return patterns[0]
    if not name:
        raise ConfigError(
            f"--repository should be OWNER/REPO, not {given!r}", code=BAD_REPOSITORY_FLAG
        )
    raise ConfigError(
        f"github.scopes does not cover {name}{suggest(name, patterns)}",
        code=REPOSITORY_NOT_SERVED,
        key="github.scopes",
    )


def workflows_here() -> Path:
    """Return the workflows' directory of the repository that holds the current directory.

    The path is relative. Raises ConfigError if there is no such directory.
    """
    here = Path.cwd()
    upwards = [here, *here.parents]
    root = next((one for one in upwards if os.path.lexists(one / ".git")), None)
    # GitHub reads only the directory at the root. An export has no .git to show where that is.
    for directory in [root] if root else upwards:
        if os.path.isdir(directory / _WORKFLOWS):
            return Path(os.path.relpath(directory / _WORKFLOWS, here))
    where = f"the repository {root}" if root else f"{here} or any directory above it"
    raise ConfigError(
        f"there is no {_WORKFLOWS} in {where}",
        code=NO_WORKFLOWS,
        fix="run this in a repository that has workflows, or name the files",
    )


def _repository_name(text: str) -> str:
    """Return the OWNER/REPO in a name or a URL, or "" if it has none."""
    try:
        name = scope_name(text)
    except ValueError:
        return ""
    return name if "/" in name else ""


def _origin_url(workflow: Path) -> str:
    directory = workflow if os.path.isdir(workflow) else workflow.parent
    command = ["git", "-C", str(directory), "config", "--get", "remote.origin.url"]
    try:
        return os.fsdecode(subprocess.run(command, capture_output=True, timeout=5).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return ""
