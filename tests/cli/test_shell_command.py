"""The arguments of `runnerd shell`, on a host with the simulated runner."""

from tests.cli.test_cancel import running_job


async def test_command_keeps_its_own_options_and_needs_no_github_credential(runnerd, gate):
    await runnerd.start()
    job = await running_job(runnerd, gate)
    (runnerd.directory / "token").unlink()  # as if only the service had it
    config, command = ("--config", runnerd.config), ("sh", "-c", 'echo "$@"', "sh", "-h", "--", "x")
    for args in (
        (*config, str(job.id), *command),
        (str(job.id), "-c", runnerd.config, *command),
        (str(job.id), f"--config={runnerd.config}", "--", *command),
    ):
        assert await runnerd.bare_command("shell", *args) == (0, "-h -- x\n", "")
    gate.open()
    await runnerd.finish(job)
