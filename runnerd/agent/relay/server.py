"""The relay's main loop and the operations that it offers.

Requests come on stdin, and answers and events go to stdout, each as one line of JSON. A request
`{"id": 1, "op": "exists", "args": {...}}` calls `Relay.do_exists`. Each request has a thread of its
own, so a hung mount or a long pull delays nothing else. The daemon's side is `runnerd.link`.
"""

import contextlib
import glob
import os
import queue
import select
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Sequence

from .. import errors, messages, schedulers
from ..caches import places, store, upkeep
from ..gpus import discovery
from ..job import cleanup, slots
from ..job.variables import undo_locale_coercion
from ..mailbox import Mailbox, scratch_path
from ..system import commands, files, processes, spec_paths
from ..system.inotify import DirectoryWatcher
from ..system.paths import usable_variables
from . import cache, detach, orphans, pruning

if TYPE_CHECKING:
    from ..shell.carrier import Carrier
    from ..tunnel.control import Tunnels

_MAX_THREADS = 512  # on a hung mount, each request leaves one behind
_POLL_INTERVAL = 0.5
_LISTINGS_PER_SECOND = 100  # to spare a shared filesystem when very many allocations wait


class Relay:
    """Serves one daemon's requests. Each `do_` method is an operation, and returns JSON data."""

    def __init__(self, work_dir: str, install: Callable[[], str], output: int) -> None:
        """`install` restores this package's files in work_dir. `output` is a file descriptor."""
        self._work_dir = work_dir
        self._cache = os.path.join(work_dir, "cache")
        self._install = install
        self._output = os.fdopen(output, "wb")
        self._send_lock = threading.Lock()
        self._watch_lock = threading.Lock()
        self._watcher = DirectoryWatcher()
        self._watched: Dict[str, str] = {}  # by allocation, the name of the last report passed on
        self._any_watched = threading.Event()
        self._specs: Dict[str, str] = {}  # of the watched allocations that have yet to report
        self._ended_with_cache: "queue.Queue[messages.Spec]" = queue.Queue()
        self._tunnels: Optional["Tunnels"] = None
        self._tunnels_lock = threading.Lock()
        self._shell: Optional["Carrier"] = None  # only the relay of a `runnerd shell` has one

    def send(self, **fields: Any) -> None:
        """Write one frame to the daemon."""
        data = messages.frame(fields)
        if len(data) > messages.MAX_FRAME and "id" in fields:  # the daemon would drop the link
            error = "the answer is longer than {} MiB".format(messages.MAX_FRAME >> 20)
            data = messages.frame({"id": fields["id"], "error": error, "code": "answer-too-long"})
        with self._send_lock, contextlib.suppress(BrokenPipeError):
            self._output.write(data)
            self._output.flush()

    def serve(self, request: Dict[str, Any]) -> None:
        """Carry out one request, and send its result or its error."""
        try:
            result = getattr(self, "do_" + request["op"])(**request["args"])
        except Exception as error:
            self.send_error(request["id"], errors.as_runnerd_error(error))
        else:
            self.send(id=request["id"], result=result)

    def send_error(self, request_id: int, error: errors.RunnerdError) -> None:
        self.send(id=request_id, error=error.problem, code=error.code, key=error.key, fix=error.fix)

    def watch_forever(self) -> None:
        """Pass on new reports: at once if inotify sees them, and otherwise by polling."""
        polled_at = 0.0
        while True:
            self._any_watched.wait()
            interval = max(_POLL_INTERVAL, len(self._watched) / _LISTINGS_PER_SECOND)
            select.select([self._watcher], [], [], max(polled_at + interval - time.monotonic(), 0))
            changed = self._watcher.clear()
            if time.monotonic() < polled_at + interval:
                self._forward_reports([os.path.basename(path) for path in changed])
            else:
                polled_at = time.monotonic()
                self._forward_reports()

    def tend_job_caches_forever(self) -> None:
        """Measure, trim and delete what agents had no time for. No request waits for that."""
        while True:
            upkeep.after_allocation(self._ended_with_cache.get(), self._cache)

    def _mailbox(self, allocation: str) -> Mailbox:
        return Mailbox(os.path.join(self._work_dir, allocation))

    def do_run(self, argv: List[str], timeout: float, stdin: str, env: Dict[str, str]) -> Any:
        result = commands.run(argv, timeout, stdin, env)
        if len(result.stdout) + len(result.stderr) > messages.MAX_FRAME // 8:
            raise errors.NodeError("{} printed too much".format(argv[0]), code="too-much-output")
        return result

    def do_exists(self, path: str) -> bool:
        return os.path.exists(path)

    def do_pull(self, **args: Any) -> str:
        self._install()
        return cache.pull_image(self._cache, **args)

    def do_download(self, **args: Any) -> str:
        self._install()
        return cache.download_runner(self._cache, **args)

    def do_progress(self) -> Any:
        return cache.progress()

    def do_free_space(self, path: str) -> int:
        """Return the free bytes at a path, after testing that it can be written to or created."""
        if not os.path.isabs(path):
            problem = "{} names a variable that is not set".format(path)
            raise errors.SettingError(problem, code="variable-unusable")
        while not os.path.exists(path):
            path = os.path.dirname(path)
        files.try_writing(path)
        info = os.statvfs(path)
        return info.f_bavail * info.f_frsize

    def do_inventory(self, timeout: float, idle_mib: int, ignored: Sequence[str] = ()) -> str:
        return messages.encode(discovery.discover(timeout, idle_mib, ignored))

    def do_tidy(self, scratch_dir: str, cache_limit: int) -> None:
        """Remove expired workspaces and job caches, and prune the cache to `cache_limit` bytes."""
        cleanup.expire_workspaces(scratch_dir)
        self._install()
        pruning.prune(self._work_dir, cache_limit, set(self._watched))
        upkeep.tidy(store.root_in(self._cache), self._cache)

    def do_empty_job_caches(self, directories: List[str], installation: str, dry_run: bool) -> Any:
        return upkeep.empty(directories, self._cache, installation, dry_run)

    def do_survey(self, prefix: str, scratch_dir: str) -> Dict[str, List[str]]:
        """Search for orphans: list the allocations that have files here."""
        self._install()
        return orphans.find_allocations(self._work_dir, scratch_dir, prefix)

    def do_real_paths(self, paths: List[str]) -> Dict[str, str]:
        return {path: os.path.realpath(path) for path in paths}

    def do_sees_owner(self, state_dir: str, node: str, pid: int) -> bool:
        """Return whether this machine sees the state_dir that the daemon with this pid owns."""
        for path in glob.glob(os.path.join(glob.escape(state_dir), "owner-*")):
            with contextlib.suppress(OSError, ValueError):
                owner = processes.parse_identity(files.read(path, 1000))
                if (owner.node, owner.pid) == (node, pid):
                    return True
        return False

    def do_sees_any(self, stamps: List[List[Any]]) -> bool:
        """Return whether this account can read any of these files, each a path, size and time."""
        for path, size, changed_at in stamps:
            if os.access(path, os.R_OK):
                info = os.stat(path)
                if (info.st_size, int(info.st_mtime)) == (size, changed_at):
                    return True
        return False

    def do_open(self, allocation: str, spec: str) -> None:
        """Create an allocation's mailbox, and begin to watch it."""
        self._install()
        self._mailbox(allocation).create(spec)
        # Pruning spares what was used after a live mailbox was opened. Marking the images now keeps
        # that true of them even if the clock has stepped since they were fetched.
        decoded = messages.decode_as(messages.Spec, spec)
        for image in (decoded.container.image, *decoded.job_containers.images.values()):
            if os.path.dirname(image) == self._cache:
                pruning.mark_used(image)
        if decoded.tunnel.hosts:
            self._get_tunnels().admit(self._mailbox(allocation), decoded)
        self._watch([allocation])

    def do_tend_tunnels(self, allocations: List[str], allow: List[str]) -> List[List[str]]:
        return self._get_tunnels().tend(allocations, allow)

    def _get_tunnels(self) -> "Tunnels":
        with self._tunnels_lock:
            if not self._tunnels:
                self._install()
                from ..tunnel.control import Tunnels  # imported only now, as few backends have one

                self._tunnels = Tunnels(
                    self._work_dir, self._install, lambda: self.send(event="tunnel-died")
                )
            return self._tunnels

    def do_order(self, allocation: str, order: str) -> None:
        self._mailbox(allocation).put_order(order)

    def do_watch(self, allocations: List[str]) -> None:
        """Watch these allocations' mailboxes too, and pass on every report written so far."""
        self._watch(allocations)
        self._forward_reports()

    def _watch(self, allocations: List[str]) -> None:
        for allocation in allocations:
            mailbox = self._mailbox(allocation)
            self._watcher.watch(mailbox.path)
            if not self._watched.setdefault(allocation, "") and allocation not in self._specs:
                with contextlib.suppress(OSError, ValueError):
                    self._specs[allocation] = messages.encode(mailbox.spec())
        self._any_watched.set()

    def _forward_reports(self, only: Optional[List[str]] = None) -> None:
        """Send the daemon each new report, of all watched allocations or `only` of these."""
        with self._watch_lock:
            self._any_watched.clear()
            for allocation in list(self._watched) if only is None else only:
                with contextlib.suppress(OSError, KeyError):  # not there yet, or no longer
                    found = self._mailbox(allocation).newest_report(self._watched[allocation])
                    if found:
                        self._watched[allocation] = found[0]
                        self._specs.pop(allocation, None)
                        self.send(event="report", allocation=allocation, report=found[1])
                    elif only is None:
                        self._undo_purge(allocation)
            if self._watched:
                self._any_watched.set()

    def _undo_purge(self, allocation: str) -> None:
        """Put back a spec that a scratch purge has deleted while its allocation was queued.

        Otherwise the agent could not start, and the wait would have been in vain.
        """
        mailbox = self._mailbox(allocation)
        if allocation in self._specs and not mailbox.has_spec() and os.path.isdir(mailbox.path):
            self._install()
            mailbox.create(self._specs[allocation])

    def do_log(self, allocation: str) -> str:
        return self._mailbox(allocation).log_tail()

    def do_remove(self, allocation: str, scratch_dir: str, is_gone: bool = True) -> Optional[str]:
        """Remove an allocation's files, and cancel the batch jobs that its killed jobs submitted.

        Returns what went wrong, if anything. Its slots are freed only if `is_gone` says that
        its processes are known to have ended.
        """
        with self._watch_lock:
            self._watched.pop(allocation, None)
            self._specs.pop(allocation, None)
        mailbox = self._mailbox(allocation)
        paths, problem = [scratch_path(scratch_dir, allocation)], None
        self._release_job_cache(mailbox, is_gone)
        try:
            if is_gone:
                slots.free_all_of(scratch_dir, allocation)
            cleanup.cancel_submissions(mailbox)
            paths.append(mailbox.path)  # after an error it stays, for another attempt
        except OSError as error:
            problem = str(error)
        for path in paths:
            try:
                files.remove_tree(path)
            except OSError as error:
                problem = "{} was left behind: {}".format(path, error)
        return problem

    def _release_job_cache(self, mailbox: Mailbox, is_gone: bool) -> None:
        """Drop the cache that a killed agent has left. If that fails, a later agent does it."""
        with contextlib.suppress(OSError, ValueError):
            spec = mailbox.spec()
            if spec.job_cache.max_gib:
                spec = spec._replace(job_cache=spec_paths.expand_cache(spec.job_cache))
                if is_gone:
                    places.free_all_of(store.Store.of(spec, self._cache), spec.allocation)
                self._ended_with_cache.put(spec)

    def do_start(self, allocation: str, script: str, program: str) -> int:
        """Start an agent on this host, and return its process id. An event announces its exit."""
        pid, wait = detach.start(self._mailbox(allocation), script, program)

        def announce_exit() -> None:
            wait()
            self.send(event="exit", allocation=allocation)

        _in_background(announce_exit)
        return pid

    def do_alive(self, allocations: List[str]) -> List[str]:
        """Return those of these allocations that still have a process."""
        return [name for name in allocations if detach.is_present(self._mailbox(name))]

    def do_end(self, allocation: str) -> str:
        """End an allocation on this host. Returns how its after hook failed, if it did."""
        return detach.end(self._mailbox(allocation))

    def do_open_shell(self, allocation: str, runner: str, launcher: List[str]) -> None:
        """Start a shell's session where the allocation's job runs. Its frames come as events."""
        from ..shell.carrier import Carrier  # imported only now, as no daemon needs it

        self._shell = Carrier(self._mailbox(allocation), runner, launcher, self.send)
        _in_background(self._shell.pass_on_output)

    def do_tell_shell(self, fields: Dict[str, Any]) -> None:
        """Pass a frame on to the session that `do_open_shell` has started."""
        if self._shell:
            self._shell.tell(fields)


