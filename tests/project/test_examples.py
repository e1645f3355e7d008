import ast
import json
import shutil
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from runnerd.cli import app
from runnerd.config.load import load
from runnerd.planner import config_warnings

ROOT = Path(__file__).parents[2] / "examples"
PLUGINS = {path.parent for path in ROOT.glob("*/pyproject.toml")}
EXAMPLES = sorted(path.name for path in ROOT.iterdir() if path.is_dir() and path not in PLUGINS)


@pytest.fixture(params=EXAMPLES)
def example(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return shutil.copytree(ROOT / request.param, tmp_path / request.param)


def test_the_daemon_would_load_the_config(example, tmp_path):
    secrets = tmp_path / ".config/runnerd"
    secrets.mkdir(parents=True)
    (secrets / "token").write_text("ghp_example\n")
    (secrets / "gcp.json").write_text('{"type": "service_account"}')
    assert not config_warnings.find(load(example / "config.toml"))


def test_every_job_is_served_without_a_note_and_every_pool_is_used(example):
    config = example / "config.toml"
    result = CliRunner().invoke(app, ["explain", str(example), "--config", str(config), "--json"])
    assert result.exit_code == 0, result.output
    (workflow,) = json.loads(result.stdout)["workflows"]
    outcomes = [outcome for job in workflow["jobs"] for outcome in job["outcomes"]]
    assert {outcome["verdict"] for outcome in outcomes} <= {"served", "hosted"}
    assert not [note for outcome in outcomes for note in outcome["notes"]]
    used = {pool for outcome in outcomes for pool in outcome["pools"]}
    assert used == set(tomllib.loads(config.read_text())["pools"])


def test_the_index_lists_it(example):
    assert (example / "README.md").exists()
    assert f"]({example.name})" in (ROOT / "README.md").read_text()


def test_example_plugin_is_short_and_imports_only_what_is_public():
    texts = [path.read_text() for path in (ROOT / "gridengine").rglob("*.py")]
    assert sum(len(text.splitlines()) for text in texts) < 200
    imported = set()
    for node in (node for text in texts for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {tuple((package + name.name).split(".")[:2]) for name in node.names}
    assert {name[1] for name in imported if name[0] == "runnerd"} == {"plugin", "testing"}
