"""A machine as the daemon uses it: commands, mailboxes and the cache, all through its link."""

import asyncio
import contextlib
import functools
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from runnerd.agent import messages
from runnerd.agent.system.paths import expand_variables
from runnerd.config.backends import LOCAL, BackendBase
from runnerd.link import bootstrap, local
from runnerd.link.channel import LinkError, Transport
from runnerd.link.link import Link, RelayError
from runnerd.link.openssh import OpenSsh
from runnerd.model.log_events import LogEvent

log = structlog.get_logger()

_FILE_TIMEOUT = 30
_REMOVE_TIMEOUT = 1300  # a workspace can hold a million files
_FETCH_TIMEOUT = 2 * 3600
_MARGIN = 15  # for the relay to report a timeout of its own


class Facts(NamedTuple):
    """What the relay says about its machine when it starts."""

    home: str
    user: str
    arch: str
    work_dir: str
    agent: str  # the path of the agent's program there
    variables: Mapping[str, str] = {}  # those that a configured path may use, after the prologue
    node: str = ""  # one target can lead to any of several login nodes

    def expand(self, path: str) -> str:
        """Expand ~, and the variables that this machine has. A compute node may have others."""
        return expand_variables(self.expand_home(path), self.variables)

    def expand_home(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~") else path


class Traces(NamedTuple):
    """What the files on a machine say about one allocation."""

    spec: messages.Spec | None  # None if its mailbox is gone, and only other files are left
    report: messages.Report | None


class PoolCaches(NamedTuple):
    """The job caches that one pool has on a machine."""

    size: int  # in bytes, of those that no job holds
    held: int  # how many jobs hold one


class Result(NamedTuple):
    """How a command ended."""

    code: int | None  # None if it timed out
    stdout: str
    stderr: str


class Machine:
    """One machine, reached through its link.

    Every call has a deadline. It raises LinkError if the machine is out of reach, and RelayError
    if the machine could not do what was asked.
    """

    def __init__(
        self,
        target: str,
        config: BackendBase,
        state_dir: Path,
        on_report: Callable[[str, messages.Report], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_report` is called with each report of an agent, and the name of its allocation.

        `on_change` is called when the link goes up or down, and when an agent's process ends.
        """
        self.config = config
        self._on_report = on_report
        self._on_change = on_change
        self._watched: set[str] = set()
        self._must_watch = asyncio.Event()
        self._facts: Facts | None = None
        self._link = link_to(target, config, state_dir, self._on_event)

    @property
    def problem(self) -> str:
        """Why the link is down. Empty if it is up, or is still making its first attempt."""
        return self._link.problem

    async def run(self) -> None:
        """Keep the link up, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._link.run())
            tasks.create_task(self._tell_each_relay_what_to_watch())

    async def facts(self) -> Facts:
        await self._link.connected()
        assert self._facts
        return self._facts

    async def scratch_dir(self) -> str:
        facts = await self.facts()
        return facts.expand(self.config.scratch_dir) if self.config.scratch_dir else facts.work_dir

    async def command(
        self,
        argv: Sequence[str],
        timeout: float,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Run a command on the machine. A command that fails gives a Result, not an error."""
        args = {"argv": argv, "timeout": timeout, "stdin": stdin, "env": env or {}}
        return Result(*await self._link.call("run", timeout + _MARGIN, **args))

    async def exists(self, path: str) -> bool:
        return bool(await self._link.call("exists", _FILE_TIMEOUT, path=path))

    async def free_space(self, path: str) -> int:
        """Return the free bytes. Raises RelayError if the directory cannot be written or made."""
        return int(await self._link.call("free_space", _FILE_TIMEOUT, path=path))

    async def inventory(self, timeout: float, idle_mib: int) -> messages.Inventory:
        """List the GPUs. A GPU with more than `idle_mib` of memory allocated counts as in use."""
        ignored = self.config.idle_gpu_rule.ignored_processes
        args = {"timeout": timeout, "idle_mib": idle_mib, "ignored": ignored}
        text = await self._link.call("inventory", timeout + _MARGIN, **args)
        return messages.decode_as(messages.Inventory, text)

    async def real_paths(self, paths: Sequence[str]) -> dict[str, str]:
        return dict(await self._link.call("real_paths", _FILE_TIMEOUT, paths=paths))

    async def sees_owner(self, state_dir: str, node: str, pid: int) -> bool:
        """Return whether the machine sees this daemon's `state_dir`, as on a shared filesystem.

        It does if it finds there the owner file that names the daemon's `node` and `pid`.
        """
        args = {"state_dir": state_dir, "node": node, "pid": pid}
        return bool(await self._link.call("sees_owner", _FILE_TIMEOUT, **args))

    async def sees_any(self, stamps: Sequence[tuple[str, int, int]]) -> bool:
        """Return whether the machine can read any of these files of the daemon's.

        Each stamp is a file's path, size and modification time, so that a different file at the
        same path does not count.
        """
        return bool(stamps and await self._link.call("sees_any", _FILE_TIMEOUT, stamps=stamps))

    async def tidy(self) -> None:
        """Remove kept workspaces whose time is up, and what the cache no longer needs."""
        args = {"scratch_dir": await self.scratch_dir(), "cache_limit": self.config.cache_gib << 30}
        await self._link.call("tidy", _REMOVE_TIMEOUT, **args)

    async def empty_job_caches(
        self, directories: Sequence[str], installation: str, dry_run: bool
    ) -> tuple[dict[str, PoolCaches], list[str]]:
        """Empty the job caches in work_dir and in `directories`. Those in use go after their jobs.

        Returns what there was, by pool, and a message for each thing that could not be deleted.
        """
        facts = await self.facts()
        paths = [path for path in map(facts.expand, directories) if path.startswith("/")]
        args = {"directories": paths, "installation": installation, "dry_run": dry_run}
        found, problems = await self._link.call("empty_job_caches", _REMOVE_TIMEOUT, **args)
        return {pool: PoolCaches(*amounts) for pool, amounts in found.items()}, problems

    # The cache

    async def pull_image(self, engine: str, url: str, args: Sequence[str], max_age: float) -> str:
        return await self._fetch("pull", engine=engine, url=url, args=args, max_age=max_age)

    async def download_runner(self, url: str, sha256: str, token: str) -> str:
        return await self._fetch("download", url=url, sha256=sha256, token=token)

    async def fetch_progress(self) -> dict[str, tuple[int, int]]:
        """Return, by URL, the bytes of each download so far and its size, or 0 if unknown."""
        found = await self._link.call("progress", _FILE_TIMEOUT)
        return {url: (int(done), int(total)) for url, (done, total) in found.items()}

    async def _fetch(self, op: str, **args: Any) -> str:
        deadline = _FETCH_TIMEOUT + _MARGIN
        return str(await self._link.call(op, deadline, timeout=_FETCH_TIMEOUT, **args))

    # Mailboxes

    async def survey(self, prefix: str) -> dict[str, Traces]:
        """Return the allocations whose names start with `prefix` and that have files here."""
        args = {"prefix": prefix, "scratch_dir": await self.scratch_dir()}
        found = await self._link.call("survey", _FILE_TIMEOUT, **args)
        return {
            name: Traces(
                messages.decode_as(messages.Spec, texts[0]) if texts else None,
                messages.decode_as(messages.Report, texts[1]) if texts[1:] else None,
            )
            for name, texts in found.items()
        }

    def adopt(self, allocation: str) -> None:
        """Watch a mailbox that an earlier daemon opened."""
        self._watched.add(allocation)

    async def open_mailbox(self, spec: messages.Spec) -> None:
        self._watched.add(spec.allocation)
        await self._on_mailbox("open", spec.allocation, spec=messages.encode(spec))

    async def send_order(self, allocation: str, order: messages.Order) -> None:
        await self._on_mailbox("order", allocation, order=messages.encode(order))

    async def collect_reports(self) -> None:
        """Wait until `on_report` has been called with every report written so far."""
        await self._link.call("watch", _FILE_TIMEOUT, allocations=list(self._watched))

    async def agent_log(self, allocation: str) -> str:
        return str(await self._on_mailbox("log", allocation))

    async def remove_files(self, allocation: str, is_gone: bool = True) -> str:
        """Remove an allocation's mailbox and workspaces. Returns what went wrong, if anything.

        `is_gone` says that its processes are known to have ended. If not, its slots stay taken.
        """
        self._watched.discard(allocation)
        args = {"allocation": allocation, "scratch_dir": await self.scratch_dir()}
        return await self._link.call("remove", _REMOVE_TIMEOUT, is_gone=is_gone, **args) or ""

    async def tend_tunnels(self) -> list[tuple[str, str]]:
        """Restart the allocations' tunnels if they have died, and give them the present `allow`.

        Returns what is wrong, each as a code and a text.
        """
        if not (self.config.tunnel and self._watched):
            return []
        args = {"allocations": list(self._watched), "allow": self.config.tunnel.allow}
        found = await self._link.call("tend_tunnels", _FILE_TIMEOUT, **args)
        return [(code, text) for code, text in found]

    # Agents

    async def agent_script(
        self, allocation: str, launcher: str = "", may_fork: bool = False
    ) -> str:
        """Return a bash script that becomes the allocation's agent, run through `launcher`."""
        facts = await self.facts()
        paths = shlex.join([facts.agent, "supervisor", f"{facts.work_dir}/{allocation}"])
        command = f"{launcher} {bootstrap.python_command(self.config.python)} {paths}"
        return bootstrap.agent_script(self.config.prologue, command.lstrip(), may_fork)

    async def start_agent(self, allocation: str) -> int:
        """Start the allocation's agent on this machine, detached, and return its process id."""
        script = await self.agent_script(allocation, may_fork=True)
        program = (await self.facts()).agent
        return int(await self._on_mailbox("start", allocation, script=script, program=program))

    async def living_agents(self, allocations: Sequence[str]) -> set[str]:
        return set(await self._link.call("alive", _FILE_TIMEOUT, allocations=allocations))

    async def end_agent(self, allocation: str) -> str:
        """End an agent. If that left the `after` hook to be run and it failed, return why."""
        return str(await self._link.call("end", _REMOVE_TIMEOUT, allocation=allocation))

    async def _on_mailbox(self, op: str, allocation: str, **args: Any) -> Any:
        return await self._link.call(op, _FILE_TIMEOUT, allocation=allocation, **args)

    async def _tell_each_relay_what_to_watch(self) -> None:
        """After each reconnection, tell the new relay which mailboxes to watch."""
        while True:
            await self._must_watch.wait()
            self._must_watch.clear()
            with contextlib.suppress(LinkError, RelayError):  # each observation asks again
                await self.collect_reports()

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["event"] == "report":
            self._on_report_text(event["allocation"], event["report"])
            return
        if event["event"] == "hello":
            self._facts = Facts(*(event[name] for name in Facts._fields))
            self._must_watch.set()
        self._on_change()

    def _on_report_text(self, allocation: str, text: str) -> None:
        try:
            report = messages.decode_as(messages.Report, text)
        except ValueError as error:
            log.warning(
                "unreadable report",
                code=LogEvent.REPORT_UNREADABLE,
                allocation=allocation,
                reason=str(error),
            )
        else:
            self._on_report(allocation, report)


def link_to(
    target: str, config: BackendBase, state_dir: Path, on_event: Callable[[dict[str, Any]], None]
) -> Link:
    """Return a link to a backend's machine. It connects once it is run."""
    work_dir = config.work_dir or (str(state_dir / "work") if target == LOCAL else "~/.runnerd")
    return Link(
        "this machine" if target == LOCAL else target,
        _transport(target, config),
        bootstrap.relay_input(config.prologue, config.python, work_dir),
        on_event,
    )


def _transport(target: str, config: BackendBase) -> Transport:
    if target == LOCAL:
        return local.connect
    if config.ssh_client == "openssh":
        return OpenSsh(target, config.ssh_config)
    from runnerd.link import ssh  # imported only now, as asyncssh takes 10 MiB

    return functools.partial(ssh.connect, target, config.ssh_config)
