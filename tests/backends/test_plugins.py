"""Schedulers that other packages add: their config, and all the ways in which one can be broken."""

import sys
import textwrap

import pytest

from runnerd import backends
from runnerd.backends import registry
from runnerd.backends.batch.dialect import Submission, drive
from runnerd.backends.checks import checks_of
from runnerd.backends.plugins import loading
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.backends import inherited_variables
from runnerd.config.load import build
from runnerd.config.locate import ConfigError
from runnerd.init import detection
from runnerd.link.machine import Facts, Result
from runnerd.model import Allocation, Shape
from runnerd.model.findings import Level
from runnerd.questions import Flags, Questions

TOY = """
import sys
from runnerd.plugin import *

class Options(BatchOptions):
    queue: Word = "short"

class Settings(BatchSettings):
    inherited_variables = InheritedVariables(kept=("TOY_HOME",))
    flavour: Word = "plain"

class Toy(BaseDialect):
    profile = SchedulerProfile(name="Toy")

    def submit(self, submission):
        return (yield Command(["toy-add", options_of(submission.pool, Options).queue])).stdout

    def list_jobs(self, user, cluster):
        result = yield Command(["toy-list"])
        if result.code:
            raise BackendError("toy-list fails")
        return [Row(name, Sighting(Presence.PRESENT), True) for name in result.stdout.split()]

    def cancel(self, user, name, handle, cluster):
        yield Command(["toy-drop", name])

parts = dict(dialect=Toy(), programs=["toy-add"], options=Options, settings=Settings)
{change}
PLUGIN = globals().get("PLUGIN") or Plugin(**parts)
"""
ALLOCATION = Allocation("a", "p", "hpc", 0, 1, 1, 1, submitted=True, handle="1")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the toy plug-in, after running `change` on its parts."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "PLUGINS", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    detection._interviews.cache_clear()

    def install(change="", name="toy", package="toys"):
        sys.modules.pop("toy_plugin", None)
        (tmp_path / "toy_plugin.py").write_text(TOY.format(change=textwrap.dedent(change)))
        (info := tmp_path / f"{package}-1.2.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[runnerd.schedulers]\n{name} = toy_plugin:PLUGIN")

    yield install
    sys.modules.pop("toy_plugin", None)
    detection._interviews.cache_clear()


def load(section=None, **pool):
    lab = {"type": "hosts", "hosts": "box"}
    values = {
        "github": {"scopes": "acme/solver", "token": "t"},
        "backends": {"lab": lab, "hpc": {"type": "toy", "ssh": "login", **(section or {})}},
        "pools": {
            "box": {"backend": "lab", "labels": "box"},
            "p": {"backend": "hpc", "labels": "x", **pool},
        },
    }
    return build(values, "config")


class LoginNode:
    def __init__(self, **results):
        self.results, self.ran = results, []

    async def facts(self):
        return Facts("/home/me", "me", "x86_64", "/w", "/w/agent")

    async def agent_script(self, name, launcher):
        return "agent"

    async def collect_reports(self):
        pass

    async def command(self, argv, timeout, stdin="", env=None):
        self.ran.append(list(argv))
        return self.results.get(argv[0].replace("-", "_"), Result(0, "a", ""))


def backend_on(login, config):
    return backends.create(config, "hpc", "rd", lambda target, settings, host: login)


async def findings(config, login):
    checks = checks_of(config, "hpc", {"": login})
    each = [checks.check_backend(), checks.check_machine(""), checks.check_pool_on("p", "")]
    return [finding for check in each async for finding in check]


async def failures(config, login):
    return [finding for finding in await findings(config, login) if finding.level is Level.FAILURE]


# A plug-in that works


@pytest.mark.parametrize(("pool", "queue"), [({}, "short"), ({"toy": {"queue": "long"}}, "long")])
async def test_plugin_gets_its_own_type_and_table(install, pool, queue):
    install()
    config, login = load({"flavour": "sweet"}, **pool), LoginNode()
    assert await backend_on(login, config).request(ALLOCATION, config.pools["p"]) == "a"
    assert login.ran == [["toy-add", queue]]
    assert config.backends["hpc"].flavour == "sweet"
    assert "TOY_HOME" in inherited_variables().kept


