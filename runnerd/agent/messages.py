"""The messages that the daemon, the relay and the agent exchange, and their encoding as JSON.

The daemon writes one `Spec` for each allocation, and then orders: `Start`, `Stop`, `Leave`,
`Trial` and `Answer`. The agent writes a `Report` whenever its state changes.

Running agents outlive an upgrade of the daemon, so each version must read what the others write. A
reader ignores fields that it does not know, and a new field needs a default. The names of fields,
the values of the constants here and the names in `WIRE_NAMES` must never change.
"""

import binascii
import json
from typing import Any, Dict, List, NamedTuple, Optional, Type, TypeVar, Union

M = TypeVar("M")

FORMAT = 1
MAX_MESSAGE = 256 * 1024
MAX_FRAME = 16 * 1024 * 1024
MAX_DEPTH = 64
# In seconds. A runner that cannot connect retries every 30 s, so it gets three more attempts.
CONNECT_TIMEOUT = 105
ANSWER_TIMEOUT = 60  # for the daemon to say whether a fork's commit is approved
LONGEST_JOB = 5 * 86400  # GitHub ends a job after five days
# Starts each of the relay's lines, to tell them from what banners and login scripts print.
MARKER = b"@runnerd "

# An agent's states: it can take a runner, it has a runner, or it has given the hardware back.
READY, OCCUPIED, EXITED = "ready", "occupied", "exited"
# A runner's states.
STARTING, IDLE, BUSY, ENDED = "starting", "idle", "busy", "ended"
# What is at fault when an agent finds that it cannot use its GPUs.
GPUS_TAKEN, GPUS_UNFIT, HOST_UNFIT = "gpus taken", "gpus unfit", "host unfit"
# The outcomes of one test of a trial.
PASSED, DOUBTFUL, FAILED = "passed", "doubtful", "failed"

# What a test of a trial can be about.
TOPIC_IMAGE = "image"  # bash starts, in the pool's container if it has one
TOPIC_RUNNER = "runner"  # GitHub's runner starts
TOPIC_GPU = "gpu"
TOPIC_DISK = "disk"  # a job can write its files, and they can be removed
TOPIC_DIRECTORY = "directory"  # a defect that system/filesystems.py finds
TOPIC_NETWORK = "network"  # the node reaches GitHub
TOPIC_PROXY = "proxy"
TOPIC_CERTIFICATE = "certificate"
TOPIC_ISOLATION = "isolation"  # a job has the node's access to the network
TOPIC_HOOKS = "hooks"
TOPIC_NODES = "nodes"  # the allocation's other nodes can run the job's tasks
TOPIC_TUNNEL = "tunnel"  # the node reaches the backend's tunnel

# What can be wrong with a tunnel.
TUNNEL_DOWN, TUNNEL_PORT_TAKEN = "tunnel-down", "tunnel-port-taken"


class Gpu(NamedTuple):
    """A GPU or a MIG instance, under each of the names that it goes by."""

    id: str  # NVIDIA's UUID, or AMD's PCI address
    number: str  # its index in the vendor's tool; "0:1" is a MIG instance
    vendor: str  # "nvidia" or "amd"
    name: str  # the model
    selector: str  # what selects it in CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES
    device: str = ""  # AMD's render node
    position: str = ""  # its index in AMD's runtime, which is also the index that Slurm gives
    holder: str = ""  # who is using it, in words; empty if it is free
    fault: str = ""  # what is wrong with it, in words; empty if it is healthy


class Inventory(NamedTuple):
    """The GPUs of a machine, or why none was found, and its CPUs and memory."""

    gpus: List[Gpu]
    problem: str = ""
    cpus: int = 0
    memory_kib: int = 0


class Container(NamedTuple):
    """A pool's `container`, in which the runner runs, or its `job_containers`."""

    engine: str  # empty if the pool has no such table
    gpu: str  # "nv", "rocm", "rocm-devices", "none" or "auto"
    args: List[str]
    image: str = ""
    entrypoint: bool = False  # the image starts a runner of its own
    images: Dict[str, str] = {}  # from an image that a workflow names, to the one to use instead
    pull_args: List[str] = []
    pull_interval: float = 0
    writable: bool = False
    mount_args: List[int] = []  # the positions in `args` of mounts, whose variables a node expands
    mounts: List[str] = []  # the source paths of those mounts
    listed_mounts: int = 0  # how many of the first `args` and `mounts` are from the key `mounts`


class JobCache(NamedTuple):
    """A pool's `cache`."""

    max_gib: float = 0  # 0 if the pool has no cache
    dir: str = ""  # empty for the default


