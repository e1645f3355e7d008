"""Checks the job that really arrived, before any of its steps.

A runner takes any job with its labels, so the planner's own check is not enough. The
job-started hook hands over the event and waits for a verdict. Unless that is a yes, it ends
the worker: a hook that only fails would still let `if: always()` steps run.
"""

import contextlib
import os
from typing import Any, NamedTuple, Optional

from . import files, messages

HOOK = "started.sh"
MAX_EVENT = 8 * 1024 * 1024

# Builtins only, since an image need not have more than bash.
_SCRIPT = r"""
dir=${BASH_SOURCE[0]%/*}
verdict="its agent gave no answer"
refuse() {
    echo "::error::runnerd refused this job: $verdict"
    kill -TERM "$PPID"
    read -r -t 60 <>"$dir/verdict"
}
trap 'set +e; refuse' EXIT
printf '%s\n' "$GITHUB_EVENT_NAME" "$GITHUB_REPOSITORY" "$GITHUB_RUN_ID" \
    "$(<"$GITHUB_EVENT_PATH")" >"$dir/job"
echo 1<>"$dir/ask"
read -r -t 60 answer <>"$dir/verdict"
verdict=$answer
[[ $verdict == yes ]]
trap - EXIT
printf '%s\n' "$(<"$dir/about")"
"""


class Arrival(NamedTuple):
    repository: str
    run_id: int
    refusal: str  # empty if the job may run


class Guard:
    def __init__(self, directory: str, order: messages.Start, about: str) -> None:
        """`about` goes into the log of a job that may run."""
        self._directory = directory
        self._order = order
        files.create(os.path.join(directory, HOOK), _SCRIPT.encode())
        files.create(os.path.join(directory, "about"), about.encode(errors="replace"))
        self._ask = self._pipe("ask")
        self._verdict = self._pipe("verdict")

    def _pipe(self, name: str) -> int:
        path = os.path.join(self._directory, name)
        os.mkfifo(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._ask

    def answer(self) -> Optional[Arrival]:
        """Give the verdict, if the hook has asked for it."""
        try:
            os.read(self._ask, 4096)
        except BlockingIOError:
            return None
        try:
            arrival = judge(
                files.read(os.path.join(self._directory, "job"), MAX_EVENT), self._order
            )
        except OSError:
            arrival = Arrival("", 0, "its event cannot be read")
        with contextlib.suppress(BlockingIOError):
            os.write(self._verdict, (arrival.refusal or "yes").encode() + b"\n")
        return arrival

    def close(self) -> None:
        os.close(self._ask)
        os.close(self._verdict)


def judge(job: str, order: messages.Start) -> Arrival:
    try:
        event, repository, run_id, text = job.split("\n", 3)
        payload = messages.parse_object(text.lstrip("\ufeff"), MAX_EVENT)
        arrival = Arrival(repository.lower()[:200], int(run_id[:20]), "")
    except ValueError:
        return Arrival("", 0, "its event cannot be read")

    everything = arrival.repository.partition("/")[0] + "/*"
    if arrival.repository not in order.repositories and everything not in order.repositories:
        return arrival._replace(refusal="its repository is not listed in this runner's scope")
    if event in order.refused_events:
        return arrival._replace(refusal="the pool's allow_events does not list " + event)
    if not order.allow_forks and _is_from_fork(event, payload, arrival.repository):
        return arrival._replace(refusal="it comes from a fork, and the pool has no allow_forks")
    return arrival


def _is_from_fork(event: str, payload: Any, repository: str) -> bool:
    """A deleted fork has no head repository, and counts as a fork."""
    try:
        if event.startswith("pull_request"):
            head = payload["pull_request"]["head"]["repo"]
        elif event == "workflow_run":
            head = payload["workflow_run"]["head_repository"]
        else:
            return False
        return bool(head["full_name"].lower() != repository)
    except (KeyError, TypeError, AttributeError):
        return True
