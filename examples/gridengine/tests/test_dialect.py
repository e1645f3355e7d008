"""runnerd's suite for dialects, on the Grid Engine that this machine submits to."""

import pytest

from runnerd.testing import DialectSuite, Scheduler


@pytest.fixture
def scheduler():
    return Scheduler(
        backend={"type": "gridengine"},
        pool={"memory": "100M"},
        waiting={"gridengine": {"args": ["-h"]}},
        refused={"gridengine": {"queue": "no-such-queue"}},
        lists_ended=False,
    )


class TestGridEngine(DialectSuite):
    pass
