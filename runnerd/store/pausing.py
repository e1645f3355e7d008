"""Carrying out `runnerd pause` and `runnerd resume`.

This runs in the daemon, or in the command itself if no daemon is running. Resuming also lifts
quarantines and back-offs, for an operator who has fixed their cause.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from runnerd import clock
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.model import (
    Pause,
    held_back_sizes,
    host_key,
    quarantined_gpus,
    quarantined_nodes,
    size_key,
)
from runnerd.model.pauses import PauseKind, pause_name
from runnerd.store import pause_subjects
from runnerd.store.pause_subjects import EVERYTHING, BadName, Subject
from runnerd.store.records import Store, StoreError
from runnerd.text import span

_MAX_NOTE = 200  # characters


class Order(NamedTuple):
    """The command's arguments."""

    name: str  # empty for all pools
    kind: str = ""  # a PauseKind, needed only for all pools and where a name has two meanings
    note: str = ""


async def carry_out(config: Config, store: Store, verb: str, order: Order) -> dict[str, Any]:
    """Pause or resume, as `verb` says, and return the answer for the control socket.

    On success, that has the `lines` to print, and the same joined as `message` for older commands.
    Otherwise it has an `error`, its `code`, and the command's exit `status`.
    """
    backoff_keys = _backoff_keys(config, store)
    given = Subject(order.kind, order.name)
    try:
        subject = pause_subjects.find(config, store, verb, given, backoff_keys)
    except BadName as error:
        return {"error": str(error), "code": error.code, "status": 2}
    pause = Pause(pause_name(*subject), order.note[:_MAX_NOTE], clock.now())
    if verb == "pause":
        store.put(pause)
        lines = [f"Paused {pause.title}.", *_effects(config, pause)]
        if not order.kind and subject.kind != PauseKind.BACKEND and order.name in config.backends:
            lines.append(f"To pause the whole backend {order.name}, add --backend.")
    else:
        lines = _resume(config, store, pause, backoff_keys.get(subject, []))
    try:
        await store.flush()
    except StoreError as error:
        problem = f"the change cannot be saved, so a restart will undo it: {error}"
        return {"error": problem, "code": error.code, "status": 1}
    return {"lines": lines, "message": " ".join(lines)}


def _effects(config: Config, pause: Pause) -> Iterator[str]:
    """Yield what the operator should know about a new pause."""
    if pause.kind == PauseKind.REPOSITORY:
        yield from _effects_on_repository(config, pause.subject)
    else:
        yield "Running jobs go on; idle and pending allocations are released."
    for name in _pools_affected(config, pause):
        pool = config.pools[name]
        if pool.cancel_after_wait and pool.wait_timeout:
            yield (
                f"Pool {name} has cancel_after_wait, so it still cancels "
                f"runs that have waited for {span(pool.wait_timeout)}."
            )


def _effects_on_repository(config: Config, repository: str) -> Iterator[str]:
    yield "Its running jobs go on; no runner is started for its other jobs."
    scopes = [scope for scope in config.github.scopes if scope.covers(repository)]
    for scope in scopes:
        if not scope.is_repository:
            yield (
                f"GitHub can still give its jobs to a runner that {scope.name} gets for another "
                "repository. To prevent that, take it out of the runner group at GitHub."
            )
    for name, pool in config.pools.items():
        if pool.most_idle and config.scopes_of(pool)[0] in scopes:
            yield f"Pool {name} keeps no warm runners meanwhile, as they would take its jobs."
    if not any(repository in scope.patterns for scope in scopes):
        yield "The config covers it only by a *, so check that its name is spelled correctly."


def _pools_affected(config: Config, pause: Pause) -> list[str]:
    """Return the pools that the pause stops wholly, on one host, or for one repository."""

    def is_affected(name: str, pool: Pool) -> bool:
        if pause.kind == PauseKind.HOST:
            return pause.subject in config.places_of(pool)
        if pause.kind == PauseKind.REPOSITORY:
            return any(scope.covers(pause.subject) for scope in config.scopes_of(pool))
        return pause.closes_pool(name, pool.backend)

    return [name for name, pool in config.pools.items() if is_affected(name, pool)]


def _resume(config: Config, store: Store, pause: Pause, backoff_keys: list[str]) -> list[str]:
    """End the pause, if there is one, and clear these back-offs. Return what to tell the user."""
    lines = []
    if pause.name in store.pauses:
        store.put(replace(pause, ended_at=clock.now()))
        lines.append(f"Resumed {pause.title}.")
    for key in backoff_keys:
        store.clear_backoff(key)
    if backoff_keys:
        lines.append(f"The next job may try these again: {', '.join(backoff_keys)}.")
    others = [
        f"However, {other.reason}"
        for other in store.pauses.values()
        if _overlap(config, pause, other)
    ]
    if lines:
        return lines + others
    if others:
        return [f"There is no pause of {pause.title} as such.", *others]
    return [f"Nobody has paused {pause.title}.", "If a job is held back, runnerd status says why."]


def _overlap(config: Config, one: Pause, other: Pause) -> bool:
    """Return whether two pauses hold back some of the same jobs."""
    if PauseKind.ALL in (one.kind, other.kind):
        return True
    if one.kind == other.kind:
        return False
    return not set(_pools_affected(config, one)).isdisjoint(_pools_affected(config, other))


def _backoff_keys(config: Config, store: Store) -> dict[Subject, list[str]]:
    """Return the keys of the back-offs that resuming each subject would clear."""
    keys = defaultdict(list)
    for name, pool in config.pools.items():
        for host in dict.fromkeys(("", *config.places_of(pool))):
            sizes = ("", *held_back_sizes(store.backoffs, name, host))
            held = [key for size in sizes if (key := size_key(name, host, size)) in store.backoffs]
            for key in held:
                keys[Subject(PauseKind.POOL, name)].append(key)
                keys[Subject(PauseKind.BACKEND, pool.backend)].append(key)
                keys[EVERYTHING].append(key)
                if host:
                    keys[Subject(PauseKind.HOST, host)].append(key)
    for host in dict.fromkeys(host for _, host in config.places if host):
        if host_key(host) in store.backoffs:
            keys[Subject(PauseKind.HOST, host)].append(host_key(host))
        for gpu, backoff in quarantined_gpus(store.backoffs, host):
            keys[Subject(PauseKind.HOST, host)].append(backoff.name)
            keys[Subject(PauseKind.HOST, gpu)].append(backoff.name)
    for backend in config.backends:
        for node, backoff in quarantined_nodes(store.backoffs, backend):
            keys[Subject(PauseKind.HOST, node)].append(backoff.name)
    return dict(keys)
