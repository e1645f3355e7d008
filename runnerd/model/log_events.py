"""The codes of what the daemon logs.

Every log call passes one, as in `log.warning("link is down", code=LogEvent.LINK_DOWN, machine=m)`.
The words are for people and may change. Programs go by the code and the fields: the JSON log's
readers, the log's rate limits, and `runnerd logs`.

Two lines count as repeats of each other if they have the same code and fields. So a message that
names something which none of its fields holds, such as a host, also passes that as `about=`. The
text log leaves `code` and `about` out, since the message already says as much.
"""

from enum import StrEnum


class LogEvent(StrEnum):
    # The daemon's process
    DAEMON_STARTED = "daemon-started"
    DAEMON_STOPPED = "daemon-stopped"
    STARTED_DESPITE_ERROR = "started-despite-error"
    ENDS_AT_LOGOUT = "ends-at-logout"
    CLOCK_STEPPED = "clock-stepped"
    TASK_FAILED = "task-failed"
    LINES_LEFT_OUT = "lines-left-out"
    LIBRARY_MESSAGE = "library-message"

    # The config
    CONFIG_RELOADED = "config-reloaded"
    CONFIG_REFUSED = "config-refused"
    CONFIG_WARNING = "config-warning"
    JOBS_UNCONFINED = "jobs-unconfined"
    POOL_MISCONFIGURED = "pool-misconfigured"

    # Allocations and runners
    ALLOCATION_STATE = "allocation-state"
    ALLOCATION_SUBMITTED = "allocation-submitted"
    ALLOCATION_PLACED = "allocation-placed"
    RUNNER_STATE = "runner-state"
    JOB_TAKEN = "job-taken"
    RECORD_ADOPTED = "record-adopted"
    REQUEST_UNCLEAR = "request-unclear"
    ACTION_FAILED = "action-failed"
    ACTION_POSTPONED = "action-postponed"
    ILLEGAL_MOVE = "illegal-move"  # an event that the life cycle forbids was dropped: a bug
    LEFTOVER = "leftover"
    VM_LEFT_ALONE = "vm-left-alone"
    CANCEL_ORDERED = "cancel-ordered"

    # What is held back
    BACKOFF_STARTED = "backoff-started"
    BACKOFF_CLEARED = "backoff-cleared"
    HOST_QUARANTINED = "host-quarantined"
    POOL_LIMITED = "pool-limited"

    # Jobs
    JOB_OVERDUE = "job-overdue"
    RUN_CANCELLATION = "run-cancellation"
    LEGS_HELD = "legs-held"
    RERUN_REQUESTED = "rerun-requested"
    RERUN_POSTPONED = "rerun-postponed"
    RERUN_DROPPED = "rerun-dropped"

    # Contributors
    RUN_APPROVED = "run-approved"
    APPROVAL_UNKNOWN = "approval-unknown"
    STATUS_NOT_WRITTEN = "status-not-written"

    # Notifications
    NOTIFICATION_SENT = "notification-sent"
    NOTIFICATION_FAILED = "notification-failed"
    NOTIFICATION_DROPPED = "notification-dropped"
    NOTIFICATIONS_UNREADABLE = "notifications-unreadable"

    # Backends and links
    OBSERVATION_FAILED = "observation-failed"
    OTHER_DAEMON = "other-daemon"
    LINK_UP = "link-up"
    LINK_DOWN = "link-down"
    LINK_FAILED = "link-failed"
    LINK_EVENT_FAILED = "link-event-failed"
    REPORT_UNREADABLE = "report-unreadable"
    TUNNEL_FAILED = "tunnel-failed"

    # GitHub
    POLL_FAILED = "poll-failed"
    POLL_RECOVERED = "poll-recovered"
    POLL_MEMORY_UNREADABLE = "poll-memory-unreadable"
    PUSHES_UNREADABLE = "pushes-unreadable"
    RUN_READ_POSTPONED = "run-read-postponed"
    RUN_LIST_UNREADABLE = "run-list-unreadable"
    PAYLOAD_UNREADABLE = "payload-unreadable"
    JOB_DATE_IGNORED = "job-date-ignored"
    WEBHOOK_SIGNATURE_WRONG = "webhook-signature-wrong"
    RUNNER_GROUP_UNREADABLE = "runner-group-unreadable"
    RUNNER_GROUP_TOO_WIDE = "runner-group-too-wide"

    # state_dir
    STATE_NOT_SAVED = "state-not-saved"
    STATE_DIR_LOST = "state-dir-lost"
    OWNER_AWAITED = "owner-awaited"
    OWNER_FILE_DAMAGED = "owner-file-damaged"
    INSTALLATION_FILE_DAMAGED = "installation-file-damaged"
    DATABASE_DAMAGED = "database-damaged"
    RECORDS_DAMAGED = "records-damaged"
    WAITS_UNREADABLE = "waits-unreadable"
    ALLOCATION_LOGS_NOT_SAVED = "allocation-logs-not-saved"

    # Sockets
    CONTROL_SOCKET_UNAVAILABLE = "control-socket-unavailable"
    ACCEPT_FAILED = "accept-failed"
    TOO_MANY_CONNECTIONS = "too-many-connections"