@pytest.mark.parametrize(
    ("backend", "pool", "problem"),
    [
        ({}, {"toy": {"qeueu": "a"}}, "pools.p.toy.qeueu: unknown key; did you mean queue?"),
        ({}, {"toi": {}}, "pools.p.toi: unknown key; did you mean toy?"),
        ({}, {"toy": 3}, "pools.p.toy: should be a table"),
        ({}, {"toy": {"queue": 3}}, "pools.p.toy.queue: should be text in quotes"),
        ({}, {"toy": {}, "backend": "lab"}, "pools.p.toy: backend lab is not a Toy backend"),
        ({}, {"slurm": {}}, "pools.p.slurm: backend hpc is not a Slurm backend"),
        ({}, {"tasks": 2}, "pools.p.tasks: the plug-in for Toy cannot ask for tasks"),
        ({}, {"gpus": "all"}, "pools.p.gpus: Toy needs a count"),
        ({}, {"hosts": "n1"}, "pools.p.hosts: Toy chooses the node"),
        ({"flavor": "a"}, {}, "backends.hpc.flavor: unknown key; did you mean flavour?"),
        ({"type": "toi"}, {}, 'or "toy"; did you mean toy?'),
        ({"type": "lsf"}, {}, "install its plug-in"),
        ({"type": "HTCONDOR"}, {}, "did you mean htcondor?"),
    ],
)
def test_mistakes_in_its_config_are_named_like_any_other(install, backend, pool, problem):
    install()
    with pytest.raises(ConfigError) as caught:
        load(backend, **pool)
    assert [problem in line for line in caught.value.problems] == [True], caught.value


def test_its_keys_count_in_its_own_digests_and_in_no_others(install):
    def digests(config, pool):
        return config.digests[pool], config.digest_for(pool), config.pools[pool].hardware

    before = digests(load({"type": "slurm"}), "box")
    install()
    usual = digests(load(), "p")
    assert digests(load(), "box") == before
    assert digests(load(toy={"queue": "short"}), "p") == usual
    assert not set(digests(load(toy={"queue": "long"}), "p")) & set(usual)
    install("Options = type('Options', (Options,), {'__annotations__': {'new': int}, 'new': 1})\n"
            "parts['options'] = Options")  # fmt: skip
    assert digests(load(), "p") == usual


def test_plugin_that_the_config_does_not_name_is_not_imported(install):
    install("sys.exit()")
    assert load({"type": "slurm"}).pools
    assert not registry.PLUGINS


@pytest.mark.parametrize(
    ("results", "codes"),
    [
        ({}, ["plugin-loaded", "listing-works", "own"]),
        ({"bash": Result(1, "", "")}, ["plugin-loaded", "scheduler-missing", "own"]),
        ({"toy_list": Result(1, "", "")}, ["plugin-loaded", "backend-error", "own"]),
    ],
)
async def test_check_tries_its_programs_its_listing_and_its_own_tests(install, results, codes):
    install("""
        class Checks(BackendChecks):
            async def check_pool_on(self, pool_name, host):
                yield ok("fine", "own")
        parts["checks"] = Checks
    """)
    assert [finding.code for finding in await findings(load(), LoginNode(**results))] == codes


@pytest.mark.parametrize("change", ["", "Toy.enter = lambda *args: []"])
def test_shell_is_told_that_there_is_no_way_in(install, change):
    install(change)
    with pytest.raises(BackendError) as caught:
        backends.dialect_of(load().backends["hpc"]).enter("1", "n1", Shape())
    assert caught.value.code == "no-way-in"


