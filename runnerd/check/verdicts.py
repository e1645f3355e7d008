"""Turning what happened in a trial into findings, each with its key and its fix.

In each function, `name` is that of the trial's pool.
"""

from collections.abc import Iterator

from runnerd.agent import messages
from runnerd.backends.checks import checks_of
from runnerd.backends.protocol import Rejected
from runnerd.check import directories, keys
from runnerd.config.github import GitHub
from runnerd.config.settings import Config
from runnerd.link.bootstrap import prologue_failed
from runnerd.model import Fault, Sighting
from runnerd.model.errors import RunnerdError
from runnerd.model.findings import Finding, failure, from_error, ok, skipped, warning

# What a runner of github.com calls beside the API: for jobs, their logs, and actions.
_SERVICES = (
    "https://broker.actions.githubusercontent.com",
    "https://results-receiver.actions.githubusercontent.com",
    "https://codeload.github.com",
)
# The key and the fix, for the topics where those are the same in every pool.
_ADVICE = {
    messages.TOPIC_NETWORK: (
        "pool.proxy",
        "set proxy to one that the nodes can use; ask your site for its address",
    ),
    messages.TOPIC_PROXY: ("pool.proxy", "try the proxy with a job, or use an http:// proxy"),
    messages.TOPIC_ISOLATION: ("pool.container.args", "give the container a network"),
    messages.TOPIC_CERTIFICATE: (
        "pool.ca_file",
        "set ca_file to a file with the site's CA certificates",
    ),
    messages.TOPIC_HOOKS: ("pool.hooks", "correct the hook"),
    messages.TOPIC_NODES: (
        "pool.container",
        "make sure that its engine works on every node, and that they all have its mounts",
    ),
}


def urls(github: GitHub) -> list[str]:
    """Return the addresses that a runner must reach, which a trial's agent tests."""
    found = [github.url]
    if not github.api_url.startswith(github.url):
        found.append(github.api_url)
    if github.url == "https://github.com":
        found += _SERVICES
    return found


def of_report(config: Config, name: str, report: messages.Report) -> list[Finding]:
    """Return the findings for the last report of a trial's agent. Defects of directories lead."""
    defects, others = [], []
    for verdict in report.verdicts:
        if defect := directories.of_verdict(config, name, verdict):
            defects.append(defect)
        else:
            others.append(_of_verdict(config, name, verdict))
    if report.blame:
        return [*defects, _of_unusable_gpus(config, name, report)]
    if not report.verdicts:  # the agent exited before it had tested anything
        problem = report.problem or report.reason
        error = RunnerdError(problem, code=report.code, key=report.key, fix=report.fix)
        return [of_error(config, name, error)]
    return defects + others


def untested(config: Config, name: str) -> Iterator[Finding]:
    """Yield what a trial that passed could be taken to prove, but does not."""
    pool = config.pools[name]
    if pool.job_containers:
        text = "no job's container was started, and no GPU was tested in one"
        key = f"pools.{name}.job_containers"
        yield skipped(key, text, "try it with a job", "job-containers-untested")
    yield from checks_of(config, pool.backend, machines={}).untested(name)


def of_error(config: Config, name: str, text: RunnerdError | str) -> Finding:
    """Return the failure for an error that ended a trial, or for a bare message."""
    error = RunnerdError(text) if isinstance(text, str) else text
    # After an unclear submission or a scheduler's outage, the user has nothing to correct.
    is_outage = isinstance(error, Rejected) and error.fault is Fault.UNAVAILABLE
    may_pass = is_outage or error.code == "submission-unclear"
    fix = "try again later" if may_pass else "fix that, and try again"
    return from_error(keys.of_pool(config, name, error.key), error, fix)


def of_refusal(name: str, sighting: Sighting) -> Finding:
    """Return the failure for a request that the backend accepted, and will not serve."""
    key, fix = f"pools.{name}", "change what the pool asks for"
    if sighting.hopeless:
        return failure(key, f"its request can never start: {sighting.reason}", fix, "never-starts")
    return failure(key, sighting.reason, fix, "request-turned-down")


