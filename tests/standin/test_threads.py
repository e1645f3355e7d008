"""The tests watch the stand-in from a thread, which must see no change half done."""

import asyncio
import threading
import time

from tests.harness import REPOSITORY


async def test_thread_never_sees_a_new_attempt_with_half_of_its_jobs(github):
    world = github.world
    run = world.start_run(REPOSITORY)
    for name in "abc":
        world.queue(run, name, ["box"])
    counts, done = [], threading.Event()

    def watch():
        while not done.is_set():
            counts.append(len(run.jobs))
            time.sleep(0)

    watching = asyncio.create_task(asyncio.to_thread(watch))
    rounds = 0
    while len(counts) < 200 or rounds < 50:
        for _ in range(20):
            world.rerun(run, run.jobs[1:])
        rounds += 1
        # With sleep(0) this thread could take the GIL straight back, until a switch is forced.
        await asyncio.sleep(0.001)
    done.set()
    await watching
    assert set(counts) == {3}
