"""The submit commands that a pool may not set, and why."""

import re

_OURS = "runnerd sets it"
_RESTARTS = "a job must never restart or stay held; to end one early, use periodic_hold"

# Each command is listed with the job attribute that it sets, where the two differ by more than
# case and underscores. HTCondor takes an attribute's name as a command too, or with a + before it.
_RESERVED = {
    _OURS: """
        universe job_universe executable cmd arguments args initial_dir iwd remote_initial_dir
        input in stdin output out stdout error err stderr batch_name job_batch_name runnerd
        kill_sig remove_kill_sig hold_kill_sig want_graceful_removal leave_in_queue
        leave_job_in_queue time_limit shell owner cluster_id proc_id dollar
    """,
    _RESTARTS: """
        periodic_remove periodic_release on_exit_remove on_exit_hold max_retries job_max_retries
        retry_until success_exit_code checkpoint_exit_code success_checkpoint_exit_code hold
        job_status num_job_starts job_run_count noop_job
    """,
    "runnerd submits one job, on one node": """
        queue machine_count node_count min_hosts max_hosts max_materialize max_idle
    """,
    "it is a statement of the submit language": "include use if elif else endif warning",
    "other users can read a job's environment; use the pool's env, or the backend's prologue": """
        environment env getenv
    """,
    "runnerd needs a shared filesystem, and transfers no files": """
        should_transfer_files when_to_transfer_output transfer_executable transfer_input
        transfer_input_files transfer_output transfer_output_files output_destination
    """,
    "set the pool's container instead": "container_image docker_image",
    "set htcondor.requirements instead": "requirements",
    "set the pool's gpus instead": "request_gpus",
    "set the pool's cpus instead": "request_cpus",
    "set the pool's memory instead": "request_memory",
    "set the pool's job_timeout or max_lifetime instead": "allowed_job_duration",
}


def _plain(name: str) -> str:
    return re.sub(r"^(\+|my\.)|_", "", name.lower())


_WHY = {_plain(name): why for why, names in _RESERVED.items() for name in names.split()}


def why_reserved(command: str) -> str:
    """Return why a pool may not set this command or attribute, or "" if it may."""
    return _WHY.get(_plain(command), "")
