"""Carrying out `runnerd approve`.

This runs in the daemon, or in the command itself if no daemon is running.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.github.client import Client
from runnerd.github.errors import GitHubCode, GitHubError, Refused
from runnerd.github.jobs.rechecks import is_served
from runnerd.github.pull_requests import PullRequests
from runnerd.model import ApprovedCommit, commit_name, run_references
from runnerd.model.approvals import APPROVABLE_EVENTS, ForkRun
from runnerd.model.errors import RunnerdError
from runnerd.planner.contributors import approvals
from runnerd.store.records import Store, StoreError

_MOST_SEARCHED = 10  # repositories, for a run that is given only by its id
_GIVE_A_URL = "give the run's URL, such as https://github.com/OWNER/REPO/actions/runs/123"


class _BadRun(RunnerdError):
    code = "run-unknown"


async def carry_out(
    config: Config,
    store: Store,
    client: Client,
    argument: str,
    revoke: bool,
    repository_of: Callable[[int], str] = lambda run_id: "",
) -> dict[str, Any]:
    """Approve a run's commit, or take that back, and return the answer for the control socket.

    On success, that has the `lines` to print, and the `commit`. Otherwise it has an `error`, its
    `code`, and the command's exit `status`. `repository_of` may know a run by id.
    """
    try:
        named, run_id = _parse(argument)
        # Taking an approval back must work while GitHub does not.
        stored = (one.name for one in store.approved_commits.values() if one.run_id == run_id)
        if revoke and (name := next(stored, "")):
            lines = _revoke(store, name)
        else:
            run = await _find_run(config, client, named or repository_of(run_id), run_id)
            name = commit_name(run.repository, run.commit)
            lines = _revoke(store, name) if revoke else _approve(store, run)
        await store.flush()
    except _BadRun as error:
        return {"error": str(error), "code": error.code, "status": 2}
    except GitHubError as error:
        return {"error": f"cannot read the run: {error}", "code": error.code, "status": 1}
    except StoreError as error:
        problem = f"the change cannot be saved, so a restart will undo it: {error}"
        return {"error": problem, "code": error.code, "status": 1}
    return {"lines": lines, "commit": name.partition("@")[2]}


async def _find_run(config: Config, client: Client, known: str, run_id: int) -> ForkRun:
    """Read a run, in the `known` repository or else in those that the config names."""
    if not approvals.approving_pools(config):
        problem = "no pool runs approved forks"
        raise _BadRun(problem, code="no-approving-pool", fix='set allow_forks = "approved" in one')
    if known and not is_served(config, known):
        raise _BadRun(f"no scope covers {known}", fix="check the URL, or add it to github.scopes")
    listed = (name for scope in config.github.scopes for name in scope.patterns if "*" not in name)
    for repository in [known] if known else list(listed)[:_MOST_SEARCHED]:
        try:
            run = await PullRequests(client, urgent=True).fork_run(repository, run_id)
        except Refused as error:
            if error.code != GitHubCode.NOT_FOUND:
                raise
        else:
            return _approvable(run, run_id)
    if known:
        raise _BadRun(f"{known} has no run {run_id}", fix="check the URL")
    raise _BadRun(f"cannot find run {run_id}", fix=_GIVE_A_URL)


def _parse(argument: str) -> tuple[str, int]:
    """Return the repository, which is "" for a bare id, and the run's id."""
    reference = run_references.parse(argument)
    if reference and reference.run_id is not None:
        return reference.repository, reference.run_id
    problem = f"{argument[:100]!r} is neither a run's id nor its URL"
    if "/pull/" in argument:
        problem = "a pull request can change, so only the commit of one run can be approved"
    raise _BadRun(
        problem, code="run-malformed", fix=f"{_GIVE_A_URL}, or its id from runnerd status"
    )


def _approvable(run: ForkRun | None, run_id: int) -> ForkRun:
    if run is None:
        problem = f"run {run_id} does not come from a fork, so it needs no approval"
        raise _BadRun(problem, code="run-not-from-fork")
    if run.event not in APPROVABLE_EVENTS:
        problem = f"run {run_id} is for a {run.event} event, which approval does not cover"
        raise _BadRun(problem, code="event-not-approvable")
    return run


def _approve(store: Store, run: ForkRun) -> list[str]:
    store.put(ApprovedCommit(commit_name(run.repository, run.commit), clock.now(), run.id))
    source = f"{run.head.owner}:{run.head.branch}" if run.head else "a deleted fork"
    return [
        f"Approved commit {run.commit} from {source} for {run.repository}.",
        "Its jobs may now run. A later push needs a new approval.",
    ]


def _revoke(store: Store, name: str) -> list[str]:
    if (approved := store.approved_commits.get(name)) is None:
        return [f"runnerd approve has not approved {name}."]
    store.put(replace(approved, ended_at=clock.now()))
    return [
        f"Took back the approval of {name}.",
        "Its running jobs go on, and an approval that was given on GitHub still counts.",
    ]
