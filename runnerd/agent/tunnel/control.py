"""The relay's side of a tunnel: giving allocations their passwords, and keeping it running."""

import binascii
import contextlib
import glob
import ipaddress
import os
import socket
import subprocess
import threading
import time
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from .. import messages, output
from ..errors import SettingError
from ..mailbox import Mailbox
from ..messages import TunnelAccess, TunnelSocket
from ..relay import detach
from ..system import commands, files, proxies
from . import clients, listener, outbound
from .listener import Listeners

_KEY = "backend.tunnel"
_MARGIN = 3600  # seconds, for an agent's checks before a job and its clean-up afterwards
_ADDRESSES_LAST = 300  # seconds; a slow name service must not delay each of many allocations
_TOO_MANY_DEATHS, _DEATHS_COUNT_FOR = 3, 300


class Tunnels:
    """The tunnels of one work_dir on this machine."""

    def __init__(
        self, work_dir: str, install: Callable[[], object], on_exit: Callable[[], None]
    ) -> None:
        """`install` restores this package's files. `on_exit` tells that a supervisor was killed."""
        self._install = install
        self._work_dir = work_dir
        self._on_exit = on_exit
        self._node = os.uname().nodename
        self._lock = threading.Lock()
        self._deaths: List[Tuple[float, int]] = []  # the time and the port of each recent restart
        self._addresses: List[str] = []
        self._addresses_expire = 0.0

    def admit(self, mailbox: Mailbox, spec: messages.Spec) -> None:
        """Give an allocation a password, on a tunnel that runs. It is safe to repeat."""
        with self._lock:
            if not mailbox.tunnel_access():
                self._issue(mailbox, spec)

    def tend(self, allocations: List[str], allow: List[str]) -> List[List[str]]:
        """Restart these allocations' tunnels if they have died, and give them the hosts to allow.

        Returns what is wrong, each as a code and a text.
        """
        failures: List[str] = []
        revoked: Dict[int, List[str]] = {}
        with self._lock:
            listeners = Listeners()
            for name in allocations:
                mailbox = Mailbox(os.path.join(self._work_dir, name))
                try:
                    access = self._tend(mailbox, allow, listeners)
                except (FileNotFoundError, ValueError):  # its mailbox is being made, or removed
                    continue
                except OSError as error:
                    failures.append(str(error))
                    continue
                if access and access.revoked_port:
                    revoked.setdefault(access.revoked_port, []).append(name)
            if any(self._keeps_dying(port) for _, port in self._deaths):
                failures.append(
                    "the tunnel on {} keeps dying; ask the site whether it ends processes "
                    "that run in the background".format(self._node)
                )
        problems = [[messages.TUNNEL_DOWN, text] for text in failures[:1]]
        for port, names in sorted(revoked.items()):
            problems.append([messages.TUNNEL_PORT_TAKEN, self._describe_revocation(port, names)])
        return problems

    def _keeps_dying(self, port: int) -> bool:
        now = time.monotonic()
        self._deaths = [death for death in self._deaths if death[0] > now - _DEATHS_COUNT_FOR]
        return sum(port == death[1] for death in self._deaths) >= _TOO_MANY_DEATHS

    def _describe_revocation(self, port: int, names: List[str]) -> str:
        more = " and {} more".format(len(names) - 3) if len(names) > 3 else ""
        return (
            "another program took port {} on {} while the tunnel was down, so the credentials of "
            "{}{} were revoked; re-run the jobs that were running there"
        ).format(port, self._node, ", ".join(sorted(names)[:3]), more)

    def _tend(
        self, mailbox: Mailbox, allow: List[str], listeners: Listeners
    ) -> Optional[TunnelAccess]:
        """Look after one allocation, and return its access as it then is."""
        access, report = mailbox.tunnel_access(), mailbox.newest_report("")
        if report and clients.has_exited(report[1]):
            return access
        if not access:
            # A purge has deleted it. An agent that has started has a copy, and puts that back.
            if not mailbox.is_claimed() and mailbox.spec().tunnel.hosts:
                self._issue(mailbox, mailbox.spec())
        elif access.socket.node != self._node:
            # The link has landed on another login node, and cannot see whether the first is alive.
            if not mailbox.is_claimed():
                self._issue(mailbox, mailbox.spec())
        # `listeners` is from before any restart that an earlier allocation has caused.
        elif not listeners.has(access.socket) and not Listeners().has(access.socket):
            self._restore(mailbox, access)
        access = mailbox.tunnel_access()
        if access and access.tunnel.allow != allow:
            mailbox.put_tunnel_access(access._replace(tunnel=access.tunnel._replace(allow=allow)))
        return access

    def _issue(self, mailbox: Mailbox, spec: messages.Spec, revoked_port: int = 0) -> None:
        """Give an allocation a new password, on the tunnel that takes new allocations."""
        _require_usable_site_proxy()
        host = _address_to_listen_on(spec.tunnel.address)
        record = self._record(spec, host)
        # The agent's own deadlines add up to less than this.
        lifetime = spec.start_window + spec.idle_timeout + spec.job_timeout
        lifetime += spec.hold_failed_allocation
        lifetime += spec.ready_timeout + 2 * spec.hook_timeout + _MARGIN
        addresses = [spec.tunnel.address] if spec.tunnel.address else self._own_addresses()

        def write(tunnel: TunnelSocket) -> None:
            password = output.PASSWORD_PREFIX + os.urandom(16).hex()
            mailbox.put_tunnel_access(
                TunnelAccess(
                    tunnel, addresses, password, spec.tunnel, spec.backend, lifetime, revoked_port
                )
            )

        running = listener.read_record(record)
        if running and Listeners().has(running):
            write(running)
            if listener.read_record(record) == running:  # see `Watcher._try_to_retire`
                return
        try:
            listening = listener.bind(host, 0)
        except OSError as error:
            raise self._cannot_start(error) from None
        with listening:
            write(listener.describe(listening))
            self._start(listening, record)

    def _restore(self, mailbox: Mailbox, access: TunnelAccess) -> None:
        """Start a tunnel that has died on its old port, which its running jobs still use."""
        old = access.socket
        try:
            listening = listener.bind(old.host, old.port)
        except OSError as error:
            successor = self._successor_of(old)
            if successor:  # this mailbox missed the restart, as when a purge had emptied it
                mailbox.put_tunnel_access(access._replace(socket=successor))
            elif not mailbox.is_claimed():  # nobody has used its password or its port yet
                self._issue(mailbox, mailbox.spec())
            elif Listeners().has_port(old.port):  # whose owner may have been sent the password
                self._issue(mailbox, mailbox.spec(), revoked_port=old.port)
                mailbox.log_for_tunnel(self._describe_revocation(old.port, [mailbox.allocation]))
            else:  # as when an outgoing connection has that port for a while
                raise self._cannot_start(error) from None
            return
        with listening:
            new, is_news = listener.describe(listening), not self._keeps_dying(old.port)
            self._deaths.append((time.monotonic(), old.port))
            for each, found in self._all_accesses():
                with contextlib.suppress(OSError):
                    if found.socket == old:
                        each.put_tunnel_access(found._replace(socket=new))
                        if is_news:
                            each.log_for_tunnel("it had died, and was started again")
            self._start(listening, self._record(mailbox.spec(), old.host))

    def _successor_of(self, old: TunnelSocket) -> Optional[TunnelSocket]:
        """Return the tunnel of our own that now listens where `old` did, if there is one."""
        listeners = Listeners()
        for _, access in self._all_accesses():
            if access.socket._replace(inode=old.inode) == old and listeners.has(access.socket):
                return access.socket
        return None

    def _all_accesses(self) -> Iterator[Tuple[Mailbox, TunnelAccess]]:
        for mailbox in clients.mailboxes(self._work_dir):
            with contextlib.suppress(OSError):
                access = mailbox.tunnel_access()
                if access:
                    yield mailbox, access

    def _start(self, listening: socket.socket, record: str) -> None:
        """Start a supervisor, detached. Until it accepts connections, they wait in the socket."""
        self._install()
        self._remove_dead_records()
        files.publish(record, messages.encode(listener.describe(listening)))
        argv = commands.own_module("tunnel.supervisor", self._work_dir, record)
        try:
            child = subprocess.Popen(
                [*detach.scope("runnerd tunnel"), *argv],
                stdin=listening.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=dict(os.environ, MALLOC_ARENA_MAX="1"),  # or each thread reserves 64 MiB
                start_new_session=True,
            )
        except OSError as error:
            raise self._cannot_start(error) from None

        def announce_death() -> None:
            if child.wait() < 0:  # one that fails by itself must not be restarted at once
                self._on_exit()

        threading.Thread(target=announce_death, daemon=True).start()

    def _record(self, spec: messages.Spec, host: str) -> str:
        """Return the path of the file that names the tunnel for a new allocation of this kind.

        Another version of this code, or another site proxy, needs a tunnel of its own. So does
        another daemon or backend, since only one relay may restart a tunnel.
        """
        installation = spec.allocation.partition(".")[0]
        site_proxies = sorted(outbound.site_proxies(os.environ).items())
        kind = ascii([commands.own_module(""), site_proxies, installation, spec.backend, host])
        return "{}{:08x}".format(self._record_prefix, binascii.crc32(kind.encode()))

    @property
    def _record_prefix(self) -> str:
        return os.path.join(self._work_dir, "cache", "tunnel-{}-".format(self._node))

    def _remove_dead_records(self) -> None:
        for path in glob.glob(glob.escape(self._record_prefix) + "[0-9a-f]" * 8):
            tunnel = listener.read_record(path)
            if not (tunnel and Listeners().has(tunnel)):
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _own_addresses(self) -> List[str]:
        """Return this machine's name, and then its addresses, for nodes that lack the name."""
        if time.monotonic() >= self._addresses_expire:
            found: Iterable[str] = ()
            with contextlib.suppress(OSError):
                found = outbound.resolve(self._node)
            numbers = (ipaddress.ip_address(text) for text in found if "%" not in text)
            self._addresses = [str(n) for n in numbers if not (n.is_loopback or n.is_link_local)]
            self._addresses_expire = time.monotonic() + _ADDRESSES_LAST
        return [self._node, *self._addresses]

    def _cannot_start(self, error: OSError) -> SettingError:
        return SettingError(
            "the tunnel cannot start on {}: {}".format(self._node, error.strerror or error),
            code=messages.TUNNEL_DOWN,
            key=_KEY,
            fix="if that goes on, ask the site whether you may listen on a port there",
        )


def _address_to_listen_on(address: str) -> str:
    """Return `address` if it is one of this machine's IP addresses, or else "", for all of them."""
    try:
        text = str(ipaddress.ip_address(address))
        listener.bind(text, 0).close()
    except (OSError, ValueError):
        return ""
    return text


def _require_usable_site_proxy() -> None:
    for name, value in outbound.site_proxies(os.environ).items():
        with contextlib.suppress(proxies.BadProxy):
            proxy = proxies.proxy_for("http://host", {"http_proxy": value})
            if name == "no_proxy" or (proxy and proxy.scheme == "http"):
                continue
        raise SettingError(
            "the tunnel cannot use this machine's {}".format(name),
            code="site-proxy-unusable",
            key="backend.prologue",
            fix="set it to http://[user:password@]host:port, with the password percent-encoded",
        )