# A plug-in that cannot be loaded


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("import nowhere", "No module named 'nowhere' (toy_plugin.py, line"),
        ("print('bye'); sys.exit(3)", "SystemExit: 3"),
        ("def (", "SyntaxError: invalid syntax (toy_plugin.py, line"),
        ("PLUGIN = Toy()", "should be a runnerd.plugin.Plugin"),
        ("parts['colour'] = 1", "colour"),
        ("parts['dialect'] = Toy", "needs an instance"),
        ("del Toy.cancel", "without cancel"),
        ("del Toy.profile", "profile"),
        ("Toy.profile = SchedulerProfile('Toy', 3)", "node_variable: 3 is no str"),
        ("parts['options'] = dict", "subclass of BatchOptions"),
        ("parts['programs'] = 'toy-add'", "`programs`"),
        ("Settings.inherited_variables = InheritedVariables(('a b',))", "'a b'"),
        ("Options.complete = lambda self, shape: None", "Options.complete: None is no Shape"),
        ("Options.model_post_init = lambda *args: 1 / 0\n"
         "parts['options'] = type('Options', (Options,), {})", "ZeroDivisionError"),
        ("Settings.pool_warnings = lambda *args: [1]", "1 is no ConfigWarning"),
        ("class Odd(Options): size: object = object()\nparts['options'] = Odd", "as JSON"),
        ("Toy.clusters_of = lambda *args: sys.exit()", "clusters_of"),
    ],
)  # fmt: skip
async def test_broken_plugin_pauses_its_own_pools_with_one_message(install, capsys, change, words):
    install(change)
    config, login = load({"flavour": "sweet"}, toy={"queue": "long"}), LoginNode()
    ((_, problem, fix),) = config.pools["p"].bad_settings
    assert words in problem and "toys 1.2" in problem and fix
    assert not config.pools["box"].bad_settings
    assert [finding.text for finding in await failures(config, login)] == [problem]

    backend = backend_on(login, config)
    seen = await backend.observe("", [ALLOCATION], False)
    assert problem in seen.problem and not seen.sightings
    with pytest.raises(BackendError):
        await backend.release(ALLOCATION)
    with pytest.raises(Rejected):
        await backend.request(ALLOCATION, config.pools["p"])
    assert not login.ran and not capsys.readouterr().out


@pytest.mark.parametrize("name", ["cache", "mounts", "local", "Toy"])
def test_name_that_means_something_else_is_refused(install, name):
    install(name=name)
    assert "rename" in load({"type": name}).pools["p"].bad_settings[0].fix


def test_two_plugins_of_one_name_are_both_named(install):
    install()
    install(package="rivals")
    problem = load().pools["p"].bad_settings[0].problem
    assert "toys 1.2" in problem and "rivals 1.2" in problem


def test_built_in_type_wins_over_a_plugin_of_its_name(install):
    install(name="slurm")
    assert load({"type": "slurm"}).backends["hpc"].traits.name == "Slurm"
    assert ["toys 1.2" in error.problem for error in loading.ignored()] == [True]


@pytest.mark.parametrize("content", [b"[console_scripts]\nno equals sign\n", b"\xff\xfe"])
def test_damaged_entry_points_of_another_package_hide_no_plugin(install, tmp_path, content):
    install()
    (tmp_path / "other-1.0.dist-info").mkdir()
    (tmp_path / "other-1.0.dist-info/entry_points.txt").write_bytes(content)
    assert load().backends["hpc"].traits.name == "Toy"
    assert list(loading.ignored()) == []


def test_plugin_that_is_on_the_path_twice_is_one_plugin(install, tmp_path, monkeypatch):
    install()
    (tmp_path / "again").symlink_to(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "again")
    assert load().backends["hpc"].traits.name == "Toy"


# A plug-in that fails later


