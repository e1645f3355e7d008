"""The trial of `runnerd check --launch`: testing on a node whether a runner could work there.

A bash script runs where the runner would, in the same container and with the same variables. It
tries the runner's program, the GPUs, the disk and the network. No runner is registered.
"""

import contextlib
import os
import select
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Dict, Iterator, List, Tuple

from . import messages, schedulers
from .gpus.vendors import DRIVER_DEVICES
from .job import cleanup, launch
from .mailbox import Mailbox
from .messages import DOUBTFUL, FAILED, PASSED, Verdict
from .scheduler import TaskLauncher
from .system import commands, connectivity, filesystems, processes

_START_TIMEOUT = 600  # an engine may have to unpack the image first
_STEP_TIMEOUT = 60
_LITTLE_SPACE = 2 << 30
_MAX_OUTPUT = 1 << 20
_NO_ANSWER = "no answer in time"
_DIRECTORY_KEYS = {
    filesystems.WORKSPACE: "backend.scratch_dir",
    filesystems.INSTALL: "backend.runner_dir",
}
_Answers = Dict[str, Tuple[bool, str]]  # by a test's name: whether it passed, and what it printed

# These use only bash, as an image need have no more. Each test prints: @trial NAME STATUS OUTPUT
_FUNCTIONS = r"""
try() {
    local name=$1 output status; shift
    output=$("$@" 2>&1); status=$?
    printf '\n@trial %s %s %s\n' "$name" "$status" "${output//$'\n'/; }"
}
disk() {
    for d in "$PWD" "$HOME" "${TMPDIR:-/tmp}"; do printf '%1048576s' >"$d/.trial" || return; done
}
has() { for path; do [[ -e $path ]] && return; done; }
nvidia() { if type -P nvidia-smi >/dev/null; then nvidia-smi -L; else has "$1"; fi; }
amd() { [[ -r $1 && -w $1 ]]; }
openssl() {
    for version in 3 1.1 1.0.2 1.0.0 10; do  # the loader knows best where to look
        said=$(LD_PRELOAD=libssl.so.$version "$BASH" -c : 2>&1) && [[ $said != *libssl* ]] && return
    done
}
connect() { exec 3<>"/dev/tcp/$1/$2"; }
try bash true
try authorities has "$SSL_CERT_FILE" /etc/ssl/certs/* /etc/pki/tls/certs/* /etc/ssl/ca-bundle.pem
"""


def run(
    setting: messages.Setting,
    order: messages.Trial,
    mailbox: Mailbox,
    interrupted: Callable[[], bool],
) -> List[Verdict]:
    """Run the tests, with the pool's hooks around them as for a job, and return the verdicts."""
    spec = setting.spec
    launch.prepare(setting, mailbox)

    threads = ThreadPoolExecutor(8)
    requests = [
        threads.submit(connectivity.attempt, url, spec.env, spec.ca_file) for url in order.urls
    ]
    tasks = TaskLauncher()
    if setting.other_nodes:
        setting_path = mailbox.setting_path(setting.runner)
        tasks = schedulers.for_spec(spec).task_launcher(setting, setting_path)
        tasks.trust_job()
    answers, other_output = _run_script(setting, order, tasks, interrupted)
    tasks.close()
    verdicts = []
    if not interrupted():
        verdicts = _directory_verdicts(setting, order)
        # With a defect in a directory the runner cannot start, which is no fault of the image.
        skipped = (messages.TOPIC_IMAGE, messages.TOPIC_RUNNER) if verdicts else ()
        found = _script_verdicts(setting, order, answers, other_output)
        verdicts += [verdict for verdict in found if verdict.topic not in skipped]
        if tasks.trial_command and "bash" in answers:
            verdicts.append(_tasks_verdict(*answers.get("tasks", (False, _NO_ANSWER))))
        verdicts += _network_verdicts(order, [request.result() for request in requests], answers)
    threads.shutdown(wait=False)

    outcome = cleanup.after_runner(setting, mailbox, processes.descendants)
    if outcome.hook_failure:
        verdicts.append(Verdict(messages.TOPIC_HOOKS, FAILED, outcome.hook_failure))
    return verdicts + [Verdict(messages.TOPIC_DISK, FAILED, text) for text in outcome.leftovers]


