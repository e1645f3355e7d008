"""How the agent follows a runner, played by a script. The tests move the agent's clock."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runnerd.agent import messages
from runnerd.agent.job import cleanup, launch, runner_output
from runnerd.agent.job.runner import Runner
from runnerd.agent.mailbox import Mailbox
from tests.agent.examples import NONE
from tests.agent.test_schedulers import program
from tests.harness import kill, processes_of
from tests.scripted_runner import install
from tests.testbed.parts import wait_for

MAIN = """
import os, sys, time
real = time.monotonic
time.monotonic = lambda: real() + float(os.readlink(sys.argv[2]))
from runnerd.agent.supervisor import main
main(sys.argv[1])
"""
SESSION = "import sys; from runnerd.agent.shell.session import main; main(sys.argv[1])"
REFUSED = "Runner connect error: Connection refused (github.example:443)"
CANNOT_CONNECT = f'say "{REFUSED}. Retrying until reconnected."'
TAKE_JOB = 'say "Listening for Jobs"; say "Running job: test"; hook'
SUCCEED = 'say "Job test completed with result: Succeeded"'
FAIL = 'say "Job test completed with result: Failed"'


def encoded(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


class Agent:
    def __init__(self, directory):
        self.directory = directory
        self.name = f"rd-{os.urandom(4).hex()}.box.1"
        self.mailbox = Mailbox(str(directory / "work" / self.name))
        self.log = directory / "work" / self.name / "agent.log"
        self.process = None
        self._skipped = 0

    def start(self, script, order=None, **settings):
        """Start the agent, and order a runner that does as `script` says."""
        work = self.directory / "work"
        work.mkdir()
        spec = messages.Spec(self.name, str(work), 300, 300, 3600, 9000, {}, NONE, NONE)
        self.mailbox.create(messages.encode(spec._replace(**settings)))
        (self.directory / "skipped").symlink_to("0")
        argv = [sys.executable, "-c", MAIN, self.mailbox.path, self.directory / "skipped"]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(argv, stdout=log, stderr=log)
        self.start_runner(1, install(self.directory, script), **(order or {}))

    def start_runner(self, number, runner_dir=None, **changes):
        runner_dir = str(runner_dir or self.directory / "runner")
        config = encoded({".runner": encoded({})})
        order = messages.Start(f"{self.name}.{number}", runner_dir, config, [], ["a/*"], [], False)
        self.order(order._replace(**changes))

    def order(self, order):
        self.mailbox.put_order(messages.encode(order))

    def skip(self, seconds):
        """Move the agent's clock on, and wait until the agent has acted on the new time."""
        self._skipped += seconds
        (self.directory / "next").symlink_to(str(self._skipped))
        (self.directory / "next").rename(self.directory / "skipped")
        for _ in range(2):  # the agent checks its deadlines before it takes each order
            self.order(messages.Trial("", []))  # an order that this agent takes and ignores
            wait_for(self._has_no_orders, "the agent to take an order")

    def _has_no_orders(self):
        return self.process.poll() is not None or not list(self.log.parent.glob("order-*"))

    def open(self, gate):
        (self.directory / gate).touch()

    def until(self, condition):
        """Wait for a report that meets the condition, and return it."""

        def look():
            found = os.path.isdir(self.mailbox.path) and self.mailbox.newest_report("")
            report = found and messages.decode(found[1])
            return report if report and condition(report) else None

        return wait_for(look, "a report")

    def printed(self, text):
        wait_for(lambda: text in self.mailbox.log_tail(), f"the runner to print {text}")

    def ended(self):
        return self.until(lambda report: report.runner_state == "ended")


@pytest.fixture
def agent(tmp_path):
    agent = Agent(tmp_path)
    yield agent
    kill(processes_of(agent.name))
    agent.process.wait()


# A runner that cannot reach GitHub


def test_runner_that_cannot_connect_is_quoted_at_once_and_given_up_within_two_minutes(agent):
    agent.start(f"{CANNOT_CONNECT}; pause never")
    report = agent.until(lambda report: REFUSED in report.runner_reason)
    assert report.runner_state == "starting"
    agent.skip(110)
    report = agent.until(lambda report: report.state == "exited")
    assert report.failed
    assert "did not connect to GitHub" in report.reason
    assert REFUSED in report.reason


@pytest.mark.parametrize(("outage", "order"), [(90, {}), (200, {"connect_timeout": 900})])
def test_runner_that_connects_after_an_outage_serves_its_job(agent, outage, order):
    script = f'{CANNOT_CONNECT}; pause back; say "Listening for Jobs"; pause job; {TAKE_JOB}'
    agent.start(f"{script}; {SUCCEED}", order)
    agent.printed(REFUSED)
    agent.skip(outage)
    agent.open("back")
    assert agent.until(lambda report: report.runner_state == "idle").runner_reason == ""
    agent.skip(200)
    agent.open("job")
    assert agent.ended().runner_reason == "its job succeeded"


