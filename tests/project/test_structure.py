"""The rules that keep a new scheduler, and a new reader, from having to know all of the code."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import runnerd
from runnerd.backends import registry

PACKAGE = Path(runnerd.__file__).parent
MODULES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}
MOST_MODULES_IN_A_FOLDER = 17

SLURM_WORD = re.compile(
    r"slurm|(?<![a-z])(sbatch|squeue|scancel|srun|sinfo|sacct|scontrol)(?![a-z])", re.IGNORECASE
)
SLURMS_OWN = ("backends/slurm/", "config/slurm/", "agent/slurm/")
REGISTRIES = ("backends/registry.py", "agent/schedulers.py")
RELEASED_NAMES = ("old_names.py", "old_calls.py")
# `Pool.slurm` holds a pool's table of Slurm settings.
POOL_TABLE = {"config/pools.py": {"slurm", "SlurmOptions", "runnerd.config.slurm.options"}}


def words_in_code(tree):
    """Yield the module's names and strings. Docstrings may give Slurm as an example."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in set(ast.walk(tree)) - docstrings:
        yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def slurm_words(tree):
    return {word for word in words_in_code(tree) if SLURM_WORD.search(word)}


def test_only_slurms_own_code_and_the_registries_name_slurm():
    found = {
        name: words
        for name, tree in MODULES.items()
        if not name.startswith(SLURMS_OWN + REGISTRIES + RELEASED_NAMES)
        and (words := slurm_words(tree))
    }
    assert found == POOL_TABLE


@pytest.mark.parametrize(
    ("code", "names_slurm"),
    [
        ("pool.slurm.partition", True),
        ("os.environ['SLURM_JOB_ID']", True),
        ("f'run scancel {job}'", True),
        ("def ask_sinfo(): ...", True),
        ("from runnerd.backends.slurm import commands", True),
        ("'''A scheduler, such as Slurm.'''", False),
        ("is_running = True", False),
    ],
)
def test_search_for_slurm_sees_names_and_strings(code, names_slurm):
    assert bool(slurm_words(ast.parse(code))) == names_slurm


@pytest.mark.parametrize(
    ("scheduler", "pattern", "also_in"),
    [
        ("htcondor", "condor", []),
        # sbatch has the option --ignore-pbs.
        ("pbs", r"pbs|(?<![a-z])(qsub|qstat|qselect|qdel)(?![a-z])", ["config/slurm/args.py"]),
    ],
)
def test_only_its_own_code_and_the_registries_name_another_scheduler(scheduler, pattern, also_in):
    word = re.compile(pattern, re.IGNORECASE)
    others = {name: tree for name, tree in MODULES.items() if f"/{scheduler}/" not in name}
    naming = {name for name, tree in others.items() if any(map(word.search, words_in_code(tree)))}
    assert naming == {*REGISTRIES, *POOL_TABLE, *also_in}


def questions_about_type(tree):
    """Return the code that asks which type a backend is, where it should ask for a trait."""
    classes = {entry.settings.__name__ for entry in registry.TYPES.values()}
    classes |= {"BatchBackend", "BatchSettings", "Hosts", "Tpu"}

    def names_a_type(*nodes):
        words = {word for node in nodes for word in words_in_code(node)}
        return words & classes or ("type" in words and words & set(registry.TYPES))

    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, kinds]):
                parts = [kinds]
            case ast.Compare():
                parts = [node]
            case ast.Match():
                parts = [node.subject, *(case.pattern for case in node.cases)]
            case _:
                continue
        if names_a_type(*parts):
            found.append(ast.unparse(node))
    return found


def test_no_code_asks_for_a_backends_type():
    found = {name: questions_about_type(tree) for name, tree in MODULES.items()}
    assert {name: tests for name, tests in found.items() if tests} == {}


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ("isinstance(settings, HostsBackend)", True),
        ("isinstance(settings, int | backends.TpuBackend)", True),
        ("type(backend) is BatchBackend", True),
        ("settings.type == 'tpu'", True),
        ("table.get('type') in ('hosts', 'tpu')", True),
        ("match settings:\n case SlurmBackend(): pass", True),
        ("match settings.type:\n case 'hosts': pass", True),
        ("isinstance(record, Allocation)", False),
        ("key == 'hosts'", False),
    ],
)
def test_search_for_type_tests_sees_each_way_to_ask(code, asks):
    assert bool(questions_about_type(ast.parse(code))) == asks


def test_no_folder_has_too_many_modules():
    counts = Counter(str(Path(name).parent) for name in MODULES if Path(name).stem != "__init__")
    assert {folder: n for folder, n in counts.items() if n > MOST_MODULES_IN_A_FOLDER} == {}


def test_each_module_says_what_it_is_for_and_each_package_has_a_paragraph():
    docstrings = {name: ast.get_docstring(tree) or "" for name, tree in MODULES.items()}
    assert [name for name, text in docstrings.items() if not text] == []
    packages = {name: text for name, text in docstrings.items() if name.endswith("__init__.py")}
    assert [name for name, text in packages.items() if "\n\n" not in text] == []
