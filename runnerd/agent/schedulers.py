"""The agent's registry of schedulers: it finds the `Scheduler` for an allocation.

A scheduler needs a line here only if its profile names an `extension`.
"""

from typing import Dict, Type

from . import messages
from .htcondor.extension import HTCondor
from .pbs.extension import Pbs
from .scheduler import Scheduler
from .slurm.extension import Slurm
from .slurm.profile import PROFILE as SLURM_PROFILE

_EXTENSIONS: Dict[str, Type[Scheduler]] = {"slurm": Slurm, "htcondor": HTCondor, "pbs": Pbs}

# Used where no profile is given. Daemons wrote specs without one while Slurm was the only
# scheduler. A plain host has none either, yet it may be a login node, whose jobs can submit to
# Slurm. Where Slurm's commands and variables are absent, this does nothing.
DEFAULT: Scheduler = Slurm(SLURM_PROFILE)


def for_spec(spec: messages.Spec) -> Scheduler:
    profile = spec.scheduler
    if not profile.name:
        return DEFAULT
    return _EXTENSIONS.get(profile.extension, Scheduler)(profile)
