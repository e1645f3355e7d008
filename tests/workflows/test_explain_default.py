"""Without an argument, `runnerd explain` finds the workflows of the current repository."""

import pytest
from typer.testing import CliRunner

from runnerd.cli import app
from runnerd.workflows.repositories import NO_WORKFLOWS
from tests.workflows.explaining import Checkout, pool


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path, pool("a100", ["a100"]))
    checkout.write("gpu", test={"runs-on": "a100"})
    (tmp_path / "solver/src/deep").mkdir(parents=True)
    return checkout


def explain_in(checkout, directory, monkeypatch):
    monkeypatch.chdir(checkout.config.parent / directory)
    return CliRunner().invoke(app, ["explain", "--config", str(checkout.config)])


@pytest.mark.parametrize("has_git", [True, False])
@pytest.mark.parametrize("directory", ["solver", "solver/src/deep", "solver/.github/workflows"])
def test_workflows_are_found_from_any_directory(checkout, monkeypatch, directory, has_git):
    if has_git:
        (checkout.config.parent / "solver/.git").mkdir()
        (checkout.config.parent / "solver/src/.github/workflows").mkdir(parents=True)
    result = explain_in(checkout, directory, monkeypatch)
    assert (result.exit_code, "pool a100" in result.stdout) == (0, True), result.output


def test_repository_without_workflows_does_not_borrow_those_around_it(checkout, monkeypatch):
    (checkout.config.parent / "solver/src/.git").touch()  # as in a submodule
    assert explain_in(checkout, "solver/src/deep", monkeypatch).exception.code == NO_WORKFLOWS
