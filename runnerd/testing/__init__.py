"""A pytest suite that holds a dialect to what runnerd expects of it, on the real scheduler.

Subclass `DialectSuite`, and say how to reach the scheduler in a fixture named `scheduler`:

    class TestGridEngine(DialectSuite):
        @pytest.fixture
        def scheduler(self):
            return Scheduler(backend={"type": "gridengine", "work_dir": "~/runnerd-tests"})

The suite submits a few small jobs, at most two at a time. It touches no other job, and removes its
own jobs and files even when a test fails. It needs pytest, which the extra `testing` installs.
"""

import pytest

pytest.register_assert_rewrite("runnerd.testing.suite")

from runnerd.testing.scheduler import Scheduler  # noqa: E402
from runnerd.testing.suite import DialectSuite  # noqa: E402

__all__ = ["DialectSuite", "Scheduler"]
