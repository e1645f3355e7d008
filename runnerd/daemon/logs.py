"""Logs on stderr: for people, or as JSON lines."""

import contextlib
import logging
import os
import sys
import warnings

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from runnerd.text import printable


class _Stderr:
    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop what is being logged
            os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = msg


def configure(level: str = "info", as_json: bool = False) -> None:
    shared: list[Processor] = [structlog.processors.add_log_level]
    if as_json:
        shared.append(structlog.processors.TimeStamper(fmt="iso"))
    elif "JOURNAL_STREAM" not in os.environ or sys.stderr.isatty():  # the journal has its own
        shared.append(structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S", utc=False))

    # Plain tracebacks, since Rich's would show local variables, and so credentials.
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
        exception_formatter=structlog.dev.plain_traceback,
        pad_level=False,
        sort_keys=False,
    )
    render: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if as_json
        else [_escape, console]
    )
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelName(level.upper())),
        logger_factory=lambda *_: _Stderr(),
    )

    # Libraries stay at WARNING whatever the level: their debug output can hold credentials.
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    warnings.filterwarnings("ignore", module="asyncssh")  # its ciphers are not the user's to mend
    # These warn of ticks missed while suspended, and of any port scanner's bad request.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_bad_request)


def _escape(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) else v for key, v in event.items()}


def _is_not_a_bad_request(record: logging.LogRecord) -> bool:
    kind = record.exc_info[0] if record.exc_info else None
    return kind is None or kind.__module__ != "aiohttp.http_exceptions"
