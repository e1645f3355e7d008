"""The order in which waiting jobs are served."""

from collections import Counter, defaultdict
from operator import itemgetter

from runnerd.model import Job
from runnerd.planner.routing import Route
from runnerd.planner.snapshot import Snapshot

Demand = tuple[Job, tuple[Route, ...]]


def take_turns(snapshot: Snapshot, oldest_first: list[Demand]) -> list[Demand]:
    """In each pool, the repository with the fewest jobs running goes next.

    Of equals, the one that was served longest ago does, or a pool of one would never change hands.
    """
    lines: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place, (job, routes) in enumerate(oldest_first):
        lines[routes[0].pool, job.repository].append(place)
    if len({repository for _, repository in lines}) < 2:
        return oldest_first

    running = Counter((r.pool, r.repository) for r in snapshot.runners.values() if not r.exited)
    rounds: dict[int, list[int]] = defaultdict(list)
    for key in sorted(lines, key=lambda key: snapshot.served_at.get(key, 0)):
        for turn, place in enumerate(lines[key], running[key]):
            rounds[turn].append(place)
    ordered = sorted(rounds.items(), key=itemgetter(0))
    return [oldest_first[place] for _, places in ordered for place in places]