class Tunnel(NamedTuple):
    """A backend's `tunnel`."""

    hosts: List[str] = []  # GitHub's, written like `allow`; empty if there is no tunnel
    allow: List[str] = []
    address: str = ""


class TunnelSocket(NamedTuple):
    """The listening socket by which one tunnel is known."""

    node: str
    host: str  # the IP address that it listens on; empty for all
    port: int
    inode: int


class TunnelAccess(NamedTuple):
    """An allocation's right to use a tunnel. The relay writes it, and it never leaves work_dir."""

    socket: TunnelSocket
    addresses: List[str]  # the names and IP addresses at which a node may find the tunnel
    password: str
    tunnel: Tunnel
    backend: str
    lifetime: float  # from the agent's start, in case the agent is killed while no daemon runs
    revoked_port: int = 0  # if another program took this port, and so ended an earlier password


class SchedulerProfile(NamedTuple):
    """What an agent has to know about the batch scheduler that started it.

    Each `_variable` is the name of an environment variable that the scheduler sets, or empty if it
    has no such variable. `slurm/profile.py` is an example.
    """

    name: str = ""  # as users read it; if it is empty, the agent uses `schedulers.DEFAULT`
    node_variable: str = ""  # the node's name
    job_variable: str = ""  # the id of the scheduler's job
    node_count_variable: str = ""  # how many nodes the allocation has
    gpu_ids_variable: str = ""  # the granted GPUs' indices on the node, with commas between
    gpu_count_variable: str = ""  # how many GPUs were granted on this node
    gpu_shards_variable: str = ""  # how many shares of a GPU were granted on this node
    # A regular expression for the whole names of the variables that pass into a container. They
    # describe the allocation, and must hold no path or secret.
    container_variables: str = ""
    gpu_request_fix: str = ""  # the advice to give if too few GPUs were granted
    extension: str = ""  # a key in `schedulers.py`, if the scheduler needs code on the node
    # The scheduler counts a node's GPUs, but assigns none. So the agent chooses them, unless the
    # site has set a vendor's variable. See `gpus/choice.py`.
    only_counts_gpus: bool = False


class Spec(NamedTuple):
    """What an agent needs to know for the whole life of its allocation. Times are in seconds.

    Most fields are the pool's or the backend's config keys of the same name.
    """

    allocation: str
    scratch_dir: str
    ready_timeout: float
    idle_timeout: float
    job_timeout: float
    start_window: float  # for how long after its own start the agent may start runners
    env: Dict[str, str]
    container: Container
    job_containers: Container
    # With `backend`, `host` and `whole_host`, a daemon can rebuild a record that it has lost.
    backend: str = ""
    host: str = ""  # empty unless the daemon chose the machine
    whole_host: bool = False
    ca_file: str = ""
    gpus: int = 0  # how many GPUs the job must have
    lease: List[str] = []  # the ids of the GPUs; empty if a scheduler chooses them
    hide_gpus: bool = False  # hide the machine's GPUs from a job that has leased none
    probe_timeout: float = 30
    idle_gpu_mib: int = 512
    before: str = ""  # the pool's hooks
    after: str = ""
    hook_timeout: float = 300
    keep_failed_workspace: float = 0
    trial: bool = False  # the allocation is for `runnerd check --launch`, and starts no runner
    ignore_gpu_processes: List[str] = []
    private_paths: Dict[str, str] = {}  # the paths that no mount may expose, and what each holds
    scheduler: SchedulerProfile = SchedulerProfile()
    size: str = ""  # `Shape.size`, with which a daemon can rebuild a record that it has lost
    nodes: int = 1  # the most that the scheduler was asked for
    tasks: int = 1  # per node
    job_cache: JobCache = JobCache()
    tunnel: Tunnel = Tunnel()
    hold_failed_allocation: float = 0


class Setting(NamedTuple):
    """Where one runner works and with what: all it takes to serve its job and to clean up.

    The agent stores it in the mailbox. The container shims read it there, and so does the relay if
    it has to clean up after an agent that was killed.
    """

    spec: Spec
    runner: str  # its name, which is the allocation's name, a dot and a number
    directory: str  # holds the runner's root, its HOME and the agent's files for it
    gpus: List[Gpu]
    cache: str  # the directory of images and runner releases
    host_env: Dict[str, str]  # variables that a container engine needs, and that a job lacks
    hardware: Dict[str, str]  # variables that name the job's GPUs and describe its allocation
    # These two are set only for a runner without a container.
    slot: str = ""  # see job/slots.py; `directory` is this path, or a link to it
    tmp_dir: str = ""  # the job's TMPDIR
    other_nodes: List[str] = []  # the allocation's nodes, except for the agent's
    # These two are set only if the job can launch tasks in containers. Each node has its own.
    tasks_tmp_dir: str = ""  # holds their /tmp
    tasks_shm_dir: str = ""  # holds their /dev/shm


