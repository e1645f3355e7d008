"""A model of GitHub, in place of the REST client and the webhook's sender."""

import base64
import json
import re
from dataclasses import dataclass, field, replace

from runnerd.github.errors import GitHubError, Refused
from runnerd.github.payloads import Delivery, parse_job
from tests.simulation.configs import RERUNS

_REST_LAG = 20
_NEWEST_RUNS = 2  # that a quick poll shows, so that a story has older ones too
_LOST_RUNNER = 600  # the longest that GitHub takes to fail the job of a runner that died


@dataclass(eq=False)
class Run:
    id: int
    repository: str
    trusted: bool
    max_parallel: int  # of all its jobs
    is_indexed: bool  # if not, the lists by status never show it
    jobs: list = field(default_factory=list, repr=False)  # of its latest attempt
    attempt: int = 1
    commit: str = ""
    created_at: float = 0
    pull: object = field(default=None, repr=False)  # a PullRequest, which has the fork's details
    actor: str = "stranger"

    @property
    def event(self):
        return "push" if self.trusted else "pull_request"

    @property
    def status(self):
        statuses = {job.status for job in self.jobs}
        return statuses.pop() if len(statuses) == 1 else "in_progress"

    def free_jobs(self):
        """Return the jobs that GitHub would hand out now. To be awkward, the last leg is first."""
        unfinished = [job for job in reversed(self.jobs) if job.status != "completed"]
        running = sum(job.status == "in_progress" for job in unfinished)
        queued = [job for job in unfinished if job.status == "queued"]
        return queued[: self.max_parallel - running]


@dataclass(eq=False)
class Job:
    id: int
    run: Run
    name: str
    labels: list
    duration: float
    passes: bool = True
    status: str = "queued"
    conclusion: str = None
    runner: str = ""
    stale_until: float = 0  # REST goes on saying "queued"
    started_at: float = None
    ended_at: float = None
    was_lost: bool = False  # its hardware or its agent was taken away
    was_refused: bool = False
    reruns: int = 0
    was_cancelled: bool = False  # by an operator, whose order the daemon has stored


@dataclass(eq=False)
class Registration:
    id: int
    name: str
    scope: str
    labels: set
    agent: object = None  # while it is online
    job: Job = None


def _jit_config(runner_id):
    def encode(value):
        return base64.b64encode(json.dumps(value).encode()).decode()

    return encode({".runner": encode({"AgentId": runner_id})})


