"""Living with the daemon: status, logs, usage, pause, reload, metrics and health."""

import asyncio
import csv
import json
import os
import pty
import re
import signal
import socket
from pathlib import Path

import aiohttp
import pytest
import yaml

from runnerd.config.load import load
from runnerd.daemon.process import running
from runnerd.reports.problems import ProblemCode
from tests.harness import LOCAL_POOL, REPOSITORY
from tests.testbed.gpu_tools import NvidiaSmi
from tests.testbed.parts import free_port

ALERTS = Path(__file__).parents[2] / "prometheus/alerts.yml"


async def out(runnerd, *args):
    status, stdout, stderr = await runnerd.command(*args)
    assert (status, stderr) == (0, "")
    return stdout


async def with_a_gpu(runnerd, pool="box", **sections):
    tool = NvidiaSmi(runnerd.directory / "tools", 1)
    backend = {"type": "hosts", "hosts": ["local"], "prologue": f"PATH={tool.directory}:$PATH"}
    pools = {pool: LOCAL_POOL | {"gpus": 1}}
    await runnerd.start(backends={"local": backend}, pools=pools, **sections)


async def test_status_leads_with_what_needs_attention_and_fits_80_columns(runnerd, gate):
    await with_a_gpu(runnerd)
    busy = runnerd.queue(gate.step, name="漢字 " * 60)
    await runnerd.until(gate.reached)
    for labels in (["self-hosted", "bax"], ["ubuntu-latest"], *[["box"]] * 20):
        runnerd.queue(labels=labels)
    await runnerd.until(lambda: sum(bool(j["reason"]) for j in runnerd.status("jobs")) == 22)
    text = await out(runnerd, "status")
    assert text.startswith(
        "! 1 job stuck: no pool has all its labels; pool box lacks bax; did you mean"
    )
    assert "1 job running, 21 waiting, 1 GPU in use." in text
    assert f"/job/{busy.id}\n" in text
    assert re.search(r"API quota: \d+ of 5000", text)
    assert "ubuntu" not in text
    assert max(len(line) + line.count("漢") + line.count("字") for line in text.splitlines()) <= 80


@pytest.mark.parametrize("no_color", ["", "1"])
async def test_watch_follows_changes_on_a_terminal(runnerd, no_color):
    await runnerd.start()
    runnerd.env |= {"TERM": "xterm", "NO_COLOR": no_color}
    ours, theirs = pty.openpty()
    process = await runnerd.spawn("status", "-c", runnerd.config, "--watch", stdout=theirs)
    seen = bytearray()

    def shows(text):
        seen.extend(os.read(ours, 65536))
        return text in seen

    await runnerd.until(lambda: shows(b"No job is waiting"))
    runnerd.queue(labels=["other"])
    await runnerd.until(lambda: shows(b"no pool has its labels"))
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 0
    assert bool(re.search(rb"\x1b\[[0-9;]*m", seen)) != bool(no_color)
    os.close(ours), os.close(theirs)


async def test_logs_follow_a_job_from_its_wait_to_its_end_and_outlast_the_daemon(runnerd, gate):
    await with_a_gpu(runnerd)
    await out(runnerd, "pause", "box")
    job = runnerd.queue(gate.step, name="\x1b[31mred")
    await runnerd.until(lambda: runnerd.status("jobs"))
    args = ("logs", "-c", runnerd.config, str(job.id), "-f")
    process = await runnerd.spawn(*args, stdout=asyncio.subprocess.PIPE)
    assert b"pool box is paused" in await process.stdout.readline()
    await out(runnerd, "resume", "box")
    await process.stdout.readuntil(b"> Running job: \\x1b[31mred")
    gate.open()
    rest = (await process.communicate())[0].decode()
    assert "ended: its job succeeded" in rest
    assert "completed with result: Succeeded" in rest
    assert "Listening" not in rest
    assert re.match(r"runnerd: node \S+; GPU 0 \(NVIDIA H200\); allocation ", job.log)

    await runnerd.finish(job)
    await runnerd.stop()
    allocation = job.runner.name.removesuffix(".1")
    url = f"https://github.com/{REPOSITORY}/actions/runs/1/job/{job.id}"
    for name in (url, job.runner.name, allocation, allocation[-8:]):
        text = await out(runnerd, "logs", name)
        assert (text.count("Listening for Jobs"), text.count(f"took job {job.id}")) == (1, 1)
    assert "has had no runner" in (await runnerd.command("logs", f"{allocation}.7", "-f"))[2]
    status, _, stderr = await runnerd.command("logs", "../token")
    assert (status, "there is no log of ../token" in stderr) == (1, True)


