"""What `runnerd pause` and `resume` take a name for, and the back-offs that `resume` lifts."""

import pytest

from runnerd import clock
from runnerd.config.load import build
from runnerd.model import Backoff, Fault
from runnerd.store import pausing
from runnerd.store.records import Store
from tests.planner.planning import config

CONFIG = config(
    hpc={"backend": "hpc", "labels": ["a"]},
    lab={"backend": "lab", "labels": ["b"], "gpus": 1},
)
KEYS = {
    "node n2 of hpc",
    "node n20 of hpc",
    "host one",
    "GPU GPU-a of one",
    "GPU GPU-b of two",
    "pool hpc",
    "pool lab on one",
    "pool lab on two",
    "scope acme/a",
}


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path / "runnerd.db")
    await store.open()
    for key in KEYS:
        store.put(Backoff(key, Fault.BROKEN, "it failed", 1, clock.now(), clock.now() + 900))
    yield store
    await store.close()


async def order(store, verb, name, kind="", settings=CONFIG):
    return await pausing.carry_out(settings, store, verb, pausing.Order(name, kind))


@pytest.mark.parametrize(
    ("name", "lifted"),
    [
        ("n2", {"node n2 of hpc"}),
        ("one", {"host one", "GPU GPU-a of one", "pool lab on one"}),
        ("GPU-b", {"GPU GPU-b of two"}),
        ("hpc", {"pool hpc"}),
        ("lab", {"pool lab on one", "pool lab on two"}),
    ],
)
async def test_resume_lifts_what_holds_back_that_name_and_nothing_else(store, name, lifted):
    answer = await order(store, "resume", name)
    assert KEYS - store.backoffs.keys() == lifted
    assert all(key in answer["message"] for key in lifted)
    assert not store.has_unsaved


async def test_resume_undoes_a_pause_and_a_quarantine_together(store):
    await order(store, "pause", "one")
    assert store.backoffs.keys() == KEYS
    assert (await order(store, "resume", "one"))["message"].startswith("Resumed host one. ")
    assert not store.pauses and "host one" not in store.backoffs
    assert "Nobody has paused host one" in (await order(store, "resume", "one"))["message"]


async def test_slurm_node_cannot_be_paused_and_the_error_says_what_to_do(store):
    answer = await order(store, "pause", "n2")
    assert (answer["code"], "--exclude=n2" in answer["error"]) == ("node-not-pausable", True)
    assert not store.pauses


async def test_misspelt_node_gets_a_suggestion(store):
    answer = await order(store, "resume", "n200")
    assert (answer["status"], "did you mean n20?" in answer["error"]) == (2, True)


async def test_paused_pool_is_resumed_without_a_flag_though_a_node_has_its_name(store):
    store.put(Backoff("node lab of hpc", Fault.UNFIT, "it failed", 1, 0, clock.now() + 900))
    await order(store, "pause", "lab")
    assert "Resumed pool lab" in (await order(store, "resume", "lab"))["message"]


@pytest.mark.parametrize(
    ("name", "kind", "stored"),
    [
        ("", "all", "all"),
        ("gpu", "", "backend gpu"),
        ("hpc", "", "pool hpc"),
        ("hpc", "backend", "backend hpc"),
        ("Acme/A", "", "repository acme/a"),
        ("https://github.com/acme/b/pulls", "repository", "repository acme/b"),
    ],
)
async def test_name_is_paused_as_its_kind_and_resumed_without_a_flag(store, name, kind, stored):
    await order(store, "pause", name, kind)
    assert list(store.pauses) == [stored]
    await order(store, "resume", name, "" if name else kind)
    assert not store.pauses


@pytest.mark.parametrize(
    ("name", "kind", "advice"),
    [
        ("HPC", "", "did you mean hpc?"),
        ("gpus", "backend", "did you mean gpu?"),
        ("acme/aa", "", "did you mean acme/a?"),
        ("b", "", "did you mean acme/b?"),
        ("zzz", "repository", "OWNER/REPO"),
        ("all", "", "--all"),
        ("", "", "there is no"),
    ],
)
async def test_wrong_name_gets_the_nearest_or_the_form(store, name, kind, advice):
    answer = await order(store, "pause", name, kind)
    assert (answer["code"], advice in answer["error"]) == ("name-unknown", True), answer
    assert not store.pauses


async def test_resume_ends_one_pause_and_names_the_others_that_still_apply(store):
    for name, kind in (("", "all"), ("lab", "backend"), ("lab", "pool"), ("hpc", "pool")):
        await order(store, "pause", name, kind)
    said = (await order(store, "resume", "lab"))["message"]
    assert "resume --all" in said and "resume --backend lab" in said and "hpc" not in said
    assert "resume --backend lab" in (await order(store, "resume", "one"))["message"]
    assert "resume hpc" in (await order(store, "resume", "", "all"))["message"]
    assert store.pauses.keys() == {"backend lab", "pool hpc"}


async def test_resuming_many_pools_lifts_their_backoffs_and_no_quarantine(store):
    await order(store, "resume", "hpc", "backend")
    assert KEYS - store.backoffs.keys() == {"pool hpc"}
    await order(store, "resume", "", "all")
    assert KEYS - store.backoffs.keys() == {key for key in KEYS if key.startswith("pool ")}


async def test_pause_of_a_repository_says_what_it_cannot_promise(store):
    pool = {"backend": "lab", "labels": ["a"], "min_idle": 1}
    sections = {
        "github": {"scopes": [{"name": "acme", "repositories": ["*"]}], "token": "t"},
        "backends": {"lab": {"type": "hosts", "hosts": ["one"]}},
        "pools": {"a": pool | {"wait_timeout": "2h", "cancel_after_wait": True}},
    }
    said = (await order(store, "pause", "acme/x", settings=build(sections, "test")))["message"]
    for topic in ("runner group", "no warm runners", "spelled", "cancel_after_wait"):
        assert topic in said
