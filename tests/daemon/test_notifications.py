"""Notifications, from the real daemon through the real Apprise to a receiver on loopback."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from aiohttp import web

from runnerd.agent.system import processes
from runnerd.daemon.notifying import child
from runnerd.daemon.notifying.outbox import Outbox
from runnerd.model.log_events import LogEvent
from runnerd.planner.notifications.incidents import Message
from runnerd.reports.problems import ProblemCode
from tests.daemon.helpers import JSON_LOG, log_codes, with_runner
from tests.harness import LOCAL_POOL, processes_of
from tests.testbed.gpu_tools import NvidiaSmi

SECRET = f"hunter2-{os.getpid()}-hunter2"  # unique, as a test searches all processes for it


class Receiver:
    def __init__(self):
        self.url = ""
        self.is_down = False
        self.messages = []
        self.leaks = []  # the processes that had the URL in their arguments or variables

    async def receive(self, request):
        self.leaks += processes_of(SECRET)
        if self.is_down:
            return web.Response(status=503, text=str(request.url))
        self.messages.append(await request.json())
        return web.Response()


@pytest.fixture
async def receiver():
    receiver, app = Receiver(), web.Application()
    app.router.add_post(f"/{SECRET}", receiver.receive)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver.url = f"json://127.0.0.1:{runner.addresses[0][1]}/{SECRET}"
    yield receiver
    await runner.cleanup()


class Mailbox:
    """A command that appends each message to a file."""

    def __init__(self, directory):
        self.path = directory / "mail"
        self.path.touch()
        self.command = ["sh", "-c", 'cat >>"$0"; env >"$0.env"', self.path]

    def titles(self):
        lines = self.path.read_text().splitlines()
        return [line.partition(": ")[2] for line in lines if line.startswith("runnerd on ")]


@pytest.fixture
def mailbox(tmp_path):
    return Mailbox(tmp_path)


def notifier_fails(runnerd):
    return ProblemCode.NOTIFIER_FAILING in runnerd.status("problem_codes")


def sends(runnerd):
    return runnerd.log.count(LogEvent.NOTIFICATION_SENT)


async def test_broken_pool_and_its_recovery_are_each_told_once(
    runnerd, tmp_path, receiver, mailbox
):
    notify = {"urls": receiver.url, "command": mailbox.command}
    runnerd.env["MY_COPY"] = runnerd.env["GITHUB_TOKEN"] = runnerd.github.rest.token
    receiver.is_down = True
    backends = with_runner(tmp_path, "echo 'no libssl <!channel>'")
    await runnerd.start(*JSON_LOG, "--log-level=debug", notify=notify, backends=backends)
    job = runnerd.queue()
    await runnerd.until(lambda: runnerd.status("pools")[0]["retry_at"])
    await runnerd.until(lambda: sends(runnerd) == 1 and notifier_fails(runnerd))
    status, shown, _ = await runnerd.command("status", "--check")
    assert status == 1 and "cannot notify through URL 1 of notify.urls (json)" in shown

    await runnerd.stop()
    receiver.is_down = False
    await runnerd.start(*JSON_LOG)
    await runnerd.until(lambda: sends(runnerd) == 2)
    runnerd.configure(notify=notify)
    assert (await runnerd.command("reload"))[0] == 0
    await runnerd.finish(job)
    await runnerd.until(lambda: sends(runnerd) == 4)

    assert mailbox.titles() == ["pool box is broken", "pool box has recovered and works again"]
    broken, recovered = receiver.messages
    assert (broken["type"], recovered["type"]) == ("failure", "success")
    assert "no libssl (!channel)" in broken["message"] and "\nFix: " in broken["message"]
    assert await runnerd.command("status", "--check") == (0, "", "")
    assert runnerd.github.rest.token not in (tmp_path / "mail.env").read_text()
    stored = [path.read_text() for path in runnerd.state_dir.glob("*.json")]
    assert SECRET not in "".join([runnerd.log, shown, *stored]) and not receiver.leaks


async def test_token_that_expires_and_is_refused_is_told_once_despite_restarts(runnerd, mailbox):
    rest = runnerd.github.rest
    rest.token_expires_at = time.time() + 86400
    await runnerd.start(*JSON_LOG, notify={"command": mailbox.command})
    await runnerd.until(lambda: sends(runnerd) == 1)
    rest.token_expires_at = time.time() - 1
    await runnerd.until(lambda: sends(runnerd) == 2)
    await runnerd.stop()
    assert (await runnerd.command("run"))[0] == 2
    expiring, refused = "the GitHub token is about to expire", "GitHub refuses the credential"
    assert mailbox.titles() == [expiring, refused]

    (runnerd.state_dir / "notifications.json").write_text("damaged")
    assert (await runnerd.command("run"))[0] == 2
    rest.token_expires_at = None
    await runnerd.start(*JSON_LOG)
    await runnerd.until(lambda: sends(runnerd) == 3)
    assert mailbox.titles()[2:] == [refused, "GitHub accepts the credential again"]


async def test_quarantine_overdue_jobs_and_spent_budget_are_told(runnerd, tmp_path, mailbox, gate):
    tool = NvidiaSmi(tmp_path / "tools", 1)
    tool.show(errors={0: 2})
    backend = {"type": "hosts", "hosts": "local", "poll_interval": "1s"}
    backend["prologue"] = f"PATH={tool.directory}:$PATH"
    pool = {"gpus": 1, "wait_timeout": "1s", "budget": {"gpu_hours": 0.0001, "period": "1d"}}
    settings = {"backends": {"local": backend}, "pools": {"box": LOCAL_POOL | pool}}
    await runnerd.start(notify={"command": mailbox.command}, **settings)
    await runnerd.until(mailbox.titles)
    job = runnerd.queue(gate.step)
    await runnerd.until(lambda: len(mailbox.titles()) == 2)
    runnerd.queue(gate.step)
    tool.show()
    await runnerd.until(lambda: len(mailbox.titles()) == 4)
    assert mailbox.titles() == [
        "GPU 0 of local is quarantined",
        "1 job waited past wait_timeout in pool box",
        "GPU 0 of local is back in use",
        "the budget of pool box has run out",
    ]
    assert f"/job/{job.id}" in mailbox.path.read_text()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
async def test_hung_notifier_delays_nothing_and_ends_with_the_daemon(runnerd, tmp_path, signum):
    pid_file = tmp_path / "pid"
    command = ["sh", "-c", f"trap '' TERM; sleep 1000 & echo $! >{pid_file}; wait"]
    runnerd.github.rest.token_expires_at = time.time() + 86400
    await runnerd.start(*JSON_LOG, notify={"command": command})
    pid = int(await runnerd.until(lambda: pid_file.exists() and pid_file.read_text()))
    if signum == signal.SIGTERM:
        await runnerd.finish(runnerd.queue())
    timeouts = runnerd.log.count(LogEvent.NOTIFICATION_FAILED)  # none, unless the machine is slow
    await runnerd.stop(signum)
    assert log_codes(runnerd).count(LogEvent.NOTIFICATION_FAILED) == timeouts
    await runnerd.until(lambda: not processes.is_running(pid))
    assert json.loads((runnerd.state_dir / "notifications.json").read_text())["waiting"]


async def test_child_is_killed_at_its_deadline_but_may_leave_a_sendmail_behind(tmp_path, gate):
    mark = f"hung-{os.getpid()}"
    with pytest.raises(TimeoutError):
        await child.run(["sh", "-c", "sleep 1000 & wait"], b"", {"MARK": mark}, timeout=0.3)
    script = f"({gate.step}; touch {tmp_path}/sent) & cat"
    assert await child.run(["sh", "-c", script], b"text", os.environ, 100) == (0, "text")
    gate.open()
    async with asyncio.timeout(100):
        while processes_of(mark) or not (tmp_path / "sent").exists():
            await asyncio.sleep(0.02)


def test_channel_that_stays_down_is_given_up_on_after_a_day(tmp_path):
    outbox = Outbox(tmp_path, ["down", "slow"], lambda: True)
    outbox.record([], [Message(str(n), "") for n in range(60)], now=0)
    outbox.note_failure("down", now=3600)
    assert outbox.next_for("down").message.title == "10"
    outbox.note_failure("down", now=90_000)
    assert outbox.next_for("down") is None and outbox.next_for("slow")


async def test_check_sends_a_test_message_only_when_asked_and_quotes_no_url(runnerd, receiver):
    async def check(*args):
        status, stdout, stderr = await runnerd.command("check", "--json", *args)
        assert SECRET not in stdout + stderr
        findings = json.loads(stdout)["findings"]
        return status, [f for f in findings if f["section"] == "Notifications"]

    runnerd.configure()
    assert (await runnerd.command("check", "--notify"))[0] == 2
    runnerd.configure(notify={"urls": [receiver.url, f"nosuch://{SECRET}"], "command": "nosuch"})
    status, findings = await check()
    assert (status, [finding["level"] for finding in findings]) == (1, ["FAIL", "ok", "FAIL"])
    assert receiver.messages == []

    command = ["sh", "-c", f"echo cannot post to https://h/{SECRET}; exit 3"]
    runnerd.configure(notify={"urls": receiver.url, "command": command})
    status, (failed, sent) = await check("--notify")
    assert (status, failed["key"], sent["level"]) == (1, "notify.command", "ok")
    assert failed["text"].endswith("status 3: cannot post to https://***")
    assert [message["title"].partition(": ")[2] for message in receiver.messages] == [
        "test message"
    ]


async def test_status_check_misses_a_daemon_unless_it_is_elsewhere_or_between_runs(runnerd):
    async def codes(**changes):
        path.write_text(json.dumps(snapshot | changes))
        status, stdout, _ = await runnerd.command("status", "--check", "--json")
        found = [concern["code"] for concern in json.loads(stdout)["attention"]]
        assert status == bool(found)
        return found

    def ago(seconds):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))

    runnerd.configure(pools={"box": LOCAL_POOL})
    assert (await runnerd.command("status", "--check"))[0] == 1  # no daemon has ever run
    await runnerd.start()
    await runnerd.stop()
    snapshot = json.loads((path := runnerd.state_dir / "status.json").read_text())
    assert await codes() == [ProblemCode.DAEMON_DOWN]
    assert await codes(host="login2", time=ago(0)) == []
    assert await codes(host="login2", time=ago(300)) == [ProblemCode.DAEMON_DOWN]
    (runnerd.state_dir / "last-timed-run").touch()
    assert await codes(time=ago(300)) == []
    assert await codes(time=ago(900)) == [ProblemCode.DAEMON_DOWN]
    assert (await runnerd.command("status", "--check", "--watch"))[0] == 2


def test_daemon_does_not_import_apprise():
    program = "import sys, runnerd.daemon.process, runnerd.config.load; print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "'runnerd.daemon.notifying.channels'" in modules and "'apprise'" not in modules