async def test_logs_of_a_run_show_each_job_that_ran_or_waits(runnerd, gate):
    await runnerd.start(pools={"box": LOCAL_POOL | {"max_runners": 1}})
    other, first = runnerd.queue(labels=["other"]), runnerd.queue(gate.step, name="first")
    await runnerd.until(gate.reached)
    second = runnerd.world.queue(first.run, "second", ["box"])
    await runnerd.until(lambda: sum(bool(job["reason"]) for job in runnerd.status("jobs")) == 2)
    url = f"https://git.example.test/{REPOSITORY}/actions/runs/{first.run.id}"
    args = ("logs", "-c", runnerd.config, f"{url}?pr=1", "-f")
    process = await runnerd.spawn(*args, stdout=asyncio.subprocess.PIPE)
    await process.stdout.readuntil(f"Job {second.id} is queued: ".encode())
    gate.open()
    assert f"took job {second.id}" in (await process.communicate())[0].decode()

    runnerd.world.cancel(other)
    await runnerd.finish(first, second)
    await runnerd.stop()
    (runnerd.state_dir / "status.json").unlink()  # so only the records know the run
    for name in (str(first.run.id), f"{url}/attempts/1"):
        text = await out(runnerd, "logs", name)
        assert re.findall(r"(?m)^== job \d+: (\w+)", text) == ["first", "second"]
        assert text.count("Listening for Jobs") == 2
    text = await out(runnerd, "logs", f"{url}/job/{second.id}")
    assert re.findall(r"took job (\d+)", text) == [str(second.id)]
    status, _, stderr = await runnerd.command("logs", first.runner.name[:-3])
    assert (status, f"did you mean {first.runner.name[:-2]}?" in stderr) == (1, True)


async def test_logs_find_an_allocation_whose_short_name_looks_like_an_id(runnerd):
    runnerd.configure()
    (runnerd.state_dir / "logs").mkdir(parents=True)
    (runnerd.state_dir / "logs/ci.box.01234567.log").write_text("its output\n")
    assert "its output" in await out(runnerd, "logs", "01234567")


async def test_logs_show_a_line_whatever_time_it_seems_to_start_with(runnerd):
    runnerd.configure()
    runnerd.env["TZ"] = "JST-9"
    dates = ("9999-12-31", "0001-01-01", "2026-13-45")
    (runnerd.state_dir / "logs").mkdir(parents=True)
    lines = (f"{date}T23:59:59.000Z ci.box.a7b12010 printed\n" for date in dates)
    (runnerd.state_dir / "logs/ci.box.a7b12010.log").write_text("".join(lines))
    assert (await out(runnerd, "logs", "a7b12010")).count("printed") == 3


async def test_usage_adds_up_with_the_daemon_running_or_not(runnerd, gate):
    await with_a_gpu(runnerd, "-box")
    job = runnerd.queue(gate.step, "sleep 0.5")
    await runnerd.until(lambda: runnerd.states("runners") == ["busy"])
    gate.open()
    await runnerd.finish(job, runnerd.queue())
    assert "2 jobs" in await out(runnerd, "usage")
    await runnerd.stop()
    (row,) = json.loads(await out(runnerd, "usage", "--json", "--by", "repository"))["rows"]
    assert (row["repository"], row["jobs"]) == (REPOSITORY, 2)
    assert 0.5 <= row["gpu_hours_busy"] * 3600 < row["gpu_hours_held"] * 3600
    (row,) = csv.DictReader((await out(runnerd, "usage", "--csv")).splitlines())
    assert row["pool"] == "'-box"
    assert "Nothing has run" in await out(runnerd, "usage", "--since", "2999-01-01")
    assert (await runnerd.command("usage", "--since", "7"))[0] == 2


@pytest.mark.parametrize("name", ["box", "local", "--all", REPOSITORY.upper()])
async def test_pause_lets_a_job_finish_starts_no_other_and_outlasts_a_restart(runnerd, gate, name):
    await runnerd.start()
    first = runnerd.queue(gate.step)
    await runnerd.until(gate.reached)
    await out(runnerd, "pause", name, "--reason", "new driver")
    second = runnerd.queue()
    await runnerd.stop(signal.SIGKILL)
    await runnerd.start()
    gate.open()
    await runnerd.finish(first)
    (waiting,) = runnerd.status("jobs")
    assert "paused (new driver)" in waiting["reason"]
    assert waiting["reason_code"] == (
        runnerd.status("pools")[0]["reason_code"] or "repository-paused"
    )
    assert re.search(r"PAUSED +FOR\n.*\s+new driver", await out(runnerd, "status"))
    await runnerd.stop()
    await out(runnerd, "resume", name)
    await runnerd.start()
    await runnerd.finish(second)
    assert "did you mean box?" in (await runnerd.command("pause", "bax"))[2]


