import pytest

from tests.testbed.pbs import cluster


@pytest.fixture
def pbs(tmp_path_factory):
    with cluster.running(tmp_path_factory.mktemp("pbs")) as running:
        yield running
