"""What `runnerd status` can say needs attention, each kind with a code that outlasts its words."""

from enum import StrEnum
from typing import NamedTuple


class ProblemCode(StrEnum):
    # GitHub
    POLL_FAILED = "poll-failed"
    SCOPE_FAILING = "scope-failing"
    TOKEN_EXPIRING = "token-expiring"
    RUNNER_GROUP_TOO_WIDE = "runner-group-too-wide"
    RUNNER_OUTDATED = "runner-outdated"
    APPROVAL_UNKNOWN = "approval-unknown"
    STATUS_FORBIDDEN = "status-forbidden"

    # Backends
    MACHINE_UNREACHABLE = "machine-unreachable"
    OBSERVATION_FAILED = "observation-failed"
    BACKEND_WARNING = "backend-warning"
    BACKEND_REMOVED = "backend-removed"
    TUNNEL_DOWN = "tunnel-down"
    TUNNEL_PORT_TAKEN = "tunnel-port-taken"

    # The daemon
    OTHER_DAEMON = "other-daemon"
    STATE_NOT_SAVED = "state-not-saved"
    STATE_DIR_UNRESPONSIVE = "state-dir-unresponsive"
    CONFIG_REFUSED = "config-refused"
    NOTIFIER_FAILING = "notifier-failing"
    DAEMON_DOWN = "daemon-down"  # only from `status --check`
    DAEMON_OLDER = "daemon-older"
    DAEMON_NEWER = "daemon-newer"
    DAEMON_DIFFERS = "daemon-differs"
    UNCLASSIFIED = "unclassified"  # from a daemon so old that its problems have no codes

    # Pools, hosts and jobs
    POOL_HELD_BACK = "pool-held-back"
    HOST_PAUSED = "host-paused"
    REPOSITORY_PAUSED = "repository-paused"
    HOST_QUARANTINED = "host-quarantined"
    GPU_QUARANTINED = "gpu-quarantined"
    JOBS_STUCK = "jobs-stuck"


class Problem(NamedTuple):
    code: ProblemCode
    text: str  # what happened and what to do; empty while there is no such problem
