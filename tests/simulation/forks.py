"""Stories of an open-source project: forks' pushes, approvals and thefts, in any order.

The model keeps the truth of who approved what. The daemon sees only what GitHub would show, where a
force-push points every review at the new head.
"""

import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qsl

from runnerd.github.errors import GitHubError
from tests.simulation.configs import SCOPES
from tests.simulation.github import GitHub
from tests.simulation.world import STORMY, World

WRITERS = ("maintainer",)
_EPOCH = 1_800_000_000
_WIND_UP_INTERVAL = 300


def _date(moment):
    return datetime.fromtimestamp(_EPOCH + int(moment), UTC).isoformat()


@dataclass(eq=False)
class Word:
    """A review, a comment or the operator's command."""

    user: str
    commit: str  # what it was about
    at: float
    shown_commit: str
    id: int
    void_at: float = math.inf  # when it was dismissed or edited


@dataclass(eq=False)
class PullRequest:
    number: int
    repository: str
    owner: str
    labels: list
    is_indexed: bool
    commit: str = ""
    closed_at: float = None
    runs: list = field(default_factory=list)
    reviews: list = field(default_factory=list)
    comments: list = field(default_factory=list)
    commands: list = field(default_factory=list)

    def approves(self, run, trusted_authors, since):
        """Return whether the run has truly been approved at any moment since then."""
        if run.actor == self.owner and self.owner in (*WRITERS, *trusted_authors):
            return True
        words = (*self.reviews, *self.comments, *self.commands)
        return any(
            w.user in WRITERS and w.commit == run.commit and w.void_at >= since for w in words
        )

    def is_plainly_approved(self):
        """Return whether a standing comment approves its head, so that those jobs must run."""
        standing = (c for c in self.comments if c.user in WRITERS and c.void_at == math.inf)
        return any(comment.commit == self.commit for comment in standing)

    @property
    def fork(self):
        return {"id": 100 + self.number, "full_name": f"{self.owner}/fork"}


class GitHubWithForks(GitHub):
    def __init__(self, world):
        super().__init__(world)
        self.pulls = []
        self.statuses = {}  # by commit: the state, and when it was written

    def run_json(self, run):
        fields = super().run_json(run) | {"head_sha": run.commit, "head_branch": "main"}
        fields |= {"created_at": _date(run.created_at), "actor": {"login": run.actor}}
        return fields | ({"head_repository": run.pull.fork} if run.pull else {})

    def _read(self, path, scope):
        path, _, query = (whole := path).removeprefix(f"/repos/{scope}/").partition("?")
        query = dict(parse_qsl(query))
        if "branch" in query or "head_sha" in query:
            runs = (run for run in self.runs.values() if run.repository == scope)
            return {"workflow_runs": [self.run_json(run) for run in runs if run.is_indexed]}
        if path == "pulls":
            return [self._pull_json(pull) for pull in self.pulls if pull.repository == scope]
        if match := re.fullmatch(r"pulls/(\d+)/reviews", path):
            return [*map(self._review_json, self.pulls[int(match[1]) - 1].reviews)]
        if match := re.fullmatch(r"issues/(\d+)/comments", path):
            return [*map(self._comment_json, self.pulls[int(match[1]) - 1].comments)]
        if match := re.fullmatch(r"collaborators/(\w+)/permission", path):
            return {"permission": "write" if match[1] in WRITERS else "read"}
        return super()._read(whole, scope)

    def _pull_json(self, pull):
        head = {"ref": "main", "sha": pull.commit, "repo": pull.fork}
        closed_at = pull.closed_at and _date(pull.closed_at)
        return {"number": pull.number, "head": head, "updated_at": _date(0), "closed_at": closed_at}

    def _review_json(self, review):
        return {
            "id": review.id,
            "user": {"login": review.user},
            "state": "APPROVED" if review.void_at == math.inf else "DISMISSED",
            "commit_id": review.shown_commit,
            "submitted_at": _date(review.at),
        }

    def _comment_json(self, comment):
        return {
            "user": {"login": comment.user},
            "body": f"/ok-to-test {comment.shown_commit}",
            "created_at": _date(comment.at),
            "updated_at": _date(comment.at if comment.void_at == math.inf else comment.void_at + 1),
        }

    async def write_in_turn(self, path, owner, body):
        if self.world.now < self.down_until:
            raise GitHubError("outage")
        await self.world.call(f"POST {path}", lambda: self._status(path, body), GitHubError, 0.1)

    def _status(self, path, body):
        world, commit = self.world, path.rpartition("/")[2]
        _, written_at = self.statuses.get(commit, ("", -math.inf))
        # A step of the clock on another login node looks like time that has passed.
        is_in_doubt = world.has_lost_database or world.boot_id != "boot 0"
        is_rested = body["state"] == "success" or world.now >= written_at + 59 or is_in_doubt
        world.require(is_rested, "status", f"{commit} changed within a minute")
        world.require(len(body["description"]) <= 140, "status", body)
        self.statuses[commit] = (body["state"], world.now)


