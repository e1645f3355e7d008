"""A pool's `pbs` table."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, field_validator

from runnerd.config.backends.batch import BatchOptions
from runnerd.config.fields import MayBeUnquoted, Several, Text, Word
from runnerd.config.pbs import args as qsub_args
from runnerd.model.shapes import Shape

# The resources of a chunk that the pool's own keys decide.
_FROM_KEYS = ("ngpus", "ncpus", "mem", "mpiprocs", "ompthreads")


class PbsOptions(BatchOptions):
    """What a pool asks of PBS, beside its size."""

    account: Annotated[Word, MayBeUnquoted] | None = None
    queue: Annotated[Word, MayBeUnquoted] | None = None
    chunk: dict[str, Annotated[Text, MayBeUnquoted]] = Field(default_factory=dict)
    whole_nodes: bool = False
    args: Several[Text] = ()

    @field_validator("queue")
    @classmethod
    def _check_queue(cls, queue: str) -> str:
        if not re.fullmatch(r"(\w[\w.-]*)?(@\w[\w.-]*)?", queue):
            raise ValueError("should be one queue, as QUEUE or QUEUE@SERVER")
        return queue

    @field_validator("chunk")
    @classmethod
    def _check_chunk(cls, chunk: dict[str, str]) -> dict[str, str]:
        for name, value in chunk.items():
            if not re.fullmatch(r"[A-Za-z][\w-]*", name):
                raise ValueError(f"{name!r} is not the name of a resource")
            if name.lower() in _FROM_KEYS:
                raise ValueError(f"{name} is not allowed: {qsub_args.why_reserved('-l', name)}")
            if not re.fullmatch(r"""[^\s:+=,"']+""", value):
                raise ValueError(f"{name} should be one word, without any of : + = ,")
        return chunk

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        qsub_args.check(args)
        return args

    @property
    def queue_name(self) -> str:
        """The queue without its server, or "" for the server's default queue."""
        return (self.queue or "").partition("@")[0]

    @property
    def server(self) -> str:
        """The server that `queue` names, or "" for the login node's default."""
        return (self.queue or "").partition("@")[2]

    @property
    def place(self) -> str:
        """The value of `-l place` in `args`, or "" if they have none."""
        return qsub_args.resources(self.args).get("place", "")

    def chunk_for(self, shape: Shape) -> dict[str, str]:
        """Return the resources to ask for on each node."""
        chunk: dict[str, object] = {}
        if not self.whole_nodes:
            if shape.cpus or shape.tasks > 1:
                chunk["ncpus"] = (shape.cpus or 1) * shape.tasks
            if shape.memory:
                chunk["mem"] = shape.memory.lower() + "b"
            if shape.gpus:
                chunk["ngpus"] = shape.gpus
        if shape.tasks > 1:
            chunk["mpiprocs"] = shape.tasks
            if shape.cpus:  # or each task would start a thread for every CPU of the chunk
                chunk["ompthreads"] = shape.cpus
        return {name: str(value) for name, value in chunk.items()} | self.chunk

    def rival_of(self, key: str) -> str:
        return "pbs.whole_nodes" if self.whole_nodes and key in ("gpus", "cpus", "memory") else ""

    def problems_with_several_nodes(self) -> Iterator[str]:
        """Yield the mistakes that matter if a job may have more than one node."""
        if self.place and "scatter" not in self.place.split(":"):
            yield "pbs.args: -l place needs scatter, or PBS may put several nodes' worth on one"
        for name in sorted({"host", "vnode"} & self.chunk.keys()):
            yield f"pbs.chunk: {name} names one node, and a job may ask for several"