def of_death(
    config: Config, name: str, reason: str, last_words: str, interrupted: bool = False
) -> Finding:
    """Return the failure for an allocation that ended without its agent's last report.

    `reason` is the backend's, and `last_words` are the end of the agent's log. `interrupted` says
    that the allocation was ended from outside.
    """
    backend = f"backends.{config.pools[name].backend}"
    text = ": ".join(filter(None, [reason, last_words]))
    if interrupted:
        return failure(f"pools.{name}", text, "try again", "interrupted")
    if prologue_failed(last_words):
        fix = "make the prologue work on the nodes too"
        return failure(f"{backend}.prologue", text, fix, "prologue-failed")
    if not last_words:  # not even the log came through
        fix = "choose a directory that the nodes share"
        return failure(f"{backend}.work_dir", text, fix, "no-agent-log")
    fix = "make sure that the nodes have this Python, and share work_dir"
    return failure(f"{backend}.python", text, fix, "agent-crashed")


def _of_unusable_gpus(config: Config, name: str, report: messages.Report) -> Finding:
    key, node = f"pools.{name}.gpus", report.blamed_node or report.node
    if report.blame == messages.GPUS_TAKEN:
        text = f"nothing was tested: {report.reason}"
        return warning(key, text, "try again when the GPUs are free", "gpus-in-use")
    if exclude := config.backends[config.pools[name].backend].how_to_exclude(node):
        fix = f"ask the site to check {node}, or {exclude}"
    else:
        fix = f"fix the GPUs of {node}, or leave it out of the pool's hosts"
    return failure(key, f"on {node}: {report.reason}", fix, "gpus-unfit")


def _of_verdict(config: Config, name: str, verdict: messages.Verdict) -> Finding:
    """Return the finding for one of the agent's tests. Its code is by default the test's topic."""
    code = verdict.code or verdict.topic
    if verdict.outcome == messages.PASSED:
        return ok(verdict.text, code)
    key, fix = _advice(config, name, verdict)
    key = keys.of_pool(config, name, verdict.key or key)
    found = failure(key, verdict.text, verdict.fix or fix, code)
    return found if verdict.outcome == messages.FAILED else found.softened()


def _advice(config: Config, name: str, verdict: messages.Verdict) -> tuple[str, str]:
    """Return the key and the fix for a test that did not pass."""
    pool = config.pools[name]
    if verdict.topic == messages.TOPIC_NETWORK and config.tunnel_of(pool):
        return "backend.tunnel", (
            "make sure that the tunnel's own machine reaches GitHub; "
            "if it needs a proxy for that, export https_proxy in the backend's prologue"
        )
    has_login_node = config.backends[pool.backend].traits.chooses_node
    if verdict.topic == messages.TOPIC_NETWORK and has_login_node and not pool.proxy:
        key, fix = _ADVICE[verdict.topic]
        return key, (
            f"{fix}. If it has none, and consents, go through the login node: "
            f"write tunnel = {{}} in [backends.{pool.backend}]"
        )
    if verdict.topic in _ADVICE:
        return _ADVICE[verdict.topic]
    if verdict.topic == messages.TOPIC_DISK:
        has_scratch_dir = config.backends[pool.backend].scratch_dir
        key = "backend.scratch_dir" if has_scratch_dir else "backend.work_dir"
        return key, "set scratch_dir to a filesystem with room"
    if verdict.topic == messages.TOPIC_GPU:
        if pool.container and verdict.outcome == messages.FAILED:
            return "pool.container.gpu", 'set it to "nv" or "rocm", whichever the node has'
        return (
            "pool.gpus",
            "make sure that the node's GPU driver is loaded, and that you may use it",
        )
    # Bash or the runner did not start.
    if not pool.container:
        return "backend.runner_dir", "give the node libstdc++ and OpenSSL, or set a container"
    if pool.container.args and verdict.topic == messages.TOPIC_IMAGE:
        return (
            "pool.container",
            "make sure that its args suit the node, and that its image has bash",
        )
    fix = "choose an image with bash, glibc, libstdc++, OpenSSL and CA certificates"
    if verdict.topic == messages.TOPIC_IMAGE:  # the engine itself may have failed, on any image
        fix = f"if the node lacks a program, add that in the backend's prologue; otherwise {fix}"
    return "pool.container.image", fix
