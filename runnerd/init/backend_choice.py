"""Which machines init is to look at: this one, new ones over SSH, or an existing backend's."""

from typing import NamedTuple

from runnerd.backends import registry
from runnerd.config.backends import LOCAL, BackendBase, split_target
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.init.answers import BOXES
from runnerd.init.detection import scheduler_types
from runnerd.questions import Flags, Questions, one_of

_OVER_SSH = "ssh"  # the answer for a new backend on other machines
_SSH_FLAGS = ("ssh_config", "ssh_client")
_BACKEND_FLAGS = ("backend_name", "work_dir", "runner_dir", *_SSH_FLAGS)


class Choice(NamedTuple):
    """Where the new pool's jobs run."""

    targets: tuple[str, ...]  # empty for a new backend on this machine
    settings: BackendBase  # how to reach the targets
    existing: str = ""  # the backend's name, if the config already has it


def for_first_config(questions: Questions, prologue: str) -> Choice:
    """Choose this machine, unless there is --ssh."""
    flags = questions.flags
    if flags.ssh is not None or flags.backend in (_OVER_SSH, BOXES):
        return _ask_for_machines(questions, prologue, taken={})
    if given := flags.first_given(_SSH_FLAGS):
        raise ConfigError(f"{given} needs --ssh")
    return Choice((), BackendBase(prologue=prologue))


def for_addition(questions: Questions, prologue: str, config: Config) -> Choice:
    """Ask whether the pool is for one of the config's backends, or for a new one."""
    flags = questions.flags
    types = {*registry.TYPES, *scheduler_types()}
    if flags.ssh is not None and flags.backend in config.backends.keys() - types:
        raise ConfigError(
            f"--ssh is for a new backend, and init does not change backend {flags.backend}",
            fix="leave out one of --ssh and --backend, or edit that backend yourself",
        )
    chosen = _OVER_SSH if flags.ssh is not None else _ask_for_backend(questions, config)
    if flags.ssh is None and chosen in config.backends:
        return _existing(flags, prologue, chosen, config.backends[chosen])
    if chosen in (_OVER_SSH, BOXES):
        backends = config.backends.items()
        taken = {target: name for name, one in backends for target in one.targets.values()}
        return _ask_for_machines(questions, prologue, taken)
    flags.backend = chosen
    return for_first_config(questions, prologue)


def _ask_for_backend(questions: Questions, config: Config) -> str:
    """Return the name of one of the config's backends, or else a kind of new backend."""
    names = list(config.backends)
    new = [kind for kind in (_OVER_SSH, *scheduler_types(), LOCAL) if kind not in names]
    question = f"Backend for the pool: {', '.join(names)}, or for a new one {' or '.join(new)}"
    default = names[0] if len(names) == 1 else None
    chosen = questions.answer("backend", question, default, one_of([*names, *new, BOXES]))
    # `--backend slurm` is how the first config got its cluster, so it means that cluster again.
    alike = [name for name, settings in config.backends.items() if settings.type == chosen]
    if chosen not in names and alike and not questions.flags.backend_name:
        if len(alike) > 1:
            raise ConfigError(f"--backend: name one of {', '.join(alike)}")
        return alike[0]
    return chosen


def _existing(flags: Flags, prologue: str, name: str, settings: BackendBase) -> Choice:
    if given := "--prologue" if prologue else flags.first_given(_BACKEND_FLAGS):
        raise ConfigError(f"{given} is for a new backend, and init does not change backend {name}")
    if settings.traits.makes_machines:
        raise ConfigError(
            f"init cannot write a pool for {settings.traits.name}",
            fix=f"copy one of the pools of backend {name} in an editor",
        )
    flags.backend = settings.type
    return Choice(tuple(settings.targets.values()), settings, name)


def _ask_for_machines(questions: Questions, prologue: str, taken: dict[str, str]) -> Choice:
    """Ask for the machines of a new backend. `taken` has the backend of each that is in use."""

    def parse(text: str) -> tuple[str, ...]:
        targets = tuple(dict.fromkeys(text.replace(",", " ").split())) or ("",)
        for target in targets:
            split_target(target)
            if backend := taken.get(target):
                raise ValueError(
                    f"backend {backend} has {target} already; "
                    f"add a pool to it with --backend {backend}, and no --ssh"
                )
        return targets

    flags = questions.flags
    question = "A cluster's login node, or GPU boxes with commas between, as [user@]host[:port]"
    targets = questions.answer("ssh", question, None, parse)
    if flags.backend == _OVER_SSH:  # which leaves open what is there
        flags.backend = None
    settings = {
        "prologue": prologue,
        "ssh_config": flags.ssh_config,
        "ssh_client": flags.ssh_client,
    }
    given = {key: value for key, value in settings.items() if value}
    return Choice(targets, BackendBase.model_validate(given))