def of_other_nodes(reports: List[messages.Report]) -> List[Verdict]:
    """Return a verdict for each other node. All have passed their check, or there is no trial."""
    verdicts = []
    for report in reports:
        gpus = ", ".join(map(_gpu_title, report.gpus))
        text = "node {} is ready too{}".format(report.node, ", with " + gpus if gpus else "")
        verdicts.append(Verdict(messages.TOPIC_NODES, PASSED, text))
    return verdicts


def _tasks_verdict(passed: bool, output: str) -> Verdict:
    if passed:
        return Verdict(messages.TOPIC_NODES, PASSED, "a job starts its image on every node")
    text = "a job cannot start its image on every node: " + output
    return Verdict(messages.TOPIC_NODES, FAILED, text)


def _directory_verdicts(setting: messages.Setting, order: messages.Trial) -> List[Verdict]:
    """Return a failure for each defect of the directories in which a runner would work."""
    spec = setting.spec
    docker = "docker" in (spec.container.engine, spec.job_containers.engine)
    found = filesystems.defects(
        spec.scratch_dir, order.install, bool(spec.container.engine), docker
    )
    return [
        Verdict(messages.TOPIC_DIRECTORY, FAILED, text, code=kind, key=_DIRECTORY_KEYS[use])
        for use, kind, text in found
    ]


def _script(setting: messages.Setting, order: messages.Trial, tasks: TaskLauncher) -> str:
    """Return the script of tests. Each test is a name, and then a command."""
    tests = [["disk", "disk"]] if order.install else []
    if order.install:
        tests.append(["runner", "bin/Runner.Listener", "--version"])
        tests.append(["openssl", "openssl"])  # the runner loads it only once it needs it
    if setting.gpus:
        vendor = setting.gpus[0].vendor
        tests.append(["gpu", vendor, DRIVER_DEVICES[vendor]])
    if tasks.trial_command:
        tests.append(["tasks", *tasks.trial_command])
    with contextlib.suppress(connectivity.BadProxy):  # the request from the node reports that
        host, port = connectivity.first_hop(order.urls[0], setting.spec.env)
        tests.append(["connect", "connect", host, str(port)])  # last, as a firewall makes it hang
    calls = "".join("try {}\n".format(commands.shell_line(test)) for test in tests)
    return tasks.script + _FUNCTIONS + calls


def _run_script(
    setting: messages.Setting,
    order: messages.Trial,
    tasks: TaskLauncher,
    interrupted: Callable[[], bool],
) -> Tuple[_Answers, str]:
    """Run the tests. Returns their answers, and the last lines of whatever else was printed."""
    child = launch.start_script(setting, order.install, _script(setting, order, tasks))
    assert child.stdout
    printing, output = child.stdout.fileno(), b""
    deadline = time.monotonic() + _START_TIMEOUT
    with child.stdout:
        while time.monotonic() < deadline and not interrupted() and len(output) < _MAX_OUTPUT:
            exit_codes = processes.reap()
            tasks.serve(exit_codes)
            child.returncode = exit_codes.get(child.pid, child.returncode)
            if printing in select.select([printing, *tasks.descriptors()], [], [], 0.1)[0]:
                data = os.read(printing, 65536)
                if not data:
                    break
                output += data
                if b"@trial " in data:
                    deadline = time.monotonic() + _STEP_TIMEOUT
            elif child.returncode is not None:
                break
    answers, other_output = {}, []
    for line in output.decode(errors="replace").splitlines():
        words = line.split(" ", 3)
        if words[0] == "@trial" and len(words) == 4:
            answers[words[1]] = (words[2] == "0", words[3][-400:])
        else:
            other_output.append(line)
    return answers, commands.last_lines("\n".join(other_output))


