"""A server's queues and nodes, and which of the nodes could serve a request. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from runnerd.agent.pbs import records
from runnerd.agent.pbs.records import Record

_BYTES_IN = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, "p": 1 << 50}
_OUT_OF_SERVICE = re.compile(r"down|offline|unknown|[Ss]tale|maintenance|unresolvable")


def listings(server: str) -> list[list[str]]:
    """Return the command lines whose outputs `Site.parse` takes."""
    if not server:
        return [["qstat", "-B", "-f"], ["qstat", "-Q", "-f"], ["pbsnodes", "-a"]]
    return [
        ["qstat", "-B", "-f", server],
        ["qstat", "-Q", "-f", f"@{server}"],
        ["pbsnodes", "-s", server, "-a"],
    ]


def amount(text: str) -> float | None:
    """Return a number, a size in bytes or a duration in seconds. Any other value gives None."""
    if re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,2}){1,2}", text):
        return float(sum(int(part) * 60**n for n, part in enumerate(reversed(text.split(":")))))
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)(?:([kmgtp]?)b)?", text.lower())
    return float(found[1]) * _BYTES_IN[found[2] or ""] if found else None


def group(record: Record, attribute: str) -> dict[str, str]:
    """Return the resources of an attribute such as "resources_max", by name."""
    prefix = attribute + "."
    return {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)}


@dataclass(frozen=True)
class Node:
    """One node, as pbsnodes shows it."""

    name: str
    record: Record

    @cached_property
    def resources(self) -> dict[str, str]:
        return group(self.record, "resources_available")

    @property
    def host(self) -> str:
        """The value of `host` that asks for this node."""
        return self.resources.get("host", self.name)

    @property
    def is_in_service(self) -> bool:
        return not _OUT_OF_SERVICE.search(self.record.get("state", ""))

    def is_called(self, name: str) -> bool:
        """Return whether this is the node that PBS_NODEFILE lists under that name."""
        return name in (self.name, self.host, self.record.get("Mom"))

    def count(self, resource: str) -> int:
        return int(amount(self.resources.get(resource, "")) or 0)

    def has(self, chunk: Mapping[str, str], less: Mapping[str, str] | None = None) -> bool:
        """Return whether the node has all of these resources, once those in `less` are taken."""
        for name, wanted in chunk.items():
            present = self.resources.get(name, "false" if wanted.lower() == "false" else "")
            needed, total = amount(wanted), amount(present)
            if needed is not None and total is not None:
                if needed > total - (amount((less or {}).get(name, "")) or 0):
                    return False
            elif wanted.lower() not in present.lower().split(","):
                return False
        return True

    def has_room(self, chunk: Mapping[str, str], must_be_empty: bool) -> bool:
        """Return whether the node could start such a chunk now."""
        if self.record.get("state") != "free" or (must_be_empty and self.record.get("jobs")):
            return False
        return self.has(chunk, less=group(self.record, "resources_assigned"))


@dataclass(frozen=True)
class Site:
    """What a server shows to a plain user. Each part is empty if its command has failed."""

    server: Record
    queues: dict[str, Record]
    nodes: list[Node]

    @classmethod
    def parse(cls, server: str, queues: str, nodes: str) -> "Site":
        return cls(
            next(iter(records.parse(server, records.SERVER).values()), {}),
            records.parse(queues, records.QUEUE),
            [Node(*entry) for entry in records.parse(nodes, records.NODE).items()],
        )

    @property
    def keeps_history(self) -> bool:
        return self.server.get("job_history_enable") == "True"

    @property
    def default_queue(self) -> str:
        return self.server.get("default_queue", "")

    def limit(self, queue: str, resource: str) -> str:
        """Return the most of a resource that one job of the queue may ask for, or "" for any."""
        key = f"resources_max.{resource}"
        return self.queues.get(queue, {}).get(key) or self.server.get(key, "")

    def time_limit(self, queue: str) -> float:
        return amount(self.limit(queue, "walltime")) or math.inf

    def destinations(self, queue: str) -> list[str]:
        """Return the queues in which a job that is sent to this one may run."""
        found, seen = [], [queue]
        for name in seen:
            onward = self.queues.get(name, {}).get("route_destinations")
            if onward:
                seen += [each for each in onward.split(",") if each not in seen]
            else:
                found.append(name)
        return found

    def nodes_of(self, queue: str, chunk: Mapping[str, str]) -> list[Node]:
        """Return the nodes that are open to an execution queue, and have what the chunk asks for.

        A site's hooks may narrow those down further.
        """
        defaults = group(self.server, "default_chunk")
        defaults |= group(self.queues.get(queue, {}), "default_chunk")
        own = [node for node in self.nodes if node.record.get("queue") == queue]
        shared = [node for node in self.nodes if not node.record.get("queue")]
        return [node for node in own or shared if node.has({**defaults, **chunk})]

    def possible_nodes(self, queue: str, chunk: Mapping[str, str]) -> list[Node]:
        """Return the same for any queue, wherever that routes the job."""
        found = (node for each in self.destinations(queue) for node in self.nodes_of(each, chunk))
        return list({node.name: node for node in found}.values())

    def replacements(
        self, avoid: Sequence[str], queue: str, chunk: Mapping[str, str]
    ) -> list[Node] | None:
        """Return the nodes that could serve a request in place of those to avoid.

        It is None if PBS would not choose one of those anyway, or if that cannot be told.
        """
        by_queue = [self.nodes_of(each, chunk) for each in self.destinations(queue)]
        names = [{node.name for node in nodes} for nodes in by_queue]
        sure = [node for node in self.nodes if names and all(node.name in each for each in names)]
        others = [node for node in sure if not any(map(node.is_called, avoid))]
        is_at_risk = any(node.is_in_service and any(map(node.is_called, avoid)) for node in sure)
        return others if is_at_risk else None
