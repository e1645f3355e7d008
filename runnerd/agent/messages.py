"""What daemon, relay and agent say to each other.

Running agents outlive an upgrade of the daemon. So a reader ignores fields that it does not
know, and a field added to a format needs a default.
"""

import json
from typing import Any, Dict, List, NamedTuple, Optional, Union

FORMAT = 1
MAX_MESSAGE = 256 * 1024
MAX_FRAME = 16 * 1024 * 1024
# Sets a frame apart from whatever banners and login scripts print.
MARKER = b"@runnerd "

READY, OCCUPIED, EXITED = "ready", "occupied", "exited"
STARTING, IDLE, BUSY, ENDED = "starting", "idle", "busy", "ended"


class Spec(NamedTuple):
    """An allocation's standing orders."""

    allocation: str
    scratch_dir: str
    ready_timeout: float
    idle_timeout: float
    job_timeout: float
    start_window: float
    env: Dict[str, str]
    engine: str  # empty for no container
    image: str
    gpu: str
    engine_args: List[str]


class Start(NamedTuple):
    runner: str
    install: str
    credential: str
    config_args: List[str]  # for config.sh; empty if the credential is a JIT config
    repositories: List[str]
    refused_events: List[str]
    allow_forks: bool


class Stop(NamedTuple):
    runner: str


class Report(NamedTuple):
    """All that an agent knows, so that the newest report is the only one needed."""

    state: str
    node: str
    arch: str
    reason: str = ""
    failed: bool = False
    runner: str = ""
    runner_state: str = ""
    runner_reason: str = ""
    took_job: bool = False
    repository: str = ""
    run_id: int = 0


Message = Union[Spec, Start, Stop, Report]
_KINDS: Dict[str, Any] = {"Spec": Spec, "Start": Start, "Stop": Stop, "Report": Report}


def encode(message: Message) -> str:
    return json.dumps(dict(message._asdict(), format=FORMAT, kind=type(message).__name__))


def decode(text: str) -> Message:
    """Raises ValueError for anything but a well-formed message."""
    fields = parse_object(text, MAX_MESSAGE)
    if fields.get("format") != FORMAT:
        raise ValueError("mailbox format {!r:.20} is not {}".format(fields.get("format"), FORMAT))
    kind = _KINDS.get(str(fields.get("kind")))
    if kind is None:
        raise ValueError("unknown kind of message")
    known = {}
    for name, annotation in kind.__annotations__.items():
        if name in fields:
            expected = getattr(annotation, "__origin__", annotation)
            if not isinstance(fields[name], (int, float) if expected is float else expected):
                raise ValueError("{} has the wrong type".format(name))
            known[name] = fields[name]
        elif name not in kind._field_defaults:
            raise ValueError("{} is missing".format(name))
    message: Message = kind(**known)
    return message


def frame(fields: Dict[str, Any]) -> bytes:
    return b"\n" + MARKER + json.dumps(fields).encode() + b"\n"


def unframe(line: bytes) -> Optional[Dict[str, Any]]:
    """The frame on this line, or None if the line is something else."""
    if not line.startswith(MARKER):
        return None
    return parse_object(line[len(MARKER) :].decode(), MAX_FRAME)


def parse_object(text: str, limit: int) -> Dict[str, Any]:
    if len(text) > limit:
        raise ValueError("longer than {} bytes".format(limit))
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value