class Terms(NamedTuple):
    """What a job's own log says of its size, its wait and its re-runs. Times are in seconds."""

    cpus: int = 0  # asked for on each node; 0 if that was left to the backend
    memory_kib: int = 0
    sizable: List[str] = []  # the keys that a sized label may have
    largest: Dict[str, str] = {}  # by key, the label that asks for the most, if that is more
    reruns: int = 0  # the pool's rerun_preempted
    is_signal_a_loss: bool = False  # the daemon takes any signal to the agent for a shutdown
    queued: Dict[str, int] = {}  # by `job_key`, how long the jobs that may come have waited
    allocation_waited: float = 0  # in a scheduler's queue; 0 once the allocation has had a job


def job_key(run_id: int, name: str) -> str:
    """Name a job by what both GitHub's API and the runner's output tell of it, in a few bytes."""
    start = name.strip().partition("\n")[0][:80].strip()
    return "{}-{:x}".format(run_id, binascii.crc32(start.encode(errors="replace")))


class Start(NamedTuple):
    """An order to start a runner."""

    runner: str
    install: str  # the directory with the unpacked runner release
    credential: str  # a JIT config, or a registration token
    config_args: List[str]  # for config.sh; empty if the credential is a JIT config
    repositories: List[str]  # those whose jobs may run, as "owner/name" or "owner/*"
    refused_events: List[str]
    allow_forks: bool
    scope: str = ""  # the agent only reports it back
    reuse_timeout: float = 0  # how long to wait for another `Start` after this runner's job
    # `token_variable` and `variables` are for an image that starts its own runner.
    token_variable: str = ""
    variables: Dict[str, str] = {}
    finishing: List[str] = []  # runners whose jobs are over, so that their slots will soon be free
    connect_timeout: float = CONNECT_TIMEOUT  # counted from the runner's first failure to connect
    job_timeout: float = 0  # if its job has asked for less time than the spec's job_timeout
    # The pool has allow_forks = "approved". `allow_forks` is then False, so an older agent refuses.
    asks_about_forks: bool = False
    terms: Terms = Terms()


class Stop(NamedTuple):
    """An order to stop a runner. The agent ignores it if the runner has taken a job."""

    runner: str
    job_over: bool = False  # GitHub says that the job has ended, so stop the runner in any case
    cancelled: bool = False  # an operator has cancelled the job; `job_over` is then set too


class Answer(NamedTuple):
    """Whether the commit that a report asks about is approved."""

    runner: str
    commit: str
    is_approved: bool
    is_known: bool = True  # False if GitHub could not be asked


class Leave(NamedTuple):
    """An order to exit and give the hardware back. It is ignored while a runner runs."""

    reason: str


class Trial(NamedTuple):
    """An order to test whether a runner could work here, to report the verdicts, and to exit."""

    install: str  # empty for an image that starts its own runner
    urls: List[str]  # those that a runner must reach


class Verdict(NamedTuple):
    """The result of one test of a trial."""

    topic: str  # one of the TOPIC_ constants
    outcome: str  # PASSED, DOUBTFUL or FAILED
    text: str
    # As in `errors.RunnerdError`. Where `key` and `fix` are empty, the topic decides them.
    code: str = ""
    key: str = ""
    fix: str = ""


class Report(NamedTuple):
    """An agent's whole state, so that a reader needs only the newest report."""

    state: str  # READY, OCCUPIED or EXITED
    node: str
    arch: str
    reason: str = ""  # why the agent exited
    failed: bool = False  # it exited because something went wrong
    runner: str = ""  # the name of its present runner, or else of its last
    runner_state: str = ""  # STARTING, IDLE, BUSY or ENDED
    runner_reason: str = ""  # why the runner ends or, while it is starting, why it cannot connect
    took_job: bool = False
    cut_short: bool = False  # the agent was signalled to end before the job had a result
    retired: bool = False  # the runner finished its job and exited, so GitHub has removed it
    repository: str = ""  # of the job
    run_id: int = 0
    scope: str = ""
    version: str = ""  # of the runner
    interrupted: bool = False  # the agent exited because of a signal
    lasted: float = 0  # for how many seconds the agent ran; set when it exits
    job_lasted: float = 0
    blame: str = ""  # GPUS_TAKEN, GPUS_UNFIT or HOST_UNFIT, if the GPUs could not be used
    blamed_gpus: List[str] = []
    verdicts: List[Verdict] = []  # of a trial
    # If an error made the agent exit, `key`, `fix`, `code` and `problem` are its parts, as in
    # `errors.RunnerdError`, and `reason` is the problem and the fix together.
    key: str = ""
    fix: str = ""
    dismissed: bool = False  # the runner exited cleanly without a job, which is no failure
    code: str = ""
    problem: str = ""
    blamed_node: str = ""  # the node whose GPUs could not be used, if that is not `node`
    gpus: List[Gpu] = []  # only where another node answers the agent; see nodes/visit.py
    has_result: bool = False  # the runner has printed a result for its job, and may yet be exiting
    commit: str = ""  # the job's, if it comes from a fork and so needs approval
    is_asking: bool = False  # the job waits in its hook for an `Answer` about `commit`
    refused: bool = False  # the job was refused before any step, so it has not used the node
    result: str = ""  # the job's, such as "succeeded"; set once the runner has ended
    hold: float = 0  # for how many seconds in all the agent stays after the runner's failed job