async def test_reload_applies_a_new_config_and_leaves_a_running_job_alone(runnerd, gate):
    await runnerd.start()
    first, second = runnerd.queue(gate.step), runnerd.queue(labels=["new"])
    await runnerd.until(gate.reached)
    runnerd.configure(pools={"new": LOCAL_POOL | {"labels": ["new"]}})
    await out(runnerd, "reload")
    await runnerd.until(lambda: second.conclusion == "success")
    runnerd.configure(backends={"local": {"type": "hosts", "hosts": "local", "work_dir": "/x"}})
    assert "would be out of reach" in (await runnerd.command("reload"))[2]
    runnerd.config.write_text(runnerd.config.read_text() + "[half a line")
    assert "1 job running" in await out(runnerd, "status")
    runnerd.configure()
    runnerd.process.send_signal(signal.SIGHUP)
    await runnerd.until(lambda: runnerd.status("pools")[0]["name"] == "box")
    gate.open()
    await runnerd.finish(first)


async def test_bad_config_is_refused_and_the_old_one_stays(runnerd):
    await runnerd.start()
    (runnerd.directory / "wrong").write_text("ghp_wrong")
    (runnerd.directory / "wrong").chmod(0o600)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "unknown key": {"pools": {"box": {"label": "x"}}},
            "rejects the credential": {"github": {"token_file": "wrong"}},
            "restart the daemon": {"installation": "other"},
            "not an address of this machine": {"metrics": {"listen": "127.0..1:9464"}},
            "already in use": {"metrics": {"listen": f"127.0.0.1:{taken.getsockname()[1]}"}},
        }
        for message, settings in mistakes.items():
            runnerd.configure(**settings)
            status, _, stderr = await runnerd.command("reload")
            assert (status, message in stderr) == (2, True), stderr
    assert runnerd.status("problem_codes") == [ProblemCode.CONFIG_REFUSED]
    await runnerd.finish(runnerd.queue())


async def get(port, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as reply:
        return reply.status, await reply.text()


async def test_metrics_count_a_job_and_have_all_that_the_alerts_use(runnerd):
    port = free_port()
    await runnerd.start(metrics={"listen": f"127.0.0.1:{port}"})
    await runnerd.finish(runnerd.queue())
    _, text = await get(port, "/metrics")
    assert 'runnerd_jobs_started_total{pool="box"} 1.0' in text
    assert 'runnerd_job_wait_seconds_count{pool="box"} 1.0' in text
    assert 'runnerd_pool_state{pool="box",state="ready"} 1.0' in text
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    names = set(re.findall(r"(?m)^# TYPE (runnerd_\w+)(?<!_created) ", text))
    assert {name for rule in rules for name in re.findall(r"runnerd_\w+", rule["expr"])} <= names
    manual = (ALERTS.parents[1] / "docs/metrics.md").read_text()
    assert set(re.findall(r"runnerd_\w+", manual)) == names


async def test_health_and_the_watchdog_follow_real_progress(runnerd, monkeypatch):
    port = free_port()
    runnerd.configure(metrics={"listen": f"127.0.0.1:{port}"})
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
        monkeypatch.setenv("WATCHDOG_USEC", "150000")
        async with running(load(runnerd.config)) as daemon:
            while await loop.sock_recv(systemd, 99) != b"WATCHDOG=1":
                pass
            assert await get(port, "/healthz") == (200, "ok\n")

            monkeypatch.setattr(daemon.service.core._store, "is_ours", lambda: False)
            daemon.service.core._last_pass_at -= 60
            assert (await get(port, "/healthz"))[0] == 503
            told = []
            monkeypatch.setattr("runnerd.daemon.systemd.notify", told.append)
            for _ in range(3):
                await daemon.service._feed_watchdog()
                await asyncio.sleep(0)
            assert len(told) <= 1


async def test_help_has_examples_and_the_shell_completes_commands(runnerd):
    assert "Examples:\n    runnerd status --watch\n" in await out(runnerd, "status", "--help")
    runnerd.env |= {"_RUNNERD_COMPLETE": "complete_bash", "COMP_WORDS": "runnerd sta"}
    runnerd.env["COMP_CWORD"] = "1"
    assert (await runnerd.bare_command())[1] == "status\n"
