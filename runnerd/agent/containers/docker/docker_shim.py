"""The `docker` command that a job finds first on its PATH. It adjusts and runs the real one.

It gives each new container the job's GPUs and our label, and shows the job only its own containers.
That prevents accidents, but it is no security boundary: whoever can reach the engine can go round
it.
"""

import contextlib
import os
import re
import sys
from typing import Dict, Iterator, List, Sequence, Tuple

from ... import messages
from ...caches import environment as cache_environment
from ...errors import NodeError
from ...gpus import gpu_selection, vendors
from ...job import certificates
from .. import shims, used_images
from ..docker_options import GLOBAL_SWITCHES, GPU_DEVICE, RUN_SWITCHES, Option, parse, words
from . import compose, docker_cli, job_container, podman_health

_GPU_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", *vendors.BY_INDEX)
# These commands get a filter for our label. Otherwise they would show or remove other people's
# things, as in `docker stop $(docker ps -q)`.
_FILTERED = ["ps", "container ls", "container list", "container ps", "network ls", "volume ls"]
_FILTERED += [kind + " prune" for kind in ("container", "image", "network", "system", "volume")]
_INTERRUPTING = ("kill", "pause", "restart", "rm", "stop")
_ALL = re.compile(r"--all$|-[fiv]*a[fiv]*$")  # Podman only
_MOUNT_TARGETS = {
    "--volume": re.compile(r"^[^:]*:([^:]+)"),
    "--mount": re.compile(r"(?:^|,)(?:target|dst|destination)=([^,]+)"),
}
_SOCKET = "/var/run/docker.sock"
_EXEC_SWITCHES = RUN_SWITCHES | {"-l", "--latest", "--no-session"}
_CREATING = ("run", "create", "container run", "container create")


def _split(args: List[str]) -> Tuple[List[Option], List[str], List[str]]:
    """Return the engine's own options, the one or two words of the command, and its arguments."""
    options, rest = parse(args, GLOBAL_SWITCHES)
    nested = rest[:1] in (["container"], ["image"], ["network"], ["system"], ["volume"])
    length = 2 if nested else 1
    return options, rest[:length], rest[length:]


def rewrite(args: List[str], setting: messages.Setting, defaults: Sequence[str] = ()) -> List[str]:
    """Return the arguments for the real engine. `defaults` are options for a new container."""
    options, verb, rest = _split(args)
    name = " ".join(verb)
    if name in _CREATING:
        rest = _new_container(rest, setting, list(defaults))
    elif name in ("exec", "container exec"):
        rest = _new_process(rest, setting)
    elif _reaches_all_containers(name, rest):
        raise NodeError(
            "that command would reach other jobs' containers",
            code="command-refused",
            fix="name this job's own, as in $(docker ps -aq)",
        )
    elif name in ("network create", "volume create"):
        rest = ["--label=" + docker_cli.label(setting), *rest]
    elif name in _FILTERED:
        rest = ["--filter=label=" + docker_cli.label(setting), *rest]
    elif name in ("pull", "image pull") and rest[-1:]:
        pulled_ahead = setting.spec.job_containers.images.get(rest[-1])
        if pulled_ahead:  # perhaps with the account's credentials, so a pull by the job could fail
            verb, rest = ["image", "inspect"], ["--format={{.Id}}", pulled_ahead]
    elif name == "version" and setting.spec.job_containers.engine == "podman":
        rest = [word.replace(".Server.", ".Client.") for word in rest]  # it has no server
    return words(options) + verb + rest


def _reaches_all_containers(command: str, args: List[str]) -> bool:
    """Return whether a command would stop or remove every container of the account."""
    is_interrupting = command.split(" ")[-1] in _INTERRUPTING
    return command == "system reset" or (is_interrupting and any(map(_ALL.match, args)))


