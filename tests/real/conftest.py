import pytest

from tests.real.site import Site


@pytest.fixture
def site(runnerd, cluster, apptainer, real_runner, sandbox):
    return Site(runnerd, cluster, apptainer, real_runner, sandbox)
