"""`runnerd explain`: show where a workflow's jobs would run, without contacting anything."""

import json
from pathlib import Path
from typing import Annotated

import typer

from runnerd.cli.common import ConfigOption, config_path

EXAMPLES = (
    "runnerd explain",
    "runnerd explain gpu.yml --repository acme/solver",
    "runnerd explain gpu.yml --config new.toml --json",
)


def explain(
    workflows: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="WORKFLOW",
            help="Workflow files, or directories of them. "
            "Default: this repository's .github/workflows.",
            show_default=False,
            readable=False,  # one unreadable file must not stop the others
        ),
    ] = None,
    config: ConfigOption = None,
    repository: Annotated[
        str | None,
        typer.Option(
            metavar="OWNER/REPO",
            help="The workflows' repository. Default: the checkout's origin, "
            "or else the config's first repository.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Show which pool each job of a workflow would get, offline."""
    from runnerd.cli.render import explain_screen
    from runnerd.config.without_secrets import load_without_secrets
    from runnerd.planner import config_warnings
    from runnerd.workflows import files, report, repositories
    from runnerd.workflows.answers import Judge, Verdict

    workflows = workflows or [repositories.workflows_here()]
    settings = load_without_secrets(config_path(config))
    repository = repositories.choose(settings, repository, workflows[0])

    explained = list(files.explain_all(workflows, Judge(settings, repository)))
    warnings = config_warnings.find(settings)
    if as_json:
        print(json.dumps(report.as_json(explained, repository, warnings), indent=2))
    else:
        explain_screen.print_text(explained, repository, warnings)
    explain_screen.print_errors(explained)
    if any(workflow.error for workflow in explained):
        raise typer.Exit(2)
    if report.tally(explained)[Verdict.UNSERVED]:
        raise typer.Exit(1)
