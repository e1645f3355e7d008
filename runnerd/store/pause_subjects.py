"""Working out what the name in `runnerd pause NAME` or `runnerd resume NAME` means."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from runnerd.config.fields import suggest
from runnerd.config.github import scope_name
from runnerd.config.settings import Config
from runnerd.model import quarantined_nodes
from runnerd.model.errors import RunnerdError
from runnerd.model.pauses import PauseKind, pause_name
from runnerd.store.records import Store

_KINDS_IN_WORDS = {
    "pause": "pool, host, backend or repository",
    "resume": "pool, host, backend, repository or quarantined node",
}


class Subject(NamedTuple):
    """Something that can be paused or resumed."""

    kind: str  # a PauseKind; a TPU zone, a scheduler's node and a GPU count as hosts
    name: str


EVERYTHING = Subject(PauseKind.ALL, "")


class BadName(RunnerdError):
    code = "name-unknown"


def find(
    config: Config, store: Store, verb: str, given: Subject, held_back: Iterable[Subject]
) -> Subject:
    """Return what is meant by `given`, whose kind may be empty. Raises BadName if that is unclear.

    `held_back` are the subjects with a back-off, which can be resumed even if nothing is paused.
    """
    if given.kind == PauseKind.ALL:
        return EVERYTHING
    repository = _as_repository(given.name)
    known = _in_config(config)
    if repository and any(scope.covers(repository) for scope in config.github.scopes):
        known.append(Subject(PauseKind.REPOSITORY, repository))
    if verb == "resume":  # what is paused may have been removed from the config meanwhile
        known += [Subject(pause.kind, pause.subject) for pause in store.pauses.values()]
        known += held_back
    known = [one for one in known if one != EVERYTHING and given.kind in ("", one.kind)]
    matches = {
        one for one in known if one.name == given.name or one == (PauseKind.REPOSITORY, repository)
    }
    if not matches:
        raise _unknown_name(config, store, verb, given, known)
    if verb == "resume":
        matches = {one for one in matches if pause_name(*one) in store.pauses} or matches
    # A backend is often called like its pool or its host, and scripts that name those must work.
    matches = {one for one in matches if one.kind in (PauseKind.POOL, PauseKind.HOST)} or matches
    if len(matches) > 1:
        kinds = sorted((one.kind for one in matches), reverse=True)
        raise BadName(
            f"{given.name} is both a {' and a '.join(kinds)}",
            code="name-ambiguous",
            fix=f"add --{' or --'.join(kinds)}",
        )
    return matches.pop()


def _in_config(config: Config) -> list[Subject]:
    patterns = (pattern for scope in config.github.scopes for pattern in scope.patterns)
    return [
        *(Subject(PauseKind.POOL, name) for name in config.pools),
        *(Subject(PauseKind.HOST, host) for _, host in config.places if host),
        *(Subject(PauseKind.BACKEND, name) for name in config.backends),
        *(Subject(PauseKind.REPOSITORY, name) for name in patterns if "*" not in name),
    ]


def _as_repository(text: str) -> str:
    """Return the owner/repo in a name or a pasted address, in lower case, or "" if it has none."""
    with contextlib.suppress(ValueError):
        if "/" in (name := scope_name(text)):
            return name
    return ""


def _unknown_name(
    config: Config, store: Store, verb: str, given: Subject, known: list[Subject]
) -> BadName:
    kind, name = given
    for backend, settings in config.backends.items() if verb == "pause" else ():
        if name in dict(quarantined_nodes(store.backoffs, backend)):
            return BadName(
                f"{name} is a {settings.traits.name} node, which cannot be paused",
                code="node-not-pausable",
                fix=f"{settings.how_to_exclude(name)}, and run runnerd reload",
            )
    repository = _as_repository(name)
    hint = _nearest(repository or name, known)
    if repository and kind in ("", PauseKind.REPOSITORY):
        return BadName(f"github.scopes does not cover {repository}{hint}")
    if name.lower() in ("all", "*"):
        hint = f"; for all pools, run: runnerd {verb} --all"
    elif kind == PauseKind.REPOSITORY and not hint:
        hint = "; write it as OWNER/REPO"
    return BadName(f"there is no {kind or _KINDS_IN_WORDS[verb]} {name}{hint}")


def _nearest(name: str, known: list[Subject]) -> str:
    """Suggest a name as `suggest` does, and also for a wrong letter case or a missing owner."""
    for one in known:
        if name.lower() in (one.name.lower(), one.name.partition("/")[2]):
            return f"; did you mean {one.name}?"
    return suggest(name, (one.name for one in known))
