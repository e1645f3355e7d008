"""Shapes: how much hardware an allocation asks for, and for how long a job."""

from dataclasses import dataclass

from runnerd.text import counted, span

_KIB_IN = {"K": 1, "M": 1 << 10, "G": 1 << 20, "T": 1 << 30}


def kibibytes(memory: str) -> int:
    """Return the value of a shape's `memory`, such as "60G". It is 0 if that is empty."""
    return int(memory[:-1]) * _KIB_IN[memory[-1]] if memory else 0


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of one allocation. Limits, budgets and usage count shapes.

    A shape is stored with its allocation, so its fields keep their names, and a new field needs a
    default.
    """

    gpus: int = 0  # per node; 0 for a whole host
    cpus: int = 0  # per task; 0 leaves it to the backend
    memory: str = ""  # per node, with a unit, such as "60G"; empty leaves it to the backend
    nodes: int = 1  # the most that the backend may grant
    tasks: int = 1  # per node
    time: float = 0.0  # the longest that a job may run, in seconds; see Pool.lifetime_of
    # GPUs that the pool asks for in its scheduler's own arguments, instead of through `gpus`.
    # This is a total for all nodes, since such a request need not divide evenly among them.
    gpus_in_args: int = 0
    whole_host: bool = False  # the pool has gpus = "all", so the host decides how many
    # How a sized label makes it differ from its pool's own shape, as in "gpus=2/time=30m". The text
    # is written from the parsed numbers, so it is the same however a workflow spelled them.
    size: str = ""
    has_own_time: bool = False  # `time` comes from a label, so max_lifetime does not apply

    def __hash__(self) -> int:
        # The planner hashes a shape for every job in every pass. A string remembers its hash.
        return hash(self.size)

    @property
    def total_gpus(self) -> int:
        """The GPUs on all nodes."""
        return self.gpus * self.nodes or self.gpus_in_args

    @property
    def total_cpus(self) -> int:
        """The CPUs of all tasks on all nodes, or 0 if the backend decides."""
        return self.cpus * self.tasks * self.nodes

    @property
    def has_cpus_or_memory(self) -> bool:
        return bool(self.cpus or self.memory)

    def as_json(self) -> dict[str, int | float | str | None]:
        """Return the keys of a sized label with their values. None is left to the backend."""
        return {
            "gpus": "all" if self.whole_host else self.total_gpus // self.nodes,
            "cpus": self.cpus or None,
            "memory": self.memory or None,
            "nodes": self.nodes,
            "tasks": self.tasks,
            "time": self.time,
        }

    def in_words(self) -> str:
        """Describe it, as in "2 GPUs, 8 CPUs, 120G of memory, for up to 30m"."""
        parts = []
        if self.whole_host:
            parts.append("a whole host")
        elif self.total_gpus:
            parts.append(counted(self.total_gpus // self.nodes, "GPU"))
        if self.tasks > 1:
            each = f" of {counted(self.cpus, 'CPU')}" if self.cpus else ""
            parts.append(f"{self.tasks} tasks{each}")
        elif self.cpus:
            parts.append(counted(self.cpus, "CPU"))
        if self.memory:
            parts.append(f"{self.memory} of memory")
        hardware = ", ".join(parts)
        if self.nodes > 1:
            hardware = f"{self.nodes} nodes" + (f", each with {hardware}" if parts else "")
        return ", ".join(filter(None, [hardware, f"for up to {span(self.time)}"]))

    def can_serve(self, wanted: "Shape") -> bool:
        """Return whether an allocation of this shape gives a job all that `wanted` asks for.

        Nodes and tasks must be the same, since they decide how many ranks a job's launcher starts.
        A job without GPUs does not get an allocation with some, as it would only waste them.
        """
        return (
            (self.nodes, self.tasks) == (wanted.nodes, wanted.tasks)
            and self.whole_host == wanted.whole_host
            and self.time >= wanted.time
            and _is_enough(self.total_gpus, wanted.total_gpus)
            and _is_enough(self.cpus, wanted.cpus)
            and _is_enough(kibibytes(self.memory), kibibytes(wanted.memory))
        )


def _is_enough(held: int, wanted: int) -> bool:
    """0 is compared with nothing else, since it may stand for any default of the backend's."""
    return held >= wanted if wanted else not held
