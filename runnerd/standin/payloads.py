"""The JSON of the stand-in's REST replies and webhook deliveries.

Each object has the fields that GitHub's API description requires, and no others. So a test fails if
runnerd relies on a field that GitHub does not promise. The exceptions are three fields that runnerd
can do without: a run's actor, a review's date and a comment's text.
"""

import time
import zlib
from typing import Any

from runnerd.standin.pull_requests import Comment, PullRequest, Review, Status
from runnerd.standin.world import Job, Run, Runner, World

Json = dict[str, Any]

_USER_LINKS = (
    "avatar events followers following gists html organizations received_events repos starred "
    "subscriptions"
)
_REPOSITORY_LINKS = (
    "archive assignees blobs branches collaborators comments commits compare contents "
    "contributors deployments downloads events forks git_commits git_refs git_tags hooks "
    "issue_comment issue_events issues keys labels languages merges milestones notifications pulls "
    "releases stargazers statuses subscribers subscription tags teams trees"
)
_PULL_REQUEST_LINKS = "comments commits diff issue patch review_comment review_comments statuses"
_RUN_LINKS = "jobs logs check_suite cancel rerun artifacts workflow"


def timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


class Payloads:
    """Each method returns the JSON of one kind of object."""

    def __init__(self, url: str, world: World | None = None) -> None:
        self.url = url
        self.api = f"{url}/api/v3"
        self._world = world or World([])
        self.public = self._world.public
        self.selections = self._world.selections

    def _object(self, path: str, number: int, links: str = "") -> Json:
        """Return the fields that most objects have, and a NAME_url for each word of `links`."""
        url = f"{self.api}/{path}"
        named = {f"{name}_url": f"{url}/{name}" for name in links.split()}
        return {"id": number, "node_id": f"N{number}", "url": url, "html_url": url, **named}

    def user(self, login: str) -> Json:
        return {
            **self._object(f"users/{login}", zlib.crc32(login.encode()), _USER_LINKS),
            "login": login,
            "gravatar_id": "",
            "site_admin": False,
            "type": "Organization",
        }

    def minimal_repository(self, full_name: str) -> Json:
        """Return a repository as it appears in a list or in a run."""
        owner, _, name = full_name.partition("/")
        return {
            **self._object(f"repos/{full_name}", zlib.crc32(full_name.encode()), _REPOSITORY_LINKS),
            "name": name,
            "full_name": full_name,
            "owner": self.user(owner),
            "private": full_name not in self.public,
            "fork": False,
            "description": None,
        }

    def repository(self, full_name: str) -> Json:
        """Return a repository as it appears when it is read by itself."""
        flags = "archived disabled has_discussions has_issues has_pages has_projects has_wiki"
        counts = (
            "forks forks_count network_count open_issues open_issues_count size stargazers_count "
            "subscribers_count watchers watchers_count"
        )
        addresses = ("clone_url", "git_url", "ssh_url", "svn_url")
        return {
            **self.minimal_repository(full_name),
            **dict.fromkeys(flags.split(), False),
            **dict.fromkeys(counts.split(), 0),
            **dict.fromkeys(addresses, f"{self.url}/{full_name}"),
            **dict.fromkeys(("homepage", "language", "license", "mirror_url")),
            **dict.fromkeys(("created_at", "pushed_at", "updated_at"), timestamp(0)),
            "default_branch": "main",
        }

    def run(self, run: Run) -> Json:
        actors = {"actor": run.actor, "triggering_actor": run.triggering_actor or run.actor}
        return {
            **{key: self.user(login) for key, login in actors.items() if login},
            **self._object(f"repos/{run.repository}/actions/runs/{run.id}", run.id, _RUN_LINKS),
            **dict.fromkeys(("created_at", "updated_at"), timestamp(run.created_at)),
            "event": run.event,
            "status": run.status,
            "conclusion": run.conclusion,
            "repository": self.minimal_repository(run.repository),
            "head_repository": run.head_repository and self.minimal_repository(run.head_repository),
            "head_branch": run.branch,
            "head_sha": run.commit,
            "head_commit": None,
            "display_title": run.title,
            "path": run.path,
            "pull_requests": [],
            "run_number": 1,
            "workflow_id": 1,
        }

    def pull_request(self, pull: PullRequest) -> Json:
        """Return a pull request as it appears in a list."""
        path = f"repos/{pull.repository}/pulls/{pull.number}"
        fields = self._object(path, pull.number, _PULL_REQUEST_LINKS)
        related = "comments commits html issue review_comment review_comments self statuses"
        return {
            **fields,
            **dict.fromkeys(("created_at", "updated_at"), timestamp(pull.updated_at)),
            **dict.fromkeys(("assignee", "auto_merge", "body", "milestone")),
            **dict.fromkeys(("merge_commit_sha", "merged_at")),
            "_links": {name: {"href": fields["url"]} for name in related.split()},
            "number": pull.number,
            "state": "closed" if pull.closed_at else "open",
            "closed_at": timestamp(pull.closed_at) if pull.closed_at else None,
            "head": self._branch(pull.head_repository, pull.branch, pull.commit),
            "base": self._branch(pull.repository, "main", "0" * 40),
            "user": self.user(pull.owner),
            "author_association": "NONE",
            "labels": [],
            "locked": False,
            "title": "A change",
        }

    def _branch(self, repository: str, name: str, commit: str) -> Json:
        owner = repository.partition("/")[0]
        return {
            "label": f"{owner}:{name}",
            "ref": name,
            "sha": commit,
            "user": self.user(owner),
            "repo": self._plain_repository(repository),
        }

    def _plain_repository(self, full_name: str) -> Json:
        """Return a repository as it appears in a delivery or a pull request."""
        repository = self.repository(full_name) | {"has_downloads": False}
        for key in ("has_discussions", "network_count", "subscribers_count"):
            del repository[key]
        return repository

    def review(self, pull: PullRequest, review: Review) -> Json:
        fields = self._object(f"repos/{pull.repository}/pulls/{pull.number}", review.id)
        url = fields.pop("url")
        return {
            **fields,
            "_links": {name: {"href": url} for name in ("html", "pull_request")},
            "pull_request_url": url,
            "user": self.user(review.user),
            "author_association": "COLLABORATOR",  # which says nothing of write access
            "body": "",
            "state": review.state,
            "commit_id": review.commit,
            "submitted_at": timestamp(review.submitted_at),
        }

    def comment(self, pull: PullRequest, comment: Comment) -> Json:
        path = f"repos/{pull.repository}/issues/comments/{comment.id}"
        return {
            **self._object(path, comment.id, "issue"),
            "user": self.user(comment.user),
            "body": comment.body,
            "created_at": timestamp(comment.created_at),
            "updated_at": timestamp(comment.updated_at),
        }

    def permission(self, login: str, role: str) -> Json:
        permission = {"maintain": "write", "triage": "read"}.get(role, role)
        user = self.user(login) | {"role_name": role}
        return {"permission": permission, "role_name": role, "user": user}

    def status(self, status: Status) -> Json:
        fields = self._object(f"repos/{status.repository}/statuses/{status.commit}", status.id)
        del fields["html_url"]
        return {
            **fields,
            **dict.fromkeys(("created_at", "updated_at"), timestamp(status.created_at)),
            **dict.fromkeys(("avatar_url", "creator", "target_url")),
            "context": status.context,
            "state": status.state,
            "description": status.description,
        }

    def workflow(self, repository: str, file_name: str, state: str) -> Json:
        path = f"repos/{repository}/actions/workflows/{file_name}"
        return {
            **self._object(path, zlib.crc32(path.encode()), "badge"),
            **dict.fromkeys(("created_at", "updated_at"), timestamp(0)),
            "name": file_name,
            "path": f".github/workflows/{file_name}",
            "state": state,
        }

    def job(self, job: Job) -> Json:
        base = f"repos/{job.run.repository}/actions"
        return {
            **self._object(f"{base}/jobs/{job.id}", job.id, "check_run"),
            **dict.fromkeys(("created_at", "started_at"), timestamp(job.created_at)),
            "completed_at": timestamp(job.created_at) if job.conclusion else None,
            "html_url": f"{self.url}/{job.run.repository}/actions/runs/{job.run.id}/job/{job.id}",
            "run_id": job.run.id,
            "run_url": f"{self.api}/{base}/runs/{job.run.id}",
            "name": job.name,
            "workflow_name": job.run.title,
            "head_branch": job.run.branch,
            "head_sha": job.run.commit,
            "status": job.status,
            "conclusion": job.conclusion,
            "labels": job.labels,
            "runner_id": job.runner and job.runner.id,
            "runner_name": job.runner and job.runner.name,
            "runner_group_id": job.runner and job.runner.group,
            "runner_group_name": job.runner and self._world.groups.get(job.runner.group),
        }

    def job_event(self, job: Job) -> Json:
        """Return the body of a `workflow_job` delivery."""
        return {
            "action": job.status,
            "workflow_job": self.job(job) | {"run_attempt": job.run.attempt, "steps": []},
            "repository": self._plain_repository(job.run.repository),
            "sender": self.user(job.run.repository.partition("/")[0]),
        }

    def runner(self, runner: Runner) -> Json:
        return {
            "id": runner.id,
            "name": runner.name,
            "os": "linux",
            "status": "online" if runner.online else "offline",
            "busy": runner.job is not None,
            "labels": [{"name": label} for label in runner.labels],
        }

    def group(self, number: int, name: str, organisation: str = "") -> Json:
        """Return a runner group as the organisation sees it, or else as the enterprise does."""
        selection = self.selections.get(number)
        admits_all = selection is None or f"{organisation}/*" in selection
        inherited = {"inherited": number in self._world.enterprise_groups} if organisation else {}
        return {
            "id": number,
            "name": name,
            "default": number == 1,
            "visibility": "all" if admits_all else "selected",
            "allows_public_repositories": number in self._world.groups_open_to_public,
            "runners_url": f"{self.api}/runner-groups/{number}/runners",
            **inherited,
        }

    def organisation(self, login: str) -> Json:
        links = "avatar events hooks issues members public_members repos"
        fields = self._object(f"orgs/{login}", zlib.crc32(login.encode()), links)
        del fields["html_url"]
        return {**fields, "login": login, "description": None}

    def installation(self, account: str) -> Json:
        user = self.user(account)
        links = ("html_url", "access_tokens_url", "repositories_url")
        return {
            "id": user["id"],
            **dict.fromkeys(links, f"{self.api}/app/installations/{user['id']}"),
            **dict.fromkeys(("created_at", "updated_at"), timestamp(0)),
            **dict.fromkeys(("account", "single_file_name", "suspended_at", "suspended_by")),
            "app_id": 1,
            "app_slug": "runnerd",
            "target_id": user["id"],
            "target_type": "Organization",
            "repository_selection": "all",
            "permissions": {},
            "events": ["workflow_job"],
        }
