"""What a config can say about Grid Engine."""

from runnerd import plugin
from runnerd.plugin import Several, Text, Word


class Settings(plugin.BatchSettings):
    """A [backends.NAME] section with type = "gridengine". It has only the usual keys."""

    # These say where the master is, so they pass from the daemon's environment to the commands.
    inherited_variables = plugin.InheritedVariables(
        kept=("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT")
    )


class Options(plugin.BatchOptions):
    """A pool's table `gridengine`."""

    queue: Word | None = None
    project: Word | None = None
    # Each site chooses these three names itself.
    parallel_environment: Word = "smp"
    gpu_resource: Word = "gpu"
    # Not h_vmem, which limits address space: GitHub's runner reserves far more than it uses.
    memory_resource: Word = "mem_free"
    args: Several[Text] = ()  # more words for qsub
