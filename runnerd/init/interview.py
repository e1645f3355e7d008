"""The questions of `runnerd init` in order, with those on the container, labels and directories."""

import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path

from runnerd.backends.interviews import Hardware
from runnerd.config.backends import LOCAL, BackendBase
from runnerd.config.containers import Container
from runnerd.config.locate import ConfigError, default_state_dir, local_path
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.init import detection, scratch
from runnerd.init.answers import Answers
from runnerd.init.detection import Detected, Machines
from runnerd.init.interview_github import GitHubInterview
from runnerd.init.interview_hardware import ask_for_hardware
from runnerd.questions import Questions, one_of, split_list

_DEFAULT_IMAGE = "buildpack-deps:bookworm"  # it has git, curl and compilers
_REMOTE_WORK_DIR = "~/.runnerd"  # the default of work_dir on another machine
_LONGEST_NAME = 30
_NO_ENGINE = "none"
_WHY_NOT_HOME = (
    "Images and workspaces take tens of GB and very many files, which can use up the quota of a "
    "home directory."
)


class Interview:
    """Asks whatever the flags and the detection have left open."""

    def __init__(self, questions: Questions, seen: Detected) -> None:
        self._questions = questions
        self._flags = questions.flags
        self._answer = questions.answer
        self._detected = seen

    def run(self, stored_token: Path) -> Answers:
        """Ask all questions. A token that an earlier init left at `stored_token` is used again."""
        answers = GitHubInterview(self._questions, self._detected.remote).run(stored_token)
        self._ask_for_pool(answers, None, "")
        return answers

    def run_for_addition(self, config: Config, backend: str) -> Answers:
        """Ask about one more pool for a config, on its `backend`, or on a new one if that is ""."""
        scopes = config.github.scopes
        scope = next((scope for scope in scopes if scope.lists_only_some), scopes[0])
        answers = Answers(config.github.url, scope, None, "", has_backend=bool(backend))
        self._ask_for_pool(answers, config, backend)
        return answers

    def _ask_for_pool(self, answers: Answers, config: Config | None, backend: str) -> None:
        pools, backends = (config.pools, config.backends) if config else ({}, {})
        hardware = answers.hardware = ask_for_hardware(self._questions, self._detected)
        if backend:
            hardware.backend_name = backend
        elif hardware.backend:
            hardware.backend_name = self._ask_for_name(
                "backend", hardware.backend_name, [*backends, LOCAL], obvious=not config
            )
        elif self._flags.backend_name:
            raise ConfigError(f"--backend-name: this machine's backend is always called {LOCAL}")
        answers.name = self._ask_for_name("pool", hardware.pool_name, pools, obvious=not config)
        answers.pool |= hardware.pool
        answers.notes += hardware.notes
        in_use = (pool.container for pool in pools.values() if pool.backend == backend)
        self._ask_for_container(answers, next(filter(None, in_use), None))
        self._ask_for_labels(answers)
        if not backend:
            self._ask_for_backend_settings(answers, hardware)

    def _ask_for_name(self, kind: str, proposal: str, taken: Collection[str], obvious: bool) -> str:
        """Ask what to call the new "pool" or "backend". The default gets a number if need be."""

        def parse(text: str) -> str:
            if not re.fullmatch(rf"[A-Za-z0-9_.-]{{1,{_LONGEST_NAME}}}", text):
                raise ValueError(f"should be at most {_LONGEST_NAME} letters, digits, ., - and _")
            if text.lower() in map(str.lower, taken):
                raise ValueError(f"there is a {kind} {text} already")
            return text

        stem = re.sub(r"[^a-z0-9_.-]", "-", proposal.lower())
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (stem[: _LONGEST_NAME - len(suffix)] + suffix for suffix in suffixes)
        default = next(name for name in names if name not in map(str.lower, taken))
        return self._answer(f"{kind}_name", f"Name of the new {kind}", default, parse, obvious)

    def _ask_for_container(self, answers: Answers, in_use: Container | None) -> None:
        """`in_use` is the container of another pool on the backend, which becomes the default."""
        flags, machines = self._flags, self._detected.machines
        if flags.allow_unconfined and not flags.image and flags.engine in (None, _NO_ENGINE):
            answers.pool["allow_unconfined"] = True
            return
        engines = [in_use.engine] if in_use else self._detected.engines
        is_unknown = not engines and machines and not machines.shell
        default = None if is_unknown else next(iter(engines), _NO_ENGINE)
        choices = [*detection.ENGINES, _NO_ENGINE]
        question = f"Container engine ({', '.join(choices)})"
        engine = self._answer("engine", question, default, one_of(choices), obvious=True)
        if engine == _NO_ENGINE:
            self._go_without_container(answers)
            return
        takes_names = engine in ("docker", "podman")  # Apptainer needs a URL or a path

        def parse(text: str) -> str:
            if not takes_names and not text.startswith(("/", "~/")) and "://" not in text:
                is_file = os.path.exists(text) or text.endswith(".sif") or text.startswith(".")
                if is_file and machines and machines.targets != (LOCAL,):
                    raise ValueError("a file on another machine needs its full path")
                text = os.path.abspath(text) if is_file else f"docker://{text}"
            return Container.model_validate({"engine": engine, "image": text}).image

        default = ("docker.io/library/" if takes_names else "docker://") + _DEFAULT_IMAGE
        if in_use and in_use.engine == engine:
            default = in_use.image
        image = self._answer("image", f"Image for jobs, run by {engine}", default, parse)
        answers.pool["container"] = {"engine": engine, "image": image}

    def _go_without_container(self, answers: Answers) -> None:
        if self._flags.image:
            raise ConfigError(
                "--image needs an engine", fix="pass --engine, or load one with --prologue"
            )
        machines = self._detected.machines
        if machines and not machines.see_our_files and LOCAL not in machines.targets:
            answers.notes.append(
                "The pool has no container, so its jobs can use all that the account on "
                f"{', '.join(machines.targets)} can."
            )
        else:
            self._confirm_no_container()
            answers.pool["allow_unconfined"] = True

    def _confirm_no_container(self) -> None:
        """Raise ConfigError unless the user accepts the risk at the terminal."""
        problem = "without a container, jobs run as you and can read the daemon's secrets"
        if (terminal := self._questions.terminal) and not self._questions.yes:
            terminal.tell(problem.capitalize() + ".")
            if terminal.ask("Accept that? yes or no", "no").lower() in ("y", "yes"):
                return
        raise ConfigError(
            problem,
            code="unconfined",
            fix='load an engine, as in --prologue "module load apptainer", '
            "or accept that with --allow-unconfined",
        )

    def _ask_for_labels(self, answers: Answers) -> None:
        scope, default = answers.scope, f"self-hosted,linux,{answers.name}"
        if scope.lists_only_some:
            # The runner group may admit other repositories too. Their jobs, which ask for
            # common labels such as self-hosted or gpu, must not match these runners.
            owner, _, repository = scope.patterns[0].partition("/")
            default = f"{owner if repository == '*' else repository}-{answers.name}"
            text = "One label of your own keeps other repositories' jobs off these runners."
            self._questions.explain("labels", text)
        labels = self._answer("labels", "Labels for runs-on", default, _parse_labels)
        answers.pool["labels"] = labels

    def _ask_for_backend_settings(self, answers: Answers, hardware: Hardware) -> None:
        if machines := self._detected.machines:
            self._ask_for_remote_settings(answers, hardware, machines)
            return
        if hardware.scheduler:
            work_dir = self._ask_for_shared_work_dir(answers, hardware.account)
        else:
            work_dir = self._answer("work_dir", "", "", _parse_directory, obvious=True)
        engine = [answers.pool["container"]["engine"]] if "container" in answers.pool else []
        answers.backend |= {
            "work_dir": work_dir,
            "runner_dir": self._answer("runner_dir", "", "", _parse_directory, obvious=True),
            "prologue": self._detected.full_prologue([*hardware.programs, *engine]),
            "python": detection.python_for_agents(),
        }

    def _ask_for_remote_settings(
        self, answers: Answers, hardware: Hardware, machines: Machines
    ) -> None:
        default, question = _REMOTE_WORK_DIR, "Directory for them there, shared with the nodes"
        if hardware.scheduler:
            self._questions.explain("work_dir", _WHY_NOT_HOME)
            if machines.shell and self._flags.work_dir is None:
                default = scratch.propose_over_ssh(machines.shell, hardware.account) or default
        parse = _parse_remote_directory
        work_dir = self._answer("work_dir", question, default, parse, not hardware.scheduler)
        if hardware.scheduler and (work_dir or "~").startswith("~"):
            answers.notes.append(_note_on_home(work_dir or _REMOTE_WORK_DIR))
        answers.backend |= machines.settings.model_dump(mode="json", exclude_defaults=True) | {
            "work_dir": None if work_dir == _REMOTE_WORK_DIR else work_dir,
            "runner_dir": self._answer("runner_dir", "", "", parse, obvious=True),
        }

    def _ask_for_shared_work_dir(self, answers: Answers, account: str) -> str | None:
        """Return a `work_dir` for a cluster, or None for the default, which is in `state_dir`."""
        default, proposal = str(default_state_dir() / "work"), ""
        if self._flags.work_dir is None:
            proposal = scratch.propose_work_dir(account, "container" in answers.pool)
        self._questions.explain("work_dir", _WHY_NOT_HOME)
        question = "Directory for them, shared with the nodes"
        chosen = self._answer("work_dir", question, proposal or default, _parse_directory)
        chosen = chosen or default
        real_path = Path(os.path.realpath(os.path.expanduser(chosen)))
        if not chosen.startswith("$") and real_path.is_relative_to(Path.home().resolve()):
            answers.notes.append(_note_on_home(chosen))
        return None if chosen == default else chosen


def _note_on_home(work_dir: str) -> str:
    return (
        f"{_WHY_NOT_HOME} They will be in {work_dir}. If the site has a scratch or project "
        "filesystem, set work_dir to a directory there."
    )


def _parse_remote_directory(text: str) -> str | None:
    """Check a path, and leave its ~ and its variables for the other machine to expand."""
    return BackendBase(work_dir=text).work_dir if text else None


def _parse_directory(text: str) -> str | None:
    text = os.path.expandvars(text)  # a service may not have the shell's variables
    path = text if not text or text.startswith(("~/", "$")) else str(local_path(text, Path()))
    return BackendBase(work_dir=path).work_dir if path else None


def _parse_labels(text: str) -> list[str]:
    return list(Pool.model_validate({"labels": split_list(text)}).labels)
