"""Settling each answer: by its flag, by a question, or by its default."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from runnerd.config.backends import BackendBase
from runnerd.config.containers import Container
from runnerd.config.fields import suggest
from runnerd.config.github import GitHub, Scope, scope_name
from runnerd.config.locate import ConfigError, local_path, read_text
from runnerd.config.pools import Pool, SlurmOptions
from runnerd.onboarding import survey
from runnerd.onboarding.partitions import Partition
from runnerd.onboarding.survey import Survey
from runnerd.text import span

T = TypeVar("T")

GITHUB = "https://github.com"
_IMAGE = "buildpack-deps:bookworm"  # git, curl and compilers
_NONE = "none"


@dataclass
class Flags:
    scope: str | None = None
    repositories: str | None = None
    url: str | None = None
    token: str | None = field(default=None, repr=False)  # as read from stdin
    token_file: Path | None = None
    app_id: str | None = None
    private_key_file: Path | None = None
    backend: str | None = None
    partition: str | None = None
    account: str | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    engine: str | None = None
    image: str | None = None
    labels: str | None = None
    work_dir: str | None = None
    runner_dir: str | None = None
    allow_unconfined: bool = False


@dataclass
class Answers:
    url: str
    scope: Scope
    app_id: str | None
    secret: str = field(repr=False)
    on_slurm: bool = False
    name: str = ""  # the pool's
    backend: dict[str, Any] = field(default_factory=dict)
    pool: dict[str, Any] = field(default_factory=dict)
    partition: Partition | None = None


class Terminal(Protocol):
    def ask(self, question: str, default: str | None, secret: bool = False) -> str: ...

    def tell(self, text: str) -> None: ...


class Interview:
    def __init__(self, flags: Flags, seen: Survey, terminal: Terminal | None, yes: bool) -> None:
        """Without a terminal, or with `yes`, a default stands."""
        self._flags = flags
        self._seen = seen
        self._terminal = terminal
        self._yes = yes
        self._pasted = ""  # the scope as it was given, which may name its host

    def run(self, stored_token: Path) -> Answers:
        scope = self._scope()
        url = self._url(scope)
        answers = Answers(url, scope, self._flags.app_id, self._secret(url, scope, stored_token))
        answers.on_slurm = self._backend() == "slurm"
        hardware = self._slurm(answers) if answers.on_slurm else self._this_machine(answers)
        self._container(answers)
        answers.name = re.sub(r"[^a-z0-9_.-]", "-", hardware.lower())[:30]
        default = ",".join(["self-hosted", "linux", answers.name])
        answers.pool["labels"] = self._settle("labels", "Labels for runs-on", default, _labels)
        self._directories(answers)
        return answers

    def _settle(
        self,
        name: str,
        question: str,
        default: str | None,
        parse: Callable[[str], T],
        obvious: bool = False,
    ) -> T:
        """`parse` raises ValueError. An `obvious` default is not worth a question."""
        given, flag = getattr(self._flags, name), "--" + name.replace("_", "-")
        takes_default = default is not None and (obvious or self._yes)
        while given is None and self._terminal and not takes_default:
            try:
                return parse(self._terminal.ask(question, default))
            except ValueError as error:
                self._terminal.tell(_wording(error))
        if given is None and default is None:
            raise ConfigError(f"there is no terminal to ask on; pass {flag} ({question})")
        try:
            return parse(str(default if given is None else given).strip())
        except ValueError as error:
            raise ConfigError(f"{flag}: {_wording(error)}") from None

    # GitHub

    def _scope(self) -> Scope:
        known = self._seen.remote.repository if self._seen.remote else None

        def parse(text: str) -> str:
            self._pasted = text
            return scope_name(text)

        name = self._settle("scope", "GitHub owner/repo, or organisation", known, parse)
        if "/" in name and not name.startswith("enterprises/"):
            if self._flags.repositories:
                raise ConfigError("--repositories is for an organisation or an enterprise")
            return Scope(name=name)
        default = known.partition("/")[2] if known and known.startswith(f"{name}/") else None
        return self._settle(
            "repositories",
            "Its repositories to serve, with commas, or *",
            default,
            lambda text: Scope(name=name, repositories=tuple(_listed(text))),
        )

    def _url(self, scope: Scope) -> str:
        def parse(text: str) -> str:
            url = text if "://" in text else f"https://{text}"
            return GitHub.model_validate({"url": url, "scopes": "a/b", "token": "-"}).url

        pasted = re.match(r"https?://[^/]+|git@([^:]+)", self._pasted)
        remote, default = self._seen.remote, GITHUB
        if pasted:
            default = pasted[1] or pasted[0]
        elif remote and scope.covers(remote.repository):
            default = remote.url
        obvious = bool(pasted) or default == GITHUB
        return self._settle("url", "GitHub's address", default or GITHUB, parse, obvious)

    def _secret(self, url: str, scope: Scope, stored: Path) -> str:
        flags = self._flags
        if flags.private_key_file:
            key = read_text(local_path(str(flags.private_key_file), Path())).strip()
            if "PRIVATE KEY-----" not in key:
                raise ConfigError(f"--private-key-file: {flags.private_key_file} is no .pem file")
            return key
        if flags.token is not None:
            return _token(flags.token, "stdin")
        if path := flags.token_file:
            return _token(read_text(local_path(str(path), Path())), str(path))
        if token := os.environ.get("GITHUB_TOKEN", "").strip():
            return _token(token, "GITHUB_TOKEN")
        if os.path.exists(stored):  # of an earlier config
            return _token(read_text(stored), str(stored))
        if not self._terminal:
            raise ConfigError(
                "there is no terminal to ask for the token on; pass --token-file or "
                "--token-stdin, set GITHUB_TOKEN, or pass --app-id with --private-key-file"
            )
        needs = '"Administration: write"' if scope.is_repository else '"Self-hosted runners: write"'
        needs, page = f'{needs} and "Actions: read"', "personal-access-tokens/new"
        if scope.is_enterprise:
            needs, page = "manage_runners:enterprise and repo", "tokens/new"
        self._terminal.tell(f"A token needs {needs}. Make one at {url}/settings/{page}")
        while True:
            try:
                return _token(self._terminal.ask("Token (not shown)", None, True), "the answer")
            except ConfigError as error:
                self._terminal.tell(str(error))

    # Hardware

    def _backend(self) -> str:
        flags, seen = self._flags, self._seen
        for_slurm = flags.partition or flags.account or flags.gpu_type
        is_obvious = bool(for_slurm or not seen.has_slurm or (seen.partitions and not self._gpus))
        # Where Slurm does not answer, a guess could put jobs on a login node.
        default = "slurm" if for_slurm or seen.partitions else None if seen.has_slurm else "local"
        question, choices = "Where jobs run, slurm or local", ["slurm", "local"]
        backend = self._settle("backend", question, default, _one_of(choices), is_obvious)
        if backend == "local" and for_slurm:
            raise ConfigError("--partition, --account and --gpu-type are for --backend slurm")
        if backend == "slurm" and not seen.has_slurm:
            raise ConfigError(
                "sbatch is not on PATH; run this on a login node, "
                'or pass --prologue "module load slurm"'
            )
        return backend

    @property
    def _gpus(self) -> int:
        return len(self._seen.inventory.gpus)

    def _this_machine(self, answers: Answers) -> str:
        count = self._count(self._gpus, "this machine")
        if not count:
            return "cpu"
        answers.pool |= {"gpus": count, "max_runners": self._gpus // count}
        model = re.search(r"[A-Za-z]*[0-9]{2,}\w*|[A-Z][0-9]\w*", self._seen.inventory.gpus[0].name)
        return model[0] if model and not model[0].isdecimal() else "gpu"

    def _count(self, most: int | None, where: str) -> int:
        def parse(text: str) -> int:
            if not re.fullmatch(r"[0-9]{1,4}", text):
                raise ValueError("should be a whole number")
            if most is not None and int(text) > most:
                raise ValueError(f"{where} has {most or 'no'} GPU{'s' * (most != 1)}")
            return int(text)

        default = "1" if most or self._flags.gpu_type else "0"
        return self._settle("gpus", "GPUs for each job", default, parse, obvious=most == 0)

    def _slurm(self, answers: Answers) -> str:
        options = {"partition": self._partition(), "account": self._account()}
        partition = answers.partition = self._seen.partitions.get(options["partition"])
        gpu_type, most = "", None
        if self._flags.gpus == 0 and self._flags.gpu_type:
            raise ConfigError("--gpu-type needs a count; pass --gpus 1")
        if self._flags.gpus != 0:
            types = partition.gpu_types if partition else []
            parse = _one_of([*types, "any"]) if partition else _slurm_word("gpu_type")
            question = f"GPU type ({', '.join(types)} or any)"
            gpu_type = self._settle("gpu_type", question, [*types, "any"][0], parse, len(types) < 2)
            gpu_type = "" if gpu_type == "any" else gpu_type
        if partition:
            most = partition.most_gpus(gpu_type)
        count = self._count(most, f"the largest such node of {options['partition']}")
        if count:
            answers.pool["gpus"], options["gpu_type"] = count, gpu_type
        answers.pool["slurm"] = {key: value for key, value in options.items() if value}
        return (gpu_type or "gpu") if count else "cpu"

    def _partition(self) -> str:
        known, flags = self._seen.partitions, self._flags
        if not known:
            return self._settle("partition", "Slurm partition", None, _slurm_word("partition"))

        def merit(partition: Partition) -> tuple[bool, ...]:
            most = partition.most_gpus(flags.gpu_type)
            fits = not most if flags.gpus == 0 else most >= (flags.gpus or 1)
            return fits, partition.state == "up", partition.is_default, partition.limit >= 7200

        best = max(known.values(), key=merit).name
        return self._settle("partition", "Slurm partition", best, _one_of([*known]), len(known) < 2)

    def _account(self) -> str:
        accounts = self._seen.accounts
        parse = _one_of(accounts) if accounts else _slurm_word("account")
        question = f"Slurm account ({', '.join(accounts)})"
        return self._settle("account", question, [*accounts, ""][0], parse, len(accounts) < 2)

    # The rest

    def _container(self, answers: Answers) -> None:
        flags, found = self._flags, self._seen.engines
        if flags.allow_unconfined and not flags.image and flags.engine in (None, _NONE):
            answers.pool["allow_unconfined"] = True
            return
        if flags.engine == _NONE or not (found or flags.engine):
            self._accept_unconfined()
            answers.pool["allow_unconfined"] = True
            return
        choices = _one_of(list(survey.ENGINES))
        engine = self._settle("engine", "", [*found, ""][0], choices, obvious=True)
        takes_names = engine in ("docker", "podman")

        def parse(text: str) -> str:
            if not takes_names and not text.startswith(("/", "~/")) and "://" not in text:
                is_file = os.path.exists(text) or text.endswith(".sif") or text.startswith(".")
                text = os.path.abspath(text) if is_file else f"docker://{text}"
            return Container.model_validate({"engine": engine, "image": text}).image

        default = f"docker.io/library/{_IMAGE}" if takes_names else f"docker://{_IMAGE}"
        image = self._settle("image", f"Image for jobs, run by {engine}", default, parse)
        answers.pool["container"] = {"engine": engine, "image": image}

    def _accept_unconfined(self) -> None:
        problem = "without a container, jobs run as you and can read the daemon's secrets"
        if self._flags.image:
            raise ConfigError("--image needs an engine; pass --engine, or load one with --prologue")
        if self._terminal and not self._yes:
            self._terminal.tell(problem.capitalize() + ".")
            if self._terminal.ask("Accept that? yes or no", "no").lower() in ("y", "yes"):
                return
        raise ConfigError(
            f'{problem}; load an engine, as in --prologue "module load apptainer", '
            "or accept that with --allow-unconfined"
        )

    def _directories(self, answers: Answers) -> None:
        def directory(text: str) -> str | None:
            path = text if not text or text.startswith("~/") else str(local_path(text, Path()))
            return BackendBase(work_dir=path).work_dir if path else None

        scratch = os.environ.get("SCRATCH", "") if answers.on_slurm else ""
        default = f"{scratch}/runnerd" if os.path.isdir(scratch) else ""
        question = "Directory for images and workspaces, shared with the nodes"
        answers.backend["work_dir"] = self._settle(
            "work_dir", question, default, directory, obvious=not default
        )
        answers.backend["runner_dir"] = self._settle("runner_dir", "", "", directory, obvious=True)
        programs = ["sbatch", "srun"] if answers.on_slurm else []
        programs += [answers.pool["container"]["engine"]] if "container" in answers.pool else []
        if answers.pool.get("gpus") and not answers.on_slurm:
            programs += ["nvidia-smi", "amd-smi", "rocm-smi"]
        answers.backend["prologue"] = self._seen.full_prologue(programs)
        answers.backend["python"] = survey.python()


def describe(partition: Partition) -> str:
    limit = f"up to {span(partition.limit)}" if partition.limit < float("inf") else "no time limit"
    gpus = ", ".join(f"{partition.most_gpus(kind)} {kind}" for kind in partition.gpu_types)
    gpus = gpus or str(partition.most_gpus() or "")
    state = "" if partition.state == "up" else partition.state
    return "; ".join(filter(None, [limit, gpus and f"GPUs per node: {gpus}", state]))


def _wording(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    is_ours = first["type"] == "value_error"
    return first["msg"].removeprefix("Value error, ") if is_ours else "is empty, or malformed"


def _one_of(choices: list[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            hint = suggest(text, choices)
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}{hint}")
        return text

    return parse


def _slurm_word(key: str) -> Callable[[str], str]:
    return lambda text: text and str(_validated(SlurmOptions, key, text))


def _validated(model: type[BaseModel], key: str, value: object) -> Any:
    return getattr(model.model_validate({key: value}), key)


def _listed(text: str) -> list[str]:
    """Also as a workflow has it: [self-hosted, "gpu"]."""
    return re.findall(r"[^\s,\[\]\"']+", text)


def _labels(text: str) -> list[str]:
    return list(_validated(Pool, "labels", _listed(text)))


def _token(text: str, source: str) -> str:
    token = text.strip().removeprefix("\ufeff")
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise ConfigError(f"{source} should hold the token and nothing else")
    return token
