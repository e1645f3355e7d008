"""Which of the agent's own environment variables a job, or a container engine, inherits."""

import os
import re
from typing import Dict

from .. import messages, schedulers
from ..gpus import vendors

# The daemon passes a few of its own variables, such as a proxy, to a local relay for its downloads.
# Each comes with a copy under this prefix. The value may hold a password, so a job gets the
# variable only if it no longer equals that copy.
DAEMONS_COPY = "_RUNNERD_DAEMON_"
# This variable holds the umask that the prologue left. The agent's own umask is stricter.
UMASK = "_RUNNERD_UMASK"

# No job inherits these. A prologue that reads the user's profile may export the daemon's secrets
# again, and the runner's own variables could replace its credential or our hooks.
_WITHHELD = re.compile(
    r"GITHUB_TOKEN|GH_TOKEN|RUNNERD_(GITHUB|WEBHOOK|NOTIFY)__.*|SSH_AUTH_SOCK|ACTIONS_RUNNER_.*"
    r"|_RUNNERD_.*"
)

_FOR_ENGINES = (
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
    *("DOCKER_HOST", "CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "CONTAINERS_REGISTRIES_CONF"),
)


def undo_locale_coercion() -> None:
    """Restore LC_CTYPE to what it was when this process started.

    In the C locale, Python 3.7 and later export an LC_CTYPE that would override a job's LANG.
    """
    with open("/proc/self/environ", "rb") as file:
        at_start = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    os.environb.pop(b"LC_CTYPE", None)
    if b"LC_CTYPE" in at_start:
        os.environb[b"LC_CTYPE"] = at_start[b"LC_CTYPE"]


def for_unconfined_job(spec: messages.Spec) -> Dict[str, str]:
    """Return the environment that a job without a container inherits.

    That is all that the site's profile, the prologue and the scheduler have exported, except for
    the variables in `_WITHHELD` and those that came from the daemon.
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if not _WITHHELD.fullmatch(name) and value != os.environ.get(DAEMONS_COPY + name)
    }
    return schedulers.for_spec(spec).correct_variables(env)


def umask(spec: messages.Spec) -> str:
    """Return a job's umask. As with variables, the prologue's does not reach a container."""
    chosen = "" if spec.container.engine else os.environ.get(UMASK, "")
    return chosen if chosen.isdecimal() else "022"


def from_scheduler(spec: messages.Spec) -> Dict[str, str]:
    """Return the variables that describe the allocation, which a container gets too.

    A pool's `env` may replace any of them, except those that name GPUs.
    """
    scheduler = schedulers.for_spec(spec)
    gpus = (*vendors.BY_INDEX, "ZE_AFFINITY_MASK")
    return {
        name: value
        for name, value in os.environ.items()
        if name in gpus or (scheduler.describes_allocation(name) and name not in spec.env)
    }


def for_engines() -> Dict[str, str]:
    """Return the variables that a container engine needs to find its programs and storage."""
    return {name: os.environ[name] for name in _FOR_ENGINES if name in os.environ}