def _new_container(args: List[str], setting: messages.Setting, defaults: List[str]) -> List[str]:
    """Rewrite the arguments of `run` or `create`."""
    containers = setting.spec.job_containers
    options, rest = parse(args, RUN_SWITCHES)
    if not rest:
        return args
    pool_options = parse(containers.args, RUN_SWITCHES)[0]
    if any(option.name == "--network" for option in pool_options):
        options = [o for o in options if o.name not in ("--network", "--network-alias")]
    # The engine would refuse two mounts with one target.
    taken = set(map(_mount_target, pool_options)) - {""}
    options = [option for option in options if _mount_target(option) not in taken]
    fewer_gpus = _chosen_gpus(options, setting)
    # The pool's variables are passed by name, as `--env=NAME`. A proxy's address may hold a
    # password, and anyone on the node can read a command line.
    env = shims.job_environment(setting)
    spelt_out = {Option("--env", "{}={}".format(*pair)) for pair in env.items()}
    options = [o for o in options if not _is_replaced(o) and o not in spelt_out]
    # Podman itself runs with the account's HOME and PATH, so `--env=HOME` would pass the wrong one.
    # Spell out the job's value for such variables.
    by_name = {Option("--env", n): n for n in setting.host_env if n in os.environ}
    options = [
        Option("--env", "{}={}".format(by_name[o], os.environ[by_name[o]])) if o in by_name else o
        for o in options
    ]
    for option in options:
        source = (option.value or "").split(":")[0]
        # Docker would create a missing source as root's, and Podman would fail.
        inside = source.startswith(setting.directory + "/")
        if option.name == "--volume" and inside and not os.path.lexists(source):
            os.makedirs(source, exist_ok=True)
    image = containers.images.get(rest[0], rest[0])
    used_images.note_image(setting, image)

    first = ["--env=" + name for name in sorted(env)]  # the workflow's own come later, and win
    first += ["--env={}={}".format(*pair) for pair in cache_environment.everywhere(setting).items()]
    first += ["--volume=" + bind for bind in cache_environment.binds(setting)]
    if setting.spec.ca_file:
        first.append(
            "--volume={}:{}:ro".format(certificates.bundle(setting), certificates.BUNDLE_INSIDE)
        )
        first += [
            "--env={}={}".format(n, certificates.BUNDLE_INSIDE) for n in certificates.CA_VARIABLES
        ]
    own = docker_cli.with_defaults(defaults, words(options), containers.args)
    last = docker_cli.with_gpus(own, containers, setting) + fewer_gpus
    return [*first, *last, "--label=" + docker_cli.label(setting), image, *rest[1:]]


def _mount_target(option: Option) -> str:
    """Return the path in the container at which an option mounts something, or ""."""
    pattern = _MOUNT_TARGETS.get(option.name)
    found = pattern.search(option.value or "") if pattern else None
    return os.path.normpath(found.group(1)) if found else ""


def _new_process(args: List[str], setting: messages.Setting) -> List[str]:
    """Rewrite the arguments of `exec`.

    The indices in a step's GPU variables count the job's GPUs, even if its container has all of the
    node's.
    """
    options, rest = parse(args, _EXEC_SWITCHES)
    wanted, leased = _wanted_gpus(options), _leased_gpus(setting)
    if not wanted:
        return args
    for name, value in wanted.items():
        if value and setting.hardware.get(name) == value:
            wanted[name] = leased[name]
    chosen = {name: "" for name in wanted if not leased[name]}
    chosen.update(gpu_selection.for_step(wanted, {n: v for n, v in leased.items() if v}))
    others = [option for option in options if not _wanted_gpus([option])]
    return [*words(others), *("--env={}={}".format(*pair) for pair in chosen.items()), *rest]


def _chosen_gpus(options: List[Option], setting: messages.Setting) -> List[str]:
    """Return options for the variables with which a workflow chooses among its job's GPUs."""
    # The runner's own values count the node's GPUs, and mean all of the job's.
    wanted = {n: v for n, v in _wanted_gpus(options).items() if setting.hardware.get(n) != v}
    leased = _leased_gpus(setting)
    set_in_job = {*setting.hardware, *(vendors.VARIABLES.get(gpu.vendor) for gpu in setting.gpus)}
    for name in sorted(set(wanted) - set_in_job):
        if leased[name] and not wanted[name]:  # most likely from `-e NAME=$NAME`
            del wanted[name]
            notice = "runnerd: ignoring the empty {}; to hide the job's GPUs, set it to -1"
            print(notice.format(name), file=sys.stderr)
    chosen = gpu_selection.for_container(wanted, leased)
    return ["--env={}={}".format(*pair) for pair in chosen.items()]