@pytest.mark.parametrize(
    "body",
    [
        "yield Command(['toy']); raise KeyError('x')",
        "yield Command(['toy']); sys.exit()",
        "yield Command(['toy']); return 7",
        "yield Command(['toy']); return [Row('a', Sighting('gone'), False)]",
        "yield Command(['toy']); yield 'toy'",
        "yield Command(['toy']); yield Command('toy --all')",
        "yield Command(['toy']); yield Command([])",
        "yield from iter(lambda: Command(['toy']), None)",
    ],
)
async def test_dialect_that_fails_proves_nothing_about_its_jobs(install, body):
    install(f"def fail(*args): {body}\nToy.submit = Toy.list_jobs = Toy.cancel = fail")
    config = load()
    backend = backend_on(LoginNode(), config)
    for call in (backend.request(ALLOCATION, config.pools["p"]), backend.release(ALLOCATION)):
        with pytest.raises(BackendError) as caught:
            await call
        assert caught.value.code == "plugin-broken" and not isinstance(caught.value, Rejected)
    seen = await backend.observe("", [ALLOCATION], False)
    assert "toys 1.2" in seen.problem and not seen.sightings


async def test_nothing_is_submitted_until_a_listing_that_failed_works_again(install):
    install()
    config, login = load(), LoginNode(toy_list=Result(0, None, ""))
    backend = backend_on(login, config)
    assert "toys 1.2" in (await backend.observe("", [ALLOCATION], False)).problem
    with pytest.raises(Rejected):
        await backend.request(ALLOCATION, config.pools["p"])
    login.results.clear()
    assert await backend.request(ALLOCATION, config.pools["p"]) == "a"


def test_table_that_fails_on_a_labels_size_stops_requests_and_not_the_planner(install):
    install("Options.complete = lambda self, shape: shape if shape.gpus < 2 else 1 / 0")
    config = load(limits={"gpus": 4})
    pool = config.pools["p"]
    submission = Submission("a", "/w/a", "agent", pool.sized("gpus=2"), pool)
    with pytest.raises(Rejected, match="ZeroDivisionError"):
        drive(backends.dialect_of(config.backends["hpc"]).submit(submission), pytest.fail)


@pytest.mark.parametrize("method", ["__init__", "check_backend", "check_machine", "check_pool_on"])
async def test_own_check_that_fails_is_one_finding(install, method):
    install(f"parts['checks'] = type('Checks', (BackendChecks,), dict({method}=lambda *a: 1 / 0))")
    assert [finding.code for finding in await failures(load(), LoginNode())] == ["plugin-broken"]


# runnerd init

INTERVIEW = """
class Found:
    missing_program, responds = "", True
    def describe(self): return [("Toy", "two queues")]
    def ask(self, questions): return Hardware("hpc", {"type": "toy"}, "own")

class Interview:
    VARIABLES = {}
    def detect(self, shell): return Found()

parts["interview"] = Interview()
"""


class Shell:
    user = "me"

    def has(self, program):
        return program == "toy-add"

    def run(self, argv, timeout):
        return Result(0, "", "")


def ask(**flags):
    cluster = detection.clusters_on(Shell())["toy"]
    return cluster.ask(Questions(Flags(**flags), None, yes=True))


def test_init_asks_for_a_size_or_else_the_plugins_own_questions(install):
    install()
    assert ask(gpus=2, memory="8g").pool == {"gpus": 2, "cpus": 0, "memory": "8G"}
    with pytest.raises(ConfigError, match="--partition"):
        ask(partition="gpu")
    install(INTERVIEW)
    detection._interviews.cache_clear()
    assert ask().pool_name == "own"


@pytest.mark.parametrize(
    "change",
    [
        "sys.exit()",
        "Toy.list_jobs = lambda *args: 1 / 0",
        INTERVIEW + "Interview.VARIABLES = 3",
        INTERVIEW + "Interview.detect = lambda *args: None",
        INTERVIEW + "Found.ask = lambda *args: sys.exit(1)",
        INTERVIEW + "Found.ask = lambda *args: {}",
    ],
)
def test_init_names_the_package_whose_interview_fails(install, change):
    install(change)
    with pytest.raises(ConfigError, match=r"toys 1\.2"):
        ask()
