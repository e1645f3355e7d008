"""Keeping an agent's report up to date, and writing it to the mailbox when it has changed."""

import time
from typing import List, Optional

from . import errors, messages
from .gpus.fitness import Unfit
from .job.runner import Runner
from .mailbox import Mailbox

_RETRY_INTERVAL = 0.2


class Reporter:
    """The `note_` methods change `report`, and `send` writes it."""

    def __init__(self, mailbox: Mailbox, node: str, arch: str) -> None:
        self.report = messages.Report(messages.READY, node, arch)
        self._mailbox = mailbox
        self._began = time.monotonic()
        self._sent: Optional[messages.Report] = None
        self._retry_at = 0.0

    def note_ready(self) -> None:
        self.report = self.report._replace(state=messages.READY)

    def note_runner(self, runner: Runner, dismissed: bool) -> None:
        self.report = self.report._replace(
            state=messages.OCCUPIED,
            runner=runner.name,
            runner_state=messages.ENDED if runner.hold else runner.state,
            runner_reason=runner.reason or runner.connect_error,
            scope=runner.scope,
            version=runner.version,
            took_job=runner.took_job,
            has_result=runner.has_result,
            result=runner.result,
            retired=runner.retired,
            dismissed=dismissed,
            cut_short=runner.cut_short,
            job_lasted=runner.job_lasted,
            repository=runner.job.repository if runner.job else "",
            run_id=runner.job.run_id if runner.job else 0,
            commit=runner.job.commit if runner.job else "",
            is_asking=runner.is_asking,
            refused=runner.is_refused,
            hold=runner.hold,
        )

    def note_never_started(self, runner: str) -> None:
        self.report = self.report._replace(
            runner=runner,
            runner_state=messages.ENDED,
            runner_reason="never started",
            took_job=False,
            has_result=False,
            result="",
            retired=False,
            dismissed=False,
            repository="",
            run_id=0,
            commit="",
            refused=False,
        )

    def note_verdicts(self, verdicts: List[messages.Verdict]) -> None:
        self.report = self.report._replace(verdicts=verdicts)

    def note_exit(self, reason: str, code: str, failed: bool, interrupted: bool) -> None:
        self.report = self.report._replace(
            state=messages.EXITED,
            reason=reason,
            code=code,
            failed=failed,
            interrupted=interrupted,
            lasted=time.monotonic() - self._began,
        )

    def note_unfit(self, error: Unfit, interrupted: bool) -> None:
        """Note an exit because of the GPUs. That somebody else is using them is no failure."""
        self.note_exit(str(error), error.code, error.blame != messages.GPUS_TAKEN, interrupted)
        self.report = self.report._replace(
            blame=error.blame, blamed_gpus=error.ids, blamed_node=error.node
        )

    def note_error(self, cause: Exception, interrupted: bool) -> None:
        """Note an exit because of any other error."""
        error, where = errors.as_runnerd_error(cause), "on {}: ".format(self.report.node)
        self.note_exit(where + str(error), error.code, True, interrupted)
        self.report = self.report._replace(
            problem=where + error.problem, key=error.key, fix=error.fix
        )

    def send(self) -> None:
        """Write the report if it has changed. If that fails, a later call tries again."""
        is_last = self.report.state == messages.EXITED
        if self.report != self._sent and (is_last or time.monotonic() >= self._retry_at):
            try:
                self._mailbox.put_report(self.report)
                self._sent = self.report
            except OSError:  # as on a full disk
                self._retry_at = time.monotonic() + _RETRY_INTERVAL

    def send_again(self) -> None:
        """Make the next `send` write the report even if it has not changed."""
        self._sent = None
