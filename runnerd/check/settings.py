"""Checking what can be told from the config and this machine alone. Every call here blocks."""

import contextlib
import os
import shlex
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from runnerd.agent.relay.detach import lingers
from runnerd.backends.plugins import loading
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.daemon.sockets import control
from runnerd.init import systemd_unit
from runnerd.model.findings import Finding, failure, ok, skipped, warning
from runnerd.planner import config_warnings
from runnerd.text import counted


def check(config: Config) -> list[Finding]:
    """Return the findings of the Config section."""
    found = [ok(f"the config is valid, with {counted(len(config.pools), 'pool')}", "config-valid")]
    readable = list(config.secrets_open_to_others())
    if config.secret_files and not readable:
        found.append(ok("only you can read its secrets", "secrets-private"))
    found += _check_state_dir(config.state_dir)
    found += (
        warning(w.key, w.problem, w.fix, w.code) for w in config_warnings.find(config, readable)
    )
    found += (warning("backends", e.problem, e.fix, "plugin-ignored") for e in loading.ignored())
    found += _check_listeners(config)
    for name, pool in config.pools.items():
        found += _check_pool(name, pool)
    if systemd_unit.path().exists() and not lingers():
        text = "it is off, so the service ends when you log out"
        found.append(warning("lingering", text, systemd_unit.LINGER_ADVICE, "lingering-off"))
    return found


def _check_pool(name: str, pool: Pool) -> Iterator[Finding]:
    for setting, problem, fix in pool.bad_settings:
        if setting != "backend":  # the backend's own section says that, once for all its pools
            yield failure(f"pools.{name}.{setting}", problem, fix, "bad-setting")
    for setting in ("rerun_preempted", "cancel_after_wait"):
        if getattr(pool, setting):
            text = 'it needs "Actions: write", which cannot be tested without changing a run'
            fix = "make sure on GitHub that the credential has it (classic token: repo)"
            yield skipped(f"pools.{name}.{setting}", text, fix, "write-permission-untested")


def _check_state_dir(path: Path) -> Iterator[Finding]:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        text, fix = f"cannot write to {nearest}", "choose a directory of your own"
        yield failure("state_dir", text, fix, "directory-unwritable")
    with contextlib.suppress(OSError):  # it need not exist yet
        if path.stat().st_mode & stat.S_IWOTH:
            text, fix = f"other users can write to {path}", f"chmod 700 {shlex.quote(str(path))}"
            yield warning("state_dir", text, fix, "directory-open-to-others")


def _check_listeners(config: Config) -> Iterator[Finding]:
    """Test that the daemon could listen on its ports, unless a running daemon holds them."""
    sections = {"webhook.listen": config.webhook, "metrics.listen": config.metrics}
    wanted = {key: section for key, section in sections.items() if section}
    if not wanted or control.ask(config.state_dir, "status"):
        return
    for key, section in wanted.items():
        try:
            _bind(*section.address)
            yield ok(f"{key}: {section.listen} is free", "port-free")
        except (OSError, UnicodeError) as error:
            text = f"cannot listen on {section.listen}: {getattr(error, 'strerror', error)}"
            fix = "choose a free port, and an address of this machine"
            yield failure(key, text, fix, "cannot-listen")


def _bind(host: str, port: int) -> None:
    """Bind as the daemon does: to every address of the name, in the families that exist here."""
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            probe = socket.socket(family, kind)
        except OSError:
            continue
        with probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            probe.bind(address)
