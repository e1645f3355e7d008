"""Finding PBS's commands on a compute node."""

import os
import shutil


def find(name: str) -> str:
    """Return the command's path, or else its bare name.

    A PBS job does not inherit the PATH on which qsub was found, but it has a copy of that.
    """
    path = os.pathsep.join(os.environ.get(each, os.defpath) for each in ("PATH", "PBS_O_PATH"))
    return shutil.which(name, path=path) or name
