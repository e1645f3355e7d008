"""What is sent to a bare bash to turn it into the relay."""

import functools
import hashlib
import json
import shlex
from importlib import resources

# Inherited options would change our requests or hide our allocations from squeue. The variables
# of a Slurm job that we run in would confuse srun, and its GPUs are not our runners'.
_CLEAN = r"""
for name in ${!SBATCH_@} ${!SQUEUE_@} ${!SCANCEL_@} ${!SRUN_@} ${!SALLOC_@} ${!SLURM_@}; do
    [[ $name == SLURM_CONF* ]] || unset "$name"
done
unset SLURMD_NODENAME {CUDA,ROCR,HIP}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
unset SSH_AUTH_SOCK GITHUB_TOKEN GH_TOKEN ${!RUNNERD_@}
"""

# The site's profile defines `module` and may put Slurm on PATH. The user's own is left alone:
# it may well start another shell.
_PROFILE = """
inherited_path=$PATH
[ -r /etc/profile ] && . /etc/profile </dev/null >/dev/null 2>&1
PATH=$inherited_path:$PATH
"""

_FIRST_STAGE = """\
import json, sys
sys.version_info >= (3, 6) or sys.exit("the backend's python must be 3.6 or later")
runnerd = json.loads(sys.stdin.buffer.readline().decode())
exec(runnerd["sources"]["bundle.py"])
boot(**runnerd)
"""


def _run_prologue(prologue: str) -> str:
    if not prologue:
        return ""
    failed = "{ echo 'the prologue failed' >&2; exit 1; }"
    return f"eval {shlex.quote(prologue)} </dev/null || {failed}\n"


def agent_script(prologue: str, command: str) -> str:
    """Bash that prepares an agent's environment and becomes `command`."""
    return f"#!/bin/bash\n{_PROFILE if prologue else ''}{_run_prologue(prologue)}exec {command}\n"


def python_command(python: str) -> str:
    if python.startswith("~/"):
        return f"~/{shlex.quote(python[2:])} -I -S"
    return f"{shlex.quote(python)} -I -S"


def relay_input(prologue: str, python: str, work_dir: str) -> bytes:
    """A script, which the braces make bash read whole, and then the first line of its input."""
    start = f"exec {python_command(python)} -c {shlex.quote(_FIRST_STAGE)}"
    script = f"{{{_PROFILE}{_CLEAN}{_run_prologue(prologue)}{start}\n}}\n"
    digest = hashlib.sha256(json.dumps(sources(), sort_keys=True).encode()).hexdigest()[:16]
    arguments = json.dumps({"work_dir": work_dir, "digest": digest, "sources": sources()})
    return f"{script}{arguments}\n".encode()


@functools.cache
def sources() -> dict[str, str]:
    files = resources.files("runnerd.agent").iterdir()
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith(".py")}
