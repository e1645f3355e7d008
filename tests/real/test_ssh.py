"""The link over a real sshd."""

import pytest

from tests.testbed import parts, sshd


async def start(runnerd, box, **backend):
    lab = {"type": "hosts", "hosts": ["box"], "ssh_config": box.config, **backend}
    await runnerd.start(
        backends={"lab": {"work_dir": runnerd.work_dir, **lab}},
        pools={"box": {"backend": "lab", "labels": ["box"]}},
    )


async def test_many_runners_share_one_login(runnerd, box):
    await start(runnerd, box)
    await runnerd.finish(*(runnerd.queue() for _ in range(6)))
    assert box.logins() == 1


async def test_job_outlives_a_dropped_connection(runnerd, box, gate):
    await start(runnerd, box)
    job = runnerd.queue(gate.step)
    await runnerd.until(gate.reached)
    box.drop_connections()
    await runnerd.until(lambda: "link is down" in runnerd.log)
    gate.open()
    await runnerd.finish(job)
    assert len(runnerd.world.registered) == 1


async def test_tcsh_and_a_banner_do_no_harm(runnerd, tmp_path):
    tcsh = parts.program("tcsh")
    command = f'ForceCommand printf "Welcome!\\n{{"; exec {tcsh} -fc "$SSH_ORIGINAL_COMMAND"'
    with sshd.running(tmp_path, command) as box:
        await start(runnerd, box)
        await runnerd.finish(runnerd.queue())


@pytest.mark.parametrize("known", ["nothing", "another key", "no file"])
async def test_unverified_host_is_never_logged_in_to(runnerd, box, known):
    other = (box.config.parent / "user_key.pub").read_text()
    box.known_hosts.write_text(f"[127.0.0.1]:{box.port} {other}" if known == "another key" else "")
    if known == "no file":
        box.known_hosts.unlink()
    await start(runnerd, box)
    runnerd.queue()
    await runnerd.until(lambda: "its host key is not in known_hosts" in str(runnerd.status("jobs")))
    assert box.logins() == 0


async def test_ssh_config_cannot_switch_the_host_key_check_off(runnerd, box):
    box.config.write_text("UserKnownHostsFile none\n" + box.config.read_text())
    await start(runnerd, box)
    await runnerd.until(lambda: runnerd.states("pools") == ["unreachable"])
    assert box.logins() == 0


async def test_refused_login_is_explained_and_not_hammered(runnerd, box):
    box.authorized_keys.write_text("")
    await start(runnerd, box)
    await runnerd.until(lambda: "it refuses the login" in str(runnerd.status("problems")))
    await runnerd.polls(12)
    assert box.log.read_text().count("authenticating user") == 1