class GitHub:
    def __init__(self, world):
        self.world = world
        self.runs = {}
        self.jobs = {}
        self.registrations = {}
        self.down_until = 0

    def register(self, name, scope, labels):
        registration = Registration(self.world.next_id(), name, scope, {*map(str.lower, labels)})
        self.registrations[registration.id] = registration
        return registration

    def registration_for(self, jit_config):
        files = json.loads(base64.b64decode(jit_config))
        return self.registrations.get(json.loads(base64.b64decode(files[".runner"]))["AgentId"])

    def start_run(self, repository, trusted=True, max_parallel=256):
        is_indexed = not self.world.fault(0.15)
        run = Run(self.world.next_id(), repository, trusted, max_parallel, is_indexed)
        run.commit, run.created_at = f"{run.id:040x}", self.world.now
        self.runs[run.id] = run
        return run

    def queue(self, run, labels, duration, passes=True):
        name = f"leg {len(run.jobs)}"
        return self._show(Job(self.world.next_id(), run, name, labels, duration, passes))

    def _show(self, job):
        self.jobs[job.id] = job
        job.run.jobs.append(job)
        if job.status == "queued":
            self._announce(job)
            self.world.after(1, self.assign)
        return job

    def free_jobs(self):
        return [job for run in self.runs.values() for job in run.free_jobs()]

    def assign(self):
        """Give each idle runner any one of the jobs that match it."""
        for runner in [r for r in self.registrations.values() if r.agent and not r.job]:
            jobs = [
                job
                for job in self.free_jobs()
                if job.run.repository == runner.scope
                and {*map(str.lower, job.labels)} <= runner.labels
            ]
            if jobs:
                job = runner.job = self.world.random.choice(jobs)
                job.status, job.runner, job.started_at = "in_progress", runner.name, self.world.now
                job.stale_until = self.world.now + _REST_LAG * self.world.fault(0.3)
                self._announce(job)
                self.world.after(1, runner.agent.take, job)  # for that long, it still looks idle

    def cancel(self, job):
        if job.status == "queued":
            self.complete(job, "cancelled")

    def complete(self, job, conclusion):
        if job.status == "completed":
            return
        job.status, job.conclusion, job.ended_at = "completed", conclusion, self.world.now
        self.registrations = {n: r for n, r in self.registrations.items() if r.job is not job}
        self._announce(job)
        self.world.after(1, self.assign)  # the next leg

    def disconnect(self, registration):
        registration.agent = None
        if registration.job:
            self.world.after(_LOST_RUNNER, self.complete, registration.job, "failure")

    def rerun(self, run, again, by_daemon=True):
        """Start a new attempt, in which the other jobs keep their results under new ids."""
        if run.status != "completed":
            raise Refused("This workflow is already running", 403)
        if not set(again) <= set(run.jobs):
            raise Refused("Only jobs from the current attempt can be re-run", 403)
        earlier, run.jobs = run.jobs, []
        run.attempt += 1
        for job in earlier:
            if job in again:
                is_due = job.was_lost and (job.reruns < RERUNS or self.world.has_lost_database)
                is_due |= bool(run.pull) and (job.was_refused or job.conclusion == "cancelled")
                is_due &= not job.was_cancelled
                self.world.require(is_due or not by_daemon, "rerun", job)
                reruns = job.reruns + (by_daemon and job.was_lost and not job.was_refused)
                job = Job(0, run, job.name, job.labels, job.duration, reruns=reruns)
            self._show(replace(job, id=self.world.next_id()))

    def _announce(self, job):
        world = self.world
        delivery = Delivery(parse_job(self._job(job), job.run.repository), False)
        for _ in range(0 if world.fault(0.3) else 1 + world.fault(0.2)):
            world.after(60 if world.fault(0.2) else 0.1, world.deliver, delivery)

    def _job(self, job):
        return {
            "id": job.id,
            "run_id": job.run.id,
            "name": job.name,
            "labels": job.labels,
            "status": job.status,
            "conclusion": job.conclusion,
            "runner_name": job.runner,
            "head_sha": job.run.commit,
        }

    def _listed_job(self, job):
        stale = {"status": "queued", "conclusion": None, "runner_name": None}
        step = {"status": job.status, "conclusion": job.conclusion}
        if job.conclusion == "failure" and job.was_lost:
            step = {"status": "in_progress", "conclusion": None}
        return (
            self._job(job) | {"steps": [step]} | (stale if self.world.now < job.stale_until else {})
        )

    def run_json(self, run):
        repository = {"id": 1, "full_name": run.repository}
        conclusions = {job.conclusion for job in run.jobs}
        worst = next((c for c in ("failure", "cancelled") if c in conclusions), "success")
        return {
            "id": run.id,
            "event": run.event,
            "status": run.status,
            "conclusion": worst if run.status == "completed" else None,
            "run_attempt": run.attempt,
            "repository": repository,
            "head_repository": repository if run.trusted else {"id": 2, "full_name": "other/fork"},
        }

    # The client's interface

    async def get(self, path, owner, parse, urgent=False):
        return await self.write("GET", path, owner, parse)

    get_all = get

    async def get_if_changed(self, path, owner, parse, etag):
        return await self.get(path, owner, parse), ""

    def quota(self, owners):
        return None

    def credential_expiry(self):
        return None

    async def write(self, method, path, owner, parse, body=None):
        if self.world.now < self.down_until:
            raise GitHubError("outage")
        path = path.removeprefix(f"/repos/{owner}/actions/")
        chance = 0.01 if method == "GET" else 0.1

        def answer():
            return self._read(path, owner) if method == "GET" else self._write(path, owner, body)

        return parse(await self.world.call(f"{method} {path}", answer, GitHubError, chance))

    def _read(self, path, scope):
        if match := re.fullmatch(r"runs(?:\?(?:status=(\w+))?.*)?", path):
            runs = [run for run in reversed(self.runs.values()) if run.repository == scope]
            if status := match[1]:
                runs = [run for run in runs if run.status == status and run.is_indexed]
            shown = runs[:_NEWEST_RUNS] if path.endswith("per_page=30") else runs
            shown = [self.run_json(run) for run in shown if not self.world.fault(0.05)]
            return {"total_count": len(runs), "workflow_runs": shown}
        if match := re.match(r"runs/(\d+)(/jobs)?", path):
            run = self.runs[int(match[1])]
            return {"jobs": [*map(self._listed_job, run.jobs)]} if match[2] else self.run_json(run)
        if match := re.fullmatch(r"jobs/(\d+)", path):
            return self._listed_job(self.jobs[int(match[1])])
        if path == "runners/downloads":
            return []
        runners = [
            {"id": r.id, "name": r.name, "status": "online" if r.agent else "offline"}
            | {"busy": bool(r.job) and not self.world.fault(0.3)}
            for r in self.registrations.values()
            if r.scope == scope
        ]
        return {"total_count": len(runners), "runners": runners}

    def _write(self, path, scope, body):
        if path == "runners/generate-jitconfig":
            number = self.register(body["name"], scope, body["labels"]).id
            return {"encoded_jit_config": _jit_config(number), "runner": {"id": number}}
        if match := re.fullmatch(r"jobs/(\d+)/rerun", path):
            job = self.jobs[int(match[1])]
            return self.rerun(job.run, [job])
        if match := re.fullmatch(r"runs/(\d+)/rerun-failed-jobs", path):
            run = self.runs[int(match[1])]
            return self.rerun(run, [job for job in run.jobs if job.conclusion != "success"])
        runner = self.registrations.get(int(path.rpartition("/")[2]))
        if runner is None:
            raise Refused("Not Found", 404)
        self.world.require(runner.name not in self.world.foreign, "foreign", runner.name)
        if runner.job and not self.world.fault(0.3):  # GitHub has been seen to allow it
            raise Refused("it is currently running a job", 422)
        del self.registrations[runner.id]
        return None
