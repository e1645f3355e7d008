"""The question of where jobs run: under one of the schedulers, or on plain machines."""

import re

from runnerd.backends.interviews import Hardware, ask_for_gpus
from runnerd.backends.plugins.interviews import Unusable
from runnerd.config.backends import LOCAL, split_target
from runnerd.config.locate import ConfigError
from runnerd.init.answers import BOXES
from runnerd.init.detection import Detected
from runnerd.questions import Questions, one_of

_GPU_TOOLS = ["nvidia-smi", "amd-smi", "rocm-smi"]
_GPU_MODEL = re.compile(r"[A-Za-z]*[0-9]{2,}\w*|[A-Z][0-9]\w*")  # such as A100, MI250X or L4


def ask_for_hardware(questions: Questions, detected: Detected) -> Hardware:
    """Ask where jobs run, and then that backend's own questions."""
    flags, chosen = questions.flags, _ask_for_backend(questions, detected)
    if chosen not in detected.clusters:
        schedulers = f"--backend {' or '.join(detected.clusters)}"
        if _has_scheduler_flags(questions):
            raise ConfigError(f"--partition, --account and --gpu-type are for {schedulers}")
        if flags.cpus or flags.memory:
            raise ConfigError(f"--cpus and --memory are for {schedulers}")
        return _ask_about_boxes(questions, detected)
    cluster, machines = detected.clusters[chosen], detected.machines
    if machines and len(machines.targets) > 1:
        raise ConfigError("--ssh: a cluster is reached through one login node, so name only one")
    if cluster.missing_program and not isinstance(cluster, Unusable):  # its `ask` says more
        where, fix = "", "run this on a login node"
        if machines:
            where, fix = f" on {machines.targets[0]}", "name a login node"
        raise ConfigError(
            f"{cluster.missing_program} is not on PATH{where}",
            code="scheduler-missing",
            fix=f'{fix}, or pass --prologue "module load {chosen}"',
        )
    hardware = cluster.ask(questions)
    if machines:
        hardware.backend["ssh"] = machines.targets[0]
    return hardware


def _has_scheduler_flags(questions: Questions) -> bool:
    return bool(questions.flags.partition or questions.flags.account or questions.flags.gpu_type)


def _ask_for_backend(questions: Questions, detected: Detected) -> str:
    """Return a scheduler's type, or else LOCAL or BOXES. It asks only if there is a real choice."""
    clusters, machines = detected.clusters, detected.machines
    no_scheduler = BOXES if machines else LOCAL
    installed = [name for name, cluster in clusters.items() if not cluster.missing_program]
    responding = [name for name in installed if clusters[name].responds]
    default: str | None
    if _has_scheduler_flags(questions):
        default, is_obvious = [*responding, *installed, *clusters][0], len(responding) < 2
    elif machines and len(machines.targets) > 1:
        default, is_obvious = BOXES, True
    elif responding:
        default, is_obvious = responding[0], len(responding) == 1 and not detected.inventory.gpus
    elif installed:
        # The scheduler may be down for a moment, and a guess could put jobs on a login node.
        default, is_obvious = None, False
    else:
        default, is_obvious = no_scheduler, True
    choices = [*clusters, no_scheduler]
    question = f"Where jobs run, {' or '.join(choices)}"
    return questions.answer("backend", question, default, one_of(choices), is_obvious)


def _ask_about_boxes(questions: Questions, detected: Detected) -> Hardware:
    """Ask about machines that have no scheduler: this one, or those that init has been given."""
    hardware = Hardware(backend_name=LOCAL, backend={}, pool_name="cpu")
    inventories, where = [detected.inventory], "this machine"
    if machines := detected.machines:
        first, *others = machines.targets
        short_name = re.match(r"[A-Za-z][A-Za-z0-9_-]{0,29}", split_target(first)[1])
        hardware.backend_name = short_name[0] if short_name and not others else "boxes"
        hardware.backend = {"type": BOXES, "hosts": list(machines.targets)}
        inventories = list(machines.inventories.values())
        where = "the largest of these hosts" if others else first
    gpus = detected.inventory.gpus
    if count := ask_for_gpus(questions, len(gpus) if inventories else None, where):
        model = _GPU_MODEL.search(gpus[0].name) if gpus else None
        hardware.pool_name = model[0] if model and not model[0].isdecimal() else "gpu"
        hardware.pool = {"gpus": count}
        hardware.programs = [*_GPU_TOOLS]
        if gpus:
            max_runners = sum(len(inventory.gpus) // count for inventory in inventories)
            hardware.pool |= {"max_runners": max_runners, "limits": {"gpus": len(gpus)}}
    return hardware
