import sqlite3
from dataclasses import replace

import pytest

from runnerd.model import Allocation, AllocationState, Fault, Runner, RunnerState, Trouble
from runnerd.store.records import Store, StoreError

ALLOCATION = Allocation("a", "pool", "hpc", 1, 2, 3, 4, state=AllocationState.PENDING)
RUNNER = Runner("a.1", "a", "pool", "acme/solver", 5, RunnerState.BUSY, github_id=2**40)


async def opened(tmp_path):
    store = Store(tmp_path / "db")
    await store.open()
    return store


async def test_records_come_back_whole(tmp_path):
    store = await opened(tmp_path)
    ended = replace(ALLOCATION, name="old", state=AllocationState.ENDED, ended_at=9)
    kept, cleared = (Trouble(name, Fault.BROKEN, "why", 1, 2, 3) for name in ("kept", "cleared"))
    for record in (ALLOCATION, RUNNER, ended, kept, cleared):
        store.put(record)
    await store.flush()
    store.clear_trouble("cleared")
    await store.close()

    store = await opened(tmp_path)
    assert (store.allocations, store.runners) == ({"a": ALLOCATION}, {"a.1": RUNNER})
    assert store.runners["a.1"].state is RunnerState.BUSY
    assert (store.troubles, list(store.recently_ended)) == ({"kept": kept}, [ended])
    await store.forget(ended_before=10)
    await store.close()

    store = await opened(tmp_path)
    assert (list(store.allocations), list(store.recently_ended)) == (["a"], [])
    await store.close()


async def test_database_of_a_newer_release_is_left_alone(tmp_path):
    await (await opened(tmp_path)).close()
    connection = sqlite3.connect(tmp_path / "db")
    assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    connection.execute("PRAGMA user_version = 99")
    connection.close()
    with pytest.raises(StoreError, match="upgrade runnerd"):
        await opened(tmp_path)


async def test_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "db").write_text("notes " * 100)
    with pytest.raises(StoreError, match="db: file is not a database"):
        await opened(tmp_path)
    assert (tmp_path / "db").read_text() == "notes " * 100