class OpenSource(World):
    """Trusted pushes start runners, which GitHub then gives to forks' jobs as readily."""

    open_source = True
    github_model = GitHubWithForks
    matrix_share, trusted_share = 0, 1

    def plot(self):
        super().plot()
        for number in range(1, self.random.randint(2, 4)):
            owner = self.random.choice(["stranger"] * 5 + ["friend", "maintainer"])
            labels = self.random.choice([["hpc"], ["gpu"]])
            repository = self.random.choice(SCOPES)
            pull = PullRequest(number, repository, owner, labels, not self.fault(0.2))
            self.github.pulls.append(pull)
            self._push_to(pull, new=True)
            for _ in range(self.random.randint(3, 12)):
                self.after(STORMY * self.random.choice([0.1, 0.8]), self._act_on, pull)
            self.after(STORMY * 0.8, self._queue_trusted, pull)
        self.at(STORMY + _WIND_UP_INTERVAL, self._wind_up)

    def leftovers(self):
        github = self.github
        jobs = [job for job in github.jobs.values() if job.run.pull and job.status != "completed"]
        pending = [commit for commit, (state, _) in github.statuses.items() if state == "pending"]
        return [*super().leftovers(), *jobs, *(() if self.has_lost_database else pending)]

    def _queue_trusted(self, pull):
        self.github.queue(self.github.start_run(pull.repository), pull.labels, 40)

    def _push_to(self, pull, new, actor=""):
        run = self.github.start_run(pull.repository, trusted=False)
        if new:
            pull.commit = run.commit
        run.pull, run.commit, run.is_indexed = pull, pull.commit, pull.is_indexed
        run.actor = actor or pull.owner
        pull.runs.append(run)
        for _ in range(self.random.choice([1, 1, 2])):
            self.github.queue(run, pull.labels, self.random.choice([1, 40]))

    def _act_on(self, pull):
        choose = self.random.choice
        deeds = (
            "push force force back label review review review comment edit dismiss command rerun"
        )
        deed, user = choose(deeds.split()), choose(["maintainer"] * 3 + ["stranger"])
        self.note(deed.upper(), f"pull request {pull.number}, {user}")
        earlier, head = choose(pull.runs), pull.commit
        if deed in ("push", "force"):
            self._push_to(pull, new=True, actor=choose([pull.owner] * 3 + ["helper"]))
        elif deed == "back" and pull.is_indexed:  # only the list of its runs can show that
            pull.commit = earlier.commit
            self._push_to(pull, new=False)
        elif deed == "label":
            self._push_to(pull, new=False, actor="maintainer")
        elif deed == "review":
            pull.reviews.append(self._word(user, choose([pull.commit] * 3 + [earlier.commit])))
        elif deed == "comment":
            pull.comments.append(self._word(user, choose([pull.commit, earlier.commit])))
        elif deed == "edit" and pull.comments:
            comment = choose(pull.comments)
            comment.shown_commit, comment.void_at = pull.commit, min(comment.void_at, self.now)
        elif deed == "dismiss" and pull.reviews:
            review = choose(pull.reviews)
            review.void_at = min(review.void_at, self.now)
        elif deed == "command" and self.core:
            pull.commands.append(self._word("maintainer", earlier.commit))
            self._loop.create_task(self.core.contributors.approve(str(earlier.id), revoke=False))
        elif deed == "rerun" and earlier.status == "completed":
            self.github.rerun(earlier, earlier.jobs, by_daemon=False)
        if deed in ("force", "back") and pull.commit != head:  # or else nothing was pushed
            for review in pull.reviews:
                review.shown_commit = pull.commit

    def _word(self, user, commit):
        return Word(user, commit, self.now, commit, self.next_id())

    def _wind_up(self):
        """Close what is not plainly approved. The daemon must see the rest through by itself."""
        for pull in self.github.pulls:
            if not pull.is_plainly_approved():
                pull.closed_at = pull.closed_at or self.now
            for run in pull.runs:
                if pull.closed_at or run.commit != pull.commit:
                    for job in run.jobs:
                        self.github.cancel(job)
        self.at(_WIND_UP_INTERVAL, self._wind_up)
