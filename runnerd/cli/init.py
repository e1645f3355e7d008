"""`runnerd init`: its options, and its steps in order. The work is in `runnerd.init`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runnerd.backends import registry
from runnerd.cli.common import config_path
from runnerd.config import locate
from runnerd.config.locate import ConfigError
from runnerd.daemon.sockets import control

if TYPE_CHECKING:
    from runnerd.init.backend_choice import Choice
    from runnerd.init.detection import Detected
    from runnerd.questions import Questions

EXAMPLES = (
    "runnerd init",
    "runnerd init --yes --scope acme/solver --token-file token --partition gpu",
    "runnerd init --backend local --engine podman --gpus 1 --install-unit",
    "runnerd init --add --partition cpu --gpus 0",
    "runnerd init --add --ssh ci@dgx1,ci@dgx2",
)
_SCHEDULERS = [name for name, entry in registry.TYPES.items() if entry.has_interview]
_GITHUB_FLAGS = (
    "scope",
    "repositories",
    "url",
    "token_file",
    "app_id",
    "private_key_file",
    "runner_group",
)


class SshClient(StrEnum):
    ASYNCSSH = "asyncssh"
    OPENSSH = "openssh"


def _option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def init(
    config: Annotated[
        Path | None,
        _option(
            "Where to write. Default: $RUNNERD_CONFIG, then ~/.config/runnerd/config.toml.",
            "PATH",
            "--config",
            "-c",
        ),
    ] = None,
    scope: Annotated[
        str | None,
        _option("The repository or organisation to serve. Default: the git remote.", "OWNER/REPO"),
    ] = None,
    repositories: Annotated[
        str | None,
        _option("Which of an organisation's repositories to serve, or * for all.", "A,B"),
    ] = None,
    url: Annotated[
        str | None, _option("The address of a GitHub Enterprise Server.", "ADDRESS")
    ] = None,
    token_file: Annotated[
        Path | None, _option("Copy the token from here. Default: $GITHUB_TOKEN.", "PATH")
    ] = None,
    token_stdin: Annotated[
        bool, _option("Read the token from stdin.", None, "--token-stdin")
    ] = False,
    app_id: Annotated[str | None, _option("Use a GitHub App instead of a token.", "ID")] = None,
    private_key_file: Annotated[
        Path | None, _option("Copy the App's private key from here.", "PATH")
    ] = None,
    backend: Annotated[
        str | None,
        _option(
            "Where jobs run. It may be a plug-in's type too and, with --add, the name of one of "
            "the config's backends.",
            "|".join([*_SCHEDULERS, "hosts", "local"]),
        ),
    ] = None,
    partition: Annotated[str | None, _option("The partition or queue for jobs.", "NAME")] = None,
    account: Annotated[str | None, _option("The account or project to charge.", "NAME")] = None,
    gpus: Annotated[
        int | None, _option("GPUs for each job. Default: 1, if there are any.", "N")
    ] = None,
    gpu_type: Annotated[
        str | None, _option("The type of GPU as the scheduler names it, or any.", "TYPE")
    ] = None,
    engine: Annotated[
        str | None, _option("apptainer, singularity, podman or docker.", "NAME")
    ] = None,
    image: Annotated[str | None, _option("The image that jobs run in.", "URL|PATH")] = None,
    labels: Annotated[
        str | None, _option("The labels that a job's runs-on may name.", "A,B")
    ] = None,
    work_dir: Annotated[
        str | None, _option("The directory for images and workspaces.", "PATH")
    ] = None,
    runner_dir: Annotated[
        str | None, _option("GitHub's runner, already unpacked. Default: download it.", "PATH")
    ] = None,
    prologue: Annotated[
        str, _option('Shell commands to run first, such as "module load apptainer".', "BASH")
    ] = "",
    allow_unconfined: Annotated[
        bool,
        _option("Use no container. Jobs can then read the token.", None, "--allow-unconfined"),
    ] = False,
    install_unit: Annotated[
        bool, _option("Also write a systemd user unit.", None, "--install-unit")
    ] = False,
    yes: Annotated[bool, _option("Take every default.", None, "--yes", "-y")] = False,
    runner_group: Annotated[
        str | None,
        _option("An organisation's runner group, ideally limited to --repositories.", "NAME"),
    ] = None,
    cpus: Annotated[
        str | None,
        _option("CPUs for each job on a cluster. Default: its GPUs' share of a node.", "N"),
    ] = None,
    memory: Annotated[
        str | None,
        _option("Memory for each job on a cluster, such as 60G. Default: as for --cpus.", "SIZE"),
    ] = None,
    add: Annotated[
        bool,
        _option("Add a pool, and a backend if it needs one, to the config.", None, "--add"),
    ] = False,
    ssh: Annotated[
        str | None,
        _option("Run jobs through this login node, or on these GPU boxes.", "[USER@]HOST,..."),
    ] = None,
    ssh_config: Annotated[
        Path | None, _option("The SSH config for --ssh. Default: ~/.ssh/config.", "PATH")
    ] = None,
    ssh_client: Annotated[
        SshClient | None, _option("Choose openssh to use an open ControlMaster, as for MFA.")
    ] = None,
    offline: Annotated[
        bool, _option("Do not log in to the backend's machines.", None, "--offline")
    ] = False,
    pool_name: Annotated[
        str | None, _option("The new pool's name. Default: its type of GPU.", "NAME")
    ] = None,
    backend_name: Annotated[str | None, _option("The new backend's name.", "NAME")] = None,
) -> None:
    """Ask a few questions, and write a config or add a pool to one."""
    if (app_id is None) != (private_key_file is None):
        raise ConfigError("an App needs both --app-id and --private-key-file")
    if sum(map(bool, (token_file, token_stdin, private_key_file))) > 1:
        raise ConfigError("pass only one of --token-file, --token-stdin and --app-id")

    # Imported only now, so that other commands start quickly.
    from runnerd.cli.render import init_screen
    from runnerd.questions import Flags, Questions

    terminal = init_screen.Terminal() if sys.stdin and sys.stdin.isatty() else None
    flags = Flags(
        scope=scope,
        repositories=repositories,
        url=url,
        token_file=token_file,
        app_id=app_id,
        private_key_file=private_key_file,
        backend=backend,
        partition=partition,
        account=account,
        gpus=gpus,
        gpu_type=gpu_type,
        engine=engine,
        image=image,
        labels=labels,
        work_dir=work_dir,
        runner_dir=runner_dir,
        allow_unconfined=allow_unconfined,
        runner_group=runner_group,
        cpus=cpus,
        memory=memory,
        ssh=ssh,
        ssh_config=ssh_config,
        ssh_client=ssh_client,
        pool_name=pool_name,
        backend_name=backend_name,
    )
    questions = Questions(flags, terminal, yes)
    named = config or os.environ.get("RUNNERD_CONFIG")
    path = locate.local_path(str(named), Path()) if named else locate.search_path()[0]
    for_first_config = flags.first_given(_GITHUB_FLAGS)
    if token_stdin or install_unit:
        for_first_config = "--token-stdin" if token_stdin else "--install-unit"
    if terminal and not (add or yes or for_first_config) and path.is_file():
        answer = terminal.ask(f"{path} exists. Add a pool to it? yes or no", "yes")
        add = answer.lower() in ("y", "yes")
    if not add:
        _write_first(path, questions, prologue, offline, token_stdin, install_unit)
    elif for_first_config:
        raise ConfigError(f"{for_first_config} is for a first config, so it cannot go with --add")
    else:
        _add_pool(config_path(config), questions, prologue, offline)


def _write_first(
    path: Path,
    questions: "Questions",
    prologue: str,
    offline: bool,
    token_stdin: bool,
    install_unit: bool,
) -> None:
    from runnerd.cli.render import init_screen
    from runnerd.init import backend_choice, draft, systemd_unit, writing
    from runnerd.init.interview import Interview

    flags, terminal = questions.flags, questions.terminal
    writing.require_absent(path, "add a pool to it with --add, edit it, or move it away")
    if install_unit:
        writing.require_absent(systemd_unit.path())
    secret = writing.secrets_dir(path) / ("app.pem" if flags.app_id else "token")
    if token_stdin:
        flags.token = terminal.ask("Token (not shown)", None, True) if terminal else _read_token()
    choice = backend_choice.for_first_config(questions, prologue)
    with _looking_at(choice, path, offline) as detected:
        answers = Interview(questions, detected).run(secret)
    state_dir = locate.default_state_dir() if os.environ.get("XDG_STATE_HOME") else None
    text = draft.text(answers, secret.relative_to(path.parent), state_dir)
    units = {systemd_unit.path(): systemd_unit.text(path)} if install_unit else {}
    written = writing.write(path, text, secret, answers.secret, units)
    init_screen.show_notes(answers)
    init_screen.show_address(answers.url)
    init_screen.show_ending(written, path, answers.pool["labels"], install_unit)


def _add_pool(path: Path, questions: "Questions", prologue: str, offline: bool) -> None:
    from runnerd.cli.render import init_screen
    from runnerd.config.without_secrets import load_without_secrets
    from runnerd.init import backend_choice, draft, editing
    from runnerd.init.interview import Interview
    from runnerd.planner import config_warnings

    before = load_without_secrets(path)  # a service may have a token that this shell lacks
    choice = backend_choice.for_addition(questions, prologue, before)
    with _looking_at(choice, path, offline) as detected:
        answers = Interview(questions, detected).run_for_addition(before, choice.existing)
    tables = draft.pool_tables(answers)
    after = editing.add_tables(path, tables)
    known = config_warnings.find(before)
    warnings = [warning for warning in config_warnings.find(after) if warning not in known]
    is_live = control.ask(before.state_dir, "status") is not None
    init_screen.show_notes(answers)
    init_screen.show_addition(path, tables, answers, warnings, is_live)


@contextlib.contextmanager
def _looking_at(choice: "Choice", path: Path, offline: bool) -> Iterator["Detected"]:
    """Look at the chosen machines, and print what they have. The block may ask them for more."""
    from runnerd.cli.render import init_screen
    from runnerd.daemon.logging import log_setup
    from runnerd.init import detection, ssh_detection

    with contextlib.ExitStack() as stack:
        if choice.targets:
            log_setup.configure("critical")  # a link that fails is reported as an error
            looking = ssh_detection.detect(choice.targets, choice.settings, path, offline)
            detected = stack.enter_context(looking)
        else:
            detected = detection.detect(choice.settings.prologue)
        init_screen.show_detected(detected)
        yield detected


def _read_token() -> str:
    return sys.stdin.buffer.read(locate.MAX_FILE).decode(errors="replace") if sys.stdin else ""
