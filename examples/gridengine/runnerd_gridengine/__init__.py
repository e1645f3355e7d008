"""Grid Engine as a scheduler for runnerd."""

from runnerd.plugin import Plugin
from runnerd_gridengine.dialect import GridEngine
from runnerd_gridengine.settings import Options, Settings

PLUGIN = Plugin(
    dialect=GridEngine(),
    # PBS has the first three too, so qconf is what tells `runnerd init` which scheduler this is.
    programs=["qsub", "qstat", "qdel", "qconf"],
    options=Options,
    settings=Settings,
)