def _too_many_requests() -> errors.NodeError:
    return errors.NodeError(
        "too many requests hang",
        code="requests-hang",
        key="backend.work_dir",
        fix="check that the filesystem of work_dir answers",
    )


def _in_background(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def main(work_dir: str, install: Callable[[], str]) -> None:
    """Be the relay, until stdin closes. The first frame tells the daemon about this machine."""
    undo_locale_coercion()
    relay = Relay(work_dir, install, os.dup(1))
    agent = os.path.join(install(), "main.py")
    # Nothing else may write into the stream of frames.
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    os.chdir("/")
    relay.send(
        event="hello",
        home=os.path.expanduser("~"),
        user=detach.user_name(),
        arch=os.uname().machine,
        work_dir=work_dir,
        agent=agent,
        variables=usable_variables(),
        node=schedulers.DEFAULT.node_name(),  # as an agent reports it
    )
    _in_background(relay.watch_forever)
    _in_background(relay.tend_job_caches_forever)
    try:
        for line in sys.stdin.buffer:
            request = messages.unframe(line)
            if request and threading.active_count() > _MAX_THREADS:
                relay.send_error(request["id"], _too_many_requests())
            elif request:
                _in_background(relay.serve, request)
    finally:
        commands.abandon()
        os._exit(0)  # a thread may be stuck on a hung mount