def test_slow_start_without_an_error_is_not_cut_short(agent):
    agent.start(f"echo unpacking; pause unpacked; {TAKE_JOB}; {SUCCEED}")
    agent.printed("unpacking")
    agent.skip(400)
    agent.open("unpacked")
    assert agent.ended().runner_reason == "its job succeeded"


def test_job_outlasts_an_outage(agent):
    agent.start(f"{TAKE_JOB}; {CANNOT_CONNECT}; pause done; {SUCCEED}")
    agent.printed(REFUSED)
    agent.skip(1000)
    agent.open("done")
    assert agent.ended().runner_reason == "its job succeeded"


def test_runner_that_cannot_connect_is_stopped_on_order(agent):
    agent.start(f"{CANNOT_CONNECT}; pause never")
    agent.printed(REFUSED)
    agent.order(messages.Stop(f"{agent.name}.1"))
    agent.skip(0)
    agent.skip(2)
    report = agent.ended()
    assert (report.state, report.runner_reason) == ("ready", "stopped")


@pytest.mark.parametrize(("how", "state"), [("order", "ready"), ("signal", "exited")])
def test_long_before_hook_is_ended_early_and_the_after_hook_runs(agent, tmp_path, how, state):
    before, after = f"touch {tmp_path}/before; sleep 600", f"touch {tmp_path}/after"
    agent.start("echo started", before=before, after=after)
    wait_for((tmp_path / "before").exists, "the hook")
    if how == "order":
        agent.order(messages.Stop(f"{agent.name}.1"))
    else:
        agent.process.send_signal(signal.SIGTERM)
    agent.ended()
    assert not agent.until(lambda report: report.state == state).failed
    assert (tmp_path / "after").exists()
    assert "started" not in agent.log.read_text()
    assert not list(tmp_path.glob("work/slot-*"))


# Output that only looks like a status


@pytest.mark.parametrize(
    ("name", "trace"),
    [
        ("test", "[WORKER 2026-01-01 00:00:00Z INFO Step] Step 'a' completed with result: Failed"),
        ("test\ncompleted with result: Failed", ""),
        ("test\n2026-01-01 00:00:00Z: Job test completed with result: Succeeded", ""),
    ],
    ids=["trace", "name of two lines", "name that copies the line"],
)
def test_running_job_is_not_taken_as_over(agent, name, trace):
    agent.start(f'say "Running job: {name}"; hook; echo "{trace}"; echo working; pause never')
    agent.printed("working")
    agent.process.send_signal(signal.SIGTERM)
    report = agent.ended()
    assert report.cut_short  # which lets a preempted job be run again


@pytest.mark.parametrize("name", ["a\nb completed with result: Failed", "x" * 9000], ids=len)
def test_result_is_read_whatever_the_jobs_name(agent, name):
    traces = "yes '[RUNNER 2026-01-01 00:00:00Z INFO Terminal] trace' | head -n 20000"
    result = f'say "Job {name} completed with result: Succeeded"'
    agent.start(f'say "Running job: {name}"; hook; {traces}; {result}')
    report = agent.ended()
    assert (report.runner_reason, report.retired) == ("its job succeeded", True)
    assert "completed with result: Succeeded" in agent.log.read_text()
    assert agent.log.stat().st_size < 100_000


