"""What `runnerd init` detects and asks for a plug-in's scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass

from runnerd.backends.batch.dialect import drive
from runnerd.backends.interviews import Cluster, Hardware, ask_for_gpus
from runnerd.backends.plugins.description import Plugin
from runnerd.backends.plugins.guard import Guard, PluginError
from runnerd.backends.plugins.loading import Loaded
from runnerd.backends.protocol import BackendError
from runnerd.backends.shells import Shell
from runnerd.config.locate import ConfigError
from runnerd.config.pools import Pool
from runnerd.link.machine import Result
from runnerd.questions import Questions

_TIMEOUT = 15
_INTERRUPTED = 130  # the exit status with which a question ends init, after Ctrl-C


class Interview:
    """The `InterviewModule` of one plug-in, whether it has an interview of its own or not."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._error = loaded, loaded.error
        self.VARIABLES: Mapping[str, str] = {}
        if plugin := loaded.plugin:
            kept = plugin.settings.inherited_variables.kept
            self.VARIABLES = dict.fromkeys(kept, plugin.programs[0])
            own = getattr(plugin.interview, "VARIABLES", {})
            try:
                self.VARIABLES |= dict(loaded.guard.checked("VARIABLES", own, Mapping[str, str]))
            except PluginError as error:
                self._error = error

    def detect(self, shell: Shell) -> Cluster:
        plugin, guard = self._loaded.plugin, self._loaded.guard
        try:
            if self._error or not plugin:
                return Unusable(self._error)
            if not plugin.interview:
                return self._detect_by_listing(plugin, shell)
            with guard.calling("its interview", ConfigError):
                own = plugin.interview.detect(shell)
                lines = guard.checked("describe", own.describe(), list[tuple[str, str]])
                lines = [(title, text) for title, text in lines]  # each must be a pair
                return _Guarded(own, guard, str(own.missing_program), bool(own.responds), lines)
        except PluginError as error:
            return Unusable(error)

    def _detect_by_listing(self, plugin: Plugin, shell: Shell) -> Cluster:
        name = self._loaded.guard.name
        if missing := [program for program in plugin.programs if not shell.has(program)]:
            return _Plain(name, plugin, missing_program=missing[0])

        def run(argv: list[str], stdin: str, env: Mapping[str, str]) -> Result:
            argv = ["env", *(f"{key}={value}" for key, value in env.items()), *argv]
            if stdin:
                argv = ["sh", "-c", 'printf %s "$0" | "$@"', stdin, *argv]
            return Result(*shell.run(argv, _TIMEOUT))

        try:
            listing = self._loaded.dialect.list_jobs(shell.user, "")
            drive(listing, lambda each: run(list(each.argv), each.stdin, each.env or {}))
        except PluginError:
            raise
        except BackendError as error:
            return _Plain(name, plugin, problem=str(error))
        return _Plain(name, plugin)


@dataclass(frozen=True)
class Unusable:
    """The `Cluster` of a plug-in that does not work. Init says so, and offers the others."""

    error: PluginError | None
    missing_program: str = "its plug-in"  # so that it is never the default
    responds: bool = False

    def describe(self) -> list[tuple[str, str]]:
        return [("plug-in", str(self.error))]

    def ask(self, questions: Questions) -> Hardware:
        raise ConfigError(str(self.error), code=PluginError.code)


@dataclass(frozen=True)
class _Plain:
    """The `Cluster` of a plug-in that has no interview. It asks only for a job's size."""

    name: str
    plugin: Plugin
    missing_program: str = ""
    problem: str = ""  # why the listing failed

    @property
    def responds(self) -> bool:
        return not (self.missing_program or self.problem)

    def describe(self) -> list[tuple[str, str]]:
        text = f"no answer: {self.problem}" if self.problem else "it lists your jobs"
        return [(self.plugin.dialect.profile.name, "none" if self.missing_program else text)]

    def ask(self, questions: Questions) -> Hardware:
        flags, scheduler = questions.flags, self.plugin.dialect.profile.name
        if given := flags.first_given(["partition", "account", "gpu_type"]):
            fix = f"leave it out, and then edit the pool's table `{self.name}`"
            raise ConfigError(f"init cannot write {given} for {scheduler}", fix=fix)
        most = None if "gpus" in self.plugin.sizes else 0
        gpus = ask_for_gpus(questions, most, f"the plug-in for {scheduler}")
        pool = {
            "gpus": gpus,
            "cpus": questions.answer("cpus", "", "", _parse_cpus, obvious=True),
            "memory": questions.answer("memory", "", "", _parse_memory, obvious=True),
        }
        notes = []
        if keys := ", ".join(self.plugin.options.model_fields):
            notes.append(f"For {scheduler}, the pool can have a table `{self.name}`, with: {keys}.")
        return Hardware(
            backend_name="cluster",
            backend={"type": self.name},
            pool_name="gpu" if gpus else "cpu",
            pool=pool,
            programs=list(self.plugin.programs),
            scheduler=scheduler,
            notes=notes,
        )


def _parse_cpus(text: str) -> int:
    if text and not (text.isdecimal() and int(text)):
        raise ValueError("should be a whole number above zero")
    return int(text or 0)


def _parse_memory(text: str) -> str | None:
    return Pool.model_validate({"labels": "any", "memory": text or None}).memory


@dataclass(frozen=True)
class _Guarded:
    """The `Cluster` that a plug-in's own interview has detected."""

    own: Cluster
    guard: Guard
    missing_program: str
    responds: bool
    lines: list[tuple[str, str]]

    def describe(self) -> list[tuple[str, str]]:
        return self.lines

    def ask(self, questions: Questions) -> Hardware:
        try:
            with self.guard.calling("its interview", ConfigError):
                return self.guard.checked("its interview", self.own.ask(questions), Hardware)
        except PluginError as error:
            if isinstance(cause := error.__cause__, SystemExit) and cause.code == _INTERRUPTED:
                raise cause from None
            raise ConfigError(str(error), code=error.code) from None