def _wanted_gpus(options: List[Option]) -> Dict[str, str]:
    """Return the GPU variables that these options set."""
    wanted = {}
    for option in options:
        name, equals, value = (option.value or "").partition("=")
        if option.name == "--env" and name in vendors.BY_INDEX and (equals or name in os.environ):
            wanted[name] = value if equals else os.environ[name]
    return wanted


def _leased_gpus(setting: messages.Setting) -> Dict[str, str]:
    """Return the value with which each GPU variable names all the job's GPUs in a container."""
    leased = dict.fromkeys(vendors.BY_INDEX, ",".join(map(str, range(len(setting.gpus)))))
    return dict(leased, **docker_cli.gpu_variables(setting.spec.job_containers, setting))


def _is_replaced(option: Option) -> bool:
    """Return whether an option is dropped: it chooses GPUs, or mounts Docker's socket."""
    value = option.value or ""
    return (
        option.name == "--gpus"
        or (option.name == "--device" and bool(GPU_DEVICE.match(value)))
        or (option.name == "--env" and value.partition("=")[0] in _GPU_VARIABLES)
        # The runner adds this, which would make the job root on the host.
        or (option.name == "--volume" and value.split(":")[0] == _SOCKET)
    )


def _environment(setting: messages.Setting) -> Dict[str, str]:
    """Return the environment for the real engine."""
    env = dict(shims.job_environment(setting), **os.environ)
    if setting.spec.job_containers.engine == "podman":
        env.update(setting.host_env)  # its images are under the real home
    return env


def _prepare(program: str, args: List[str], setting: messages.Setting) -> List[str]:
    """Reserve a Compose project, or run Podman's health checks. Returns the arguments to use."""
    engine = setting.spec.job_containers.engine
    if os.path.basename(program) == shims.COMPOSE:
        return compose.claim([program], engine, args, setting)
    options, verb, rest = _split(args)
    if verb == ["compose"]:
        start = words(options) + verb
        return start + compose.claim([program, *start], engine, rest, setting)
    if engine == "podman" and verb[-1:] == ["inspect"]:
        answer = podman_health.before_inspect(program, rest)
        if answer:
            print(answer)
            sys.exit(0)
    return args


@contextlib.contextmanager
def _calling_the_engine(setting: messages.Setting) -> Iterator[None]:
    """Within this block, commands that we run find the real engine, and not this shim."""
    before = dict(os.environ)
    os.environ.update(_environment(setting), PATH=setting.host_env.get("PATH", os.defpath))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def main(setting_path: str, engine: str, *args: str) -> None:
    """Be the shim. `engine` is the path of the real program: Docker, Podman or docker-compose."""
    setting = shims.load(setting_path)
    defaults = []
    try:
        with _calling_the_engine(setting):
            argv = _prepare(engine, list(args), setting)
            if " ".join(_split(argv)[1]) in _CREATING:
                defaults = docker_cli.node_options(setting.spec.job_containers.engine, setting)
        if os.path.basename(engine) != shims.COMPOSE:
            is_from_runner = job_container.is_called_by_runner()
            if is_from_runner and job_container.must_stay(argv, setting):
                return
            if is_from_runner:
                argv = job_container.with_kept_tmp(argv, setting)
            argv = rewrite(argv, setting, defaults)
            if is_from_runner and argv[:1] == ["exec"]:
                job_container.note_step(*parse(argv[1:], _EXEC_SWITCHES), setting)
    except OSError as error:
        sys.exit("runnerd: {}".format(error))
    shims.become([engine, *argv], _environment(setting))
