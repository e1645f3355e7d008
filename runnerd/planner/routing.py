"""Which pools may serve a job, and in what order."""

from dataclasses import dataclass
from typing import NamedTuple

from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.model import Job, Origin

GENERIC_LABELS = frozenset({"self-hosted", "linux", "x64", "arm64"})


class Route(NamedTuple):
    pool: str
    scope: str


@dataclass(frozen=True)
class Routing:
    routes: tuple[Route, ...] = ()
    reason: str = ""  # why there is none


class Router:
    """Remembers its answers, since the jobs of a matrix all ask the same."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._pools = sorted(config.pools.items(), key=lambda item: item[1].has_accelerators)
        self._known: dict[tuple[str, frozenset[str], Origin | None], Routing] = {}

    def route(self, job: Job) -> Routing:
        key = (job.repository, job.labels, job.origin)
        if (routing := self._known.get(key)) is None:
            routing = self._known[key] = self._route(*key)
        return routing

    def _route(self, repository: str, labels: frozenset[str], origin: Origin | None) -> Routing:
        if not labels:
            return Routing(reason="it names no labels")
        routes, objections = [], []
        for name, pool in self._pools:
            if not labels <= pool.label_set:
                continue
            scopes = [s.name for s in self._config.scopes_of(pool) if s.covers(repository)]
            objection = _objection(pool, labels, origin) if scopes else f"serves no {repository}"
            if objection:
                objections.append(f"pool {name} {objection}")
            else:
                routes += [Route(name, scope) for scope in scopes]
        if routes:
            return Routing(tuple(routes))
        return Routing(reason="; ".join(objections) or self._nearest_miss(labels))

    def _nearest_miss(self, labels: frozenset[str]) -> str:
        name, pool = min(self._pools, key=lambda item: len(labels - item[1].label_set))
        missing = labels - pool.label_set
        if missing == labels:
            return f"no pool has its labels ({', '.join(sorted(labels))})"
        return f"no pool has all its labels; {name} lacks {', '.join(sorted(missing))}"


def _objection(pool: Pool, labels: frozenset[str], origin: Origin | None) -> str:
    if pool.has_accelerators and labels <= GENERIC_LABELS and pool.label_set - GENERIC_LABELS:
        return "has accelerators, and the job names only generic labels"
    if origin is None:
        return "waits to learn from GitHub where its code came from"
    if origin.event in pool.refused_events:
        return f"does not trust {origin.event} events (see allow_events)"
    if origin.fork and not pool.allow_forks:
        return "does not trust forks (see allow_forks)"
    return ""


def overlaps(config: Config) -> list[tuple[str, str]]:
    """Pairs of a plain pool and one with accelerators whose runners could take its jobs."""
    return [
        (plain_name, name)
        for plain_name, plain in config.pools.items()
        for name, pool in config.pools.items()
        if pool.has_accelerators
        and not plain.has_accelerators
        and plain.label_set <= pool.label_set
    ]