Message = Union[
    Spec, Setting, Start, Stop, Answer, Leave, Trial, Report, Inventory, TunnelAccess, TunnelSocket
]
Order = Union[Start, Stop, Answer, Leave, Trial]

# What each message is called in its `kind` field. These stay even if a class is renamed.
WIRE_NAMES: Dict[type, str] = {
    Spec: "Spec",
    Setting: "Setting",
    Start: "Start",
    Stop: "Stop",
    Answer: "Answer",
    Leave: "Leave",
    Trial: "Trial",
    Report: "Report",
    Inventory: "Inventory",
    TunnelAccess: "TunnelAccess",
    TunnelSocket: "TunnelSocket",
}
_BY_WIRE_NAME = {name: kind for kind, name in WIRE_NAMES.items()}


def encode(message: Message) -> str:
    return json.dumps(dict(_to_json(message), format=FORMAT, kind=WIRE_NAMES[type(message)]))


def _to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _to_json(item) for name, item in value._asdict().items()}
    return [_to_json(item) for item in value] if isinstance(value, list) else value


def decode(text: str) -> Message:
    """Return the message in `text`. Raises ValueError for anything but a well-formed message."""
    fields = parse_object(text, MAX_MESSAGE)
    if fields.get("format") != FORMAT:
        raise ValueError("mailbox format {!r:.20} is not {}".format(fields.get("format"), FORMAT))
    kind = _BY_WIRE_NAME.get(str(fields.get("kind")))
    if kind is None:
        raise ValueError("unknown kind of message")
    message: Message = _from_json(kind, fields, WIRE_NAMES[kind])
    return message


def decode_as(kind: Type[M], text: str) -> M:
    """As `decode`, but a message of any other kind is a ValueError too."""
    message = decode(text)
    if not isinstance(message, kind):
        raise ValueError("the message is not a " + WIRE_NAMES[kind])
    return message


def _from_json(kind: Any, value: Any, name: str) -> Any:
    """Check a JSON value against the annotation `kind`, and convert it. `name` is for errors."""
    is_record = hasattr(kind, "_fields")
    expected = dict if is_record else getattr(kind, "__origin__", kind)
    fits = isinstance(value, (int, float) if expected is float else expected)
    if not fits:
        raise ValueError("{} has the wrong type".format(name))
    if is_record:
        missing = set(kind._fields) - set(value) - set(kind._field_defaults)
        if missing:
            raise ValueError("{} is missing".format(min(missing)))
        known = [field for field in kind._fields if field in value]
        return kind(**{f: _from_json(kind.__annotations__[f], value[f], f) for f in known})
    if isinstance(value, list):
        return [_from_json(kind.__args__[0], item, name) for item in value]
    # JSON can hold half a surrogate pair, which could be neither stored nor printed.
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def frame(fields: Dict[str, Any]) -> bytes:
    """Return one line of the protocol between the daemon and the relay."""
    return b"\n" + MARKER + json.dumps(fields).encode() + b"\n"


def unframe(line: bytes) -> Optional[Dict[str, Any]]:
    """Return the fields of the frame on this line, or None if the line is not a frame."""
    if not line.startswith(MARKER):
        return None
    return parse_object(line[len(MARKER) :].decode(), MAX_FRAME)


def parse_object(text: str, limit: int) -> Dict[str, Any]:
    """Parse a JSON object that is not trusted. Raises ValueError if it is too long or too deep."""
    if len(text) > limit:
        raise ValueError("longer than {} bytes".format(limit))
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    level: List[Any] = [value]
    for _ in range(MAX_DEPTH):
        items = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in items if isinstance(item, (dict, list))]
        if not level:
            return value
    raise ValueError("nested too deeply")
