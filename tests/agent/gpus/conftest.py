import pytest

from runnerd.agent.gpus import lease
from tests.agent.examples import SPEC


@pytest.fixture
def under_slurm(monkeypatch):
    def probe(count=1, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return lease.probe(SPEC._replace(gpus=count))

    return probe
