"""Turning the answers of `runnerd init` into the text of a config. No I/O."""

import json
import math
from pathlib import Path
from typing import Any

from runnerd.agent.messages import LONGEST_JOB
from runnerd.backends.interviews import Hardware, TimeLimit
from runnerd.config.backends import LOCAL
from runnerd.config.locate import ConfigError
from runnerd.config.pools import Pool
from runnerd.init.answers import BOXES, GITHUB, Answers
from runnerd.text import printable, span

# Where the scheduler allows only this long, shorter timeouts leave more of the time to the job.
_SHORT_LIMIT = 3600
_SHORT_TIMEOUTS = {"idle_timeout": "1m", "ready_timeout": "2m"}
# Each is written above its key.
_COMMENTS = {
    "state_dir": "Named here, as a service may not have your XDG_STATE_HOME.",
    "work_dir": "Holds images and workspaces.",
    "prologue": "Runs before every command, as a service has none of your shell's settings.",
    "labels": "A job comes here if each label of its runs-on is among these.",
    "max_runners": "How many jobs may run at once.",
    "allow_unconfined": "Jobs run as you, and can read the credential. A container prevents that.",
}


def text(answers: Answers, secret: Path, state_dir: Path | None) -> str:
    """Return the config as TOML. `secret` is the credential's file, relative to the config."""
    scope = answers.scope
    scope_table = {"name": scope.name, "repositories": list(scope.repositories)}
    if scope.runner_group:
        scope_table["runner_group"] = scope.runner_group
    github = {
        "url": answers.url if answers.url != GITHUB else None,
        "scopes": [scope.name if scope.is_repository else scope_table],
        "app_id": answers.app_id,
        "private_key_file" if answers.app_id else "token_file": str(secret),
    }
    parts = ["# Written by runnerd init. After a change, run: runnerd check"]
    if state_dir:
        parts.append("\n".join(_lines({"state_dir": str(state_dir)}, _COMMENTS)))
    parts += [_table("github", github, _COMMENTS), *pool_tables(answers)]
    return "\n\n".join(parts) + "\n"


def pool_tables(answers: Answers) -> list[str]:
    """Return the TOML of the backend's table, if it needs a new one, and then of the pool's."""
    hardware = answers.hardware or Hardware(LOCAL, {}, answers.name)
    timeouts, longest_job, timeout_comment = _timeouts(hardware.time_limit, hardware.scheduler)
    backend_name = None if hardware.backend_name == LOCAL else hardware.backend_name
    first_keys = {"backend": backend_name, "labels": None, "max_runners": 4}
    limits = answers.pool.get("limits", {}) | {"time": longest_job}
    pool = first_keys | timeouts | answers.pool | {"limits": limits}

    label = answers.pool.get("labels", [answers.name])[-1]
    example = f"{label}/time={timeouts['job_timeout']}"
    comments = _COMMENTS | {
        "job_timeout": timeout_comment,
        "limits": f"The most that a job may ask for, as in runs-on: {printable(example)}",
    }
    tables = [_table(f"pools.{_key(answers.name)}", pool, comments)]
    # With no settings, this machine needs no table.
    if not answers.has_backend and (hardware.backend or any(answers.backend.values())):
        backend = (hardware.backend or {"type": BOXES, "hosts": [LOCAL]}) | answers.backend
        tables.insert(0, _table(f"backends.{_key(hardware.backend_name)}", backend, comments))
    return tables


def _key(name: str) -> str:
    return json.dumps(name) if "." in name else name


def _table(title: str, values: dict[str, Any], comments: dict[str, str]) -> str:
    return "\n".join([f"[{title}]", *_lines(values, comments)])


def _timeouts(limit: TimeLimit, scheduler: str) -> tuple[dict[str, str], str, str]:
    """Return the pool's timeouts, the `time` of its `limits`, and a comment on the timeouts.

    All are fitted to the scheduler's limit.
    """
    comment = "A job that runs longer is ended."
    timeouts = _SHORT_TIMEOUTS if limit.seconds <= _SHORT_LIMIT else {}
    pool = Pool.model_validate({"labels": "any", **timeouts})
    longest_job = pool.job_timeout
    if limit.seconds < math.inf:
        overhead = pool.margins
        longest_job = min((limit.seconds - overhead) // 60 * 60, LONGEST_JOB)
        allows = f"{printable(limit.name)} allows {span(limit.seconds)}"
        if longest_job <= 0:
            raise ConfigError(f"--partition: {allows}, which is too short for a job")
        comment = (
            f"{scheduler} is asked for {span(overhead)} more than this; {limit.kind} {allows}."
        )
    job_timeout = min(pool.job_timeout, longest_job)
    return {"job_timeout": span(job_timeout), **timeouts}, span(longest_job), comment


def _lines(values: dict[str, Any], comments: dict[str, str]) -> list[str]:
    """Return a table's lines, leaving out the keys whose value is empty."""
    lines = []
    for key, value in values.items():
        if value:
            lines += [f"# {comments[key]}"] if key in comments else []
            lines.append(f"{key} = {_toml(value)}")
    return lines


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