def _script_verdicts(
    setting: messages.Setting, order: messages.Trial, answers: _Answers, other_output: str
) -> Iterator[Verdict]:
    """Judge the runner, the GPUs and the disk from the script's answers."""
    unanswered = (False, other_output or _NO_ANSWER)
    if "bash" not in answers:
        yield Verdict(messages.TOPIC_IMAGE, FAILED, "bash does not start: " + unanswered[1])
        return
    if order.install:
        has_openssl = answers.get("openssl", unanswered)[0]
        yield _runner_verdict(setting, has_openssl, *answers.get("runner", unanswered))
    else:
        text = "the image starts; its own runner needs a job to be tested"
        yield Verdict(messages.TOPIC_IMAGE, PASSED, text)
    if setting.gpus:
        yield _gpu_verdict(setting, *answers.get("gpu", unanswered))
    passed, output = answers.get("disk", unanswered) if order.install else (True, "")
    yield _disk_verdict(setting, passed, output)


def _runner_verdict(
    setting: messages.Setting, has_openssl: bool, passed: bool, output: str
) -> Verdict:
    where = " in the image" if setting.spec.container.engine else ""
    if not passed:
        text = "the runner does not start{}: {}".format(where, output)
        return Verdict(messages.TOPIC_RUNNER, FAILED, text)
    if not has_openssl:
        return Verdict(messages.TOPIC_RUNNER, FAILED, "the runner finds no libssl" + where)
    return Verdict(messages.TOPIC_RUNNER, PASSED, "runner {} starts{}".format(output, where))


def _gpu_verdict(setting: messages.Setting, passed: bool, output: str) -> Verdict:
    names = ", ".join(map(_gpu_title, setting.gpus))
    device = DRIVER_DEVICES[setting.gpus[0].vendor]
    if passed:
        return Verdict(messages.TOPIC_GPU, PASSED, "a job sees " + names)
    if not output and not os.path.exists(device):
        text = "it got {}, but the node has no {}".format(names, device)
        return Verdict(messages.TOPIC_GPU, DOUBTFUL, text)
    text = "a job cannot use {}: {}".format(names, output or "no " + device)
    return Verdict(messages.TOPIC_GPU, FAILED, text)


def _gpu_title(gpu: messages.Gpu) -> str:
    return "GPU {} ({})".format(gpu.number, gpu.name) if gpu.name else "GPU " + gpu.number


def _disk_verdict(setting: messages.Setting, passed: bool, output: str) -> Verdict:
    if not passed:
        return Verdict(messages.TOPIC_DISK, FAILED, "a job cannot write its files: " + output)
    free = shutil.disk_usage(setting.directory).free
    text = "a job has {:.1f} GiB of free disk".format(free / (1 << 30))
    if filesystems.filesystem_type(setting.directory) == "tmpfs":
        text += ", which is in the node's memory"
    return Verdict(messages.TOPIC_DISK, PASSED if free >= _LITTLE_SPACE else DOUBTFUL, text)


def _network_verdicts(
    order: messages.Trial, from_node: List[Verdict], answers: _Answers
) -> List[Verdict]:
    """Judge whether a job can reach GitHub.

    Bash cannot speak TLS. So the agent has made real requests, whose results are `from_node`, and
    the script has only opened a connection from where the job would run.
    """
    failures = [verdict for verdict in from_node if verdict.outcome == FAILED]
    if failures or "bash" not in answers:
        return failures[:1] if len(failures) == len(from_node) else failures
    passed, output = answers.get("connect", (False, _NO_ANSWER))
    if not passed:
        cause = output.rpartition(": ")[2]  # bash puts the script's name and line before it
        text = "the node reaches GitHub, but a job cannot: " + cause
        return [Verdict(messages.TOPIC_ISOLATION, FAILED, text)]
    if order.urls[0].startswith("https:") and not answers.get("authorities", (True, ""))[0]:
        text = "a job finds no CA certificates in /etc/ssl"
        return [Verdict(messages.TOPIC_CERTIFICATE, FAILED, text)]
    doubts = [verdict for verdict in from_node if verdict.outcome == DOUBTFUL]
    success = Verdict(messages.TOPIC_NETWORK, PASSED, "a job reaches " + from_node[0].text)
    return doubts[:1] or [success]