@pytest.mark.parametrize("exits", [True, False], ids=["exits", "awaits another job"])
def test_image_whose_own_runner_finished_a_job_without_the_hook_fails(tmp_path, monkeypatch, exits):
    if not exits:  # otherwise so early a result could be a part of the job's name
        monkeypatch.setattr(runner_output, "_NAME_ARRIVES_WITHIN", 0)
    script = f'say() {{ echo "2026-01-01 00:00:00Z: $1"; }}; say "Running job: test"; {SUCCEED}'
    started = ["bash", "-c", script if exits else f"{script}; sleep 600"]
    options = {"stdout": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
    monkeypatch.setattr(launch, "prepare", lambda *_: None)
    monkeypatch.setattr(launch, "start", lambda *_: subprocess.Popen(started, **options))
    monkeypatch.setattr(cleanup, "after_runner", lambda *_: cleanup.Outcome([], "", ""))
    (tmp_path / "control").mkdir()
    image = NONE._replace(entrypoint=True)
    spec = messages.Spec("rd.box.1", str(tmp_path), 300, 300, 3600, 9000, {}, image, NONE)
    setting = messages.Setting(spec, "rd.box.1.1", str(tmp_path), [], "", {}, {})
    order = messages.Start(setting.runner, "", "token", [], ["a/*"], [], False)
    runner = Runner(setting, order, Mailbox(str(tmp_path)))
    wait_for(lambda: runner.step() or runner.state == "ended", "the runner to end")
    assert runner.hook_failed
    assert "was not checked" in runner.reason


def test_other_deprecation_does_not_make_the_runner_too_old(agent):
    warnings = 'echo "cgroups v1 is deprecated"; echo "Runner version is out of date, updating"'
    agent.start(f'{warnings}; echo "no libssl"; exit 1')
    assert "too old" not in agent.ended().runner_reason


# Runners that exit without a job


@pytest.mark.parametrize(
    "script",
    [
        "echo 'ERROR: Your runner version is out of date and can no longer register with GitHub.'"
        "; seq 9; exit 1",
        # As an image's entry point does, which starts it again and again.
        'say "Listening for Jobs"; echo "An error occurred: Runner version v2.313.0 is '
        'deprecated and cannot receive messages."',
        'say "Listening for Jobs"; echo "Runner update in progress, do not shutdown runner."'
        "; exit 4",
    ],
    ids=["registration", "messages", "self-update"],
)
def test_old_runner_is_called_too_old_with_the_fix(agent, script):
    agent.start(f"{script}; pause never")
    agent.until(lambda report: report.runner_state in ("idle", "ended"))
    agent.printed("unner")
    agent.skip(5)
    report = agent.until(lambda report: report.state == "exited")
    assert report.failed
    assert "as too old; unpack a current release in runner_dir" in report.reason


# A purge


@pytest.mark.parametrize("directories_too", [False, True])
def test_job_goes_on_after_a_purge_and_its_mailbox_is_put_back(agent, tmp_path, directories_too):
    script = f"{TAKE_JOB}; echo working; pause purged; echo still working; pause done; {SUCCEED}"
    agent.start(script, after=f"touch {tmp_path}/after")
    agent.printed("working")
    agent.until(lambda report: report.run_id)
    agent.skip(0)
    before = (agent.mailbox.spec(), agent.mailbox.recorded_processes())

    agent.process.send_signal(signal.SIGSTOP)
    subprocess.run(["find", tmp_path / "work", "!", "-type", "d", "-delete"], check=True)
    if directories_too:
        shutil.rmtree(agent.mailbox.path)
    agent.process.send_signal(signal.SIGCONT)

    assert agent.until(lambda report: True).runner_state == "busy"
    assert (agent.mailbox.spec(), agent.mailbox.recorded_processes()) == before
    assert len(agent.mailbox.unfinished_settings()) == 1
    assert not agent.mailbox.claim()
    agent.open("purged")
    agent.printed("still working")
    agent.open("done")
    assert agent.ended().runner_reason == "its job succeeded"
    assert (tmp_path / "after").exists()


def test_after_hook_runs_though_a_purge_came_just_before_the_jobs_end(agent, tmp_path):
    purge = f"find {tmp_path}/work -type f -delete"
    agent.start(f"{TAKE_JOB}; {SUCCEED}; {purge}", after=f"touch {tmp_path}/after")
    assert agent.ended().runner_reason == "its job succeeded"
    assert (tmp_path / "after").exists()


# A failed job's hold


def first_answer_of_a_shell(agent):
    argv = [sys.executable, "-c", SESSION, agent.mailbox.path]
    request = messages.frame({"command": ["true"], "terminal": None})
    printed = subprocess.run(argv, input=request, capture_output=True, check=True).stdout
    return next(filter(None, map(messages.unframe, printed.splitlines())))


def test_held_job_has_its_result_reported_and_no_shell_enters_once_its_clean_up_begins(agent):
    in_hook = agent.directory / "in-hook"
    after = f"touch {in_hook}; sleep 600"
    agent.start(f"{TAKE_JOB}; {FAIL}", hold_failed_allocation=900, after=after, hook_timeout=600)
    report = agent.ended()
    assert "entered" in first_answer_of_a_shell(agent)
    agent.order(messages.Leave("cancelled"))
    wait_for(in_hook.exists, "the after hook")
    assert first_answer_of_a_shell(agent) == {"error": "the job has ended"}
    assert (report.hold, report.result) == (900, "failed")


def test_no_shell_enters_a_slot_that_has_passed_to_another_job(agent):
    agent.start(f"{TAKE_JOB}; {FAIL}", hold_failed_allocation=900)
    agent.ended()
    (setting,) = agent.mailbox.unfinished_settings()
    (mark,) = Path(setting.slot).glob(f"*{setting.runner}")
    mark.rename(str(mark).replace(setting.runner, "rd-other.box.2.1"))
    assert first_answer_of_a_shell(agent) == {"error": "the job has ended"}


def test_what_a_timed_out_job_submitted_is_cancelled_as_its_hold_begins(agent, monkeypatch):
    cancelled = agent.directory / "cancelled"
    program(agent.directory / "scancel", f'echo "$@" >{cancelled}')
    monkeypatch.setenv("PATH", f"{agent.directory}:{os.environ['PATH']}")
    agent.start(f"{TAKE_JOB}; sleep 600", hold_failed_allocation=900)
    agent.until(lambda report: report.took_job)
    record = Path(agent.mailbox.submissions_path(f"{agent.name}.1"))
    record.mkdir(exist_ok=True)
    (record / "output").write_text("Submitted batch job 12\n")
    agent.skip(3601)
    assert agent.ended().hold == 900
    assert cancelled.read_text() == "--quiet 12\n"
