"""Reading what people paste to name a run or a job: a URL from GitHub, or an id."""

import re
from typing import NamedTuple

_LONGEST = 2000  # characters
_ID = r"[0-9]{1,18}"
# The host is skipped, so any GitHub Enterprise Server's will do, and so will the API's.
_REPOSITORY = r"(?:[^\s?#]*/)?(?P<repository>[\w.-]+/[\w.-]+)"
_RUN = rf"/actions/runs/(?P<run>{_ID})(?:/attempts/(?P<attempt>{_ID}))?"
# A job is also a check run with the same id, which the last two URLs name.
_FORMS = [
    re.compile(rf"{form}(?:[/?#&]\S*)?", re.ASCII | re.IGNORECASE)
    for form in (
        rf"(?P<number>{_ID})",
        rf"{_REPOSITORY}{_RUN}(?:/jobs?/(?P<job>{_ID}))?",
        rf"{_REPOSITORY}/actions/jobs/(?P<job>{_ID})",
        rf"{_REPOSITORY}/(?:pull|commit)/\w+/checks\?(?:\S*&)?check_run_id=(?P<job>{_ID})",
        rf"{_REPOSITORY}/runs/(?P<job>{_ID})",
    )
]


class Reference(NamedTuple):
    """A run, or one job. What the text does not say is empty, or None."""

    repository: str = ""  # in lower case
    run_id: int | None = None
    job_id: int | None = None
    attempt: int | None = None
    is_bare: bool = False  # only a number, which may be either id and so is in both fields


def parse(text: str) -> Reference | None:
    """Return what a URL or an id refers to, or None if the text is neither.

    The brackets, quotes or full stop that come along from a chat or a mail are ignored.
    """
    text = text.strip().lstrip("<(\"'").rstrip(">)\"'.,")
    if len(text) > _LONGEST:
        return None
    match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if match is None:
        return None
    found = match.groupdict()
    if number := found.get("number"):
        return Reference(run_id=int(number), job_id=int(number), is_bare=True)
    run, job, attempt = (
        int(digits) if (digits := found.get(key)) else None for key in ("run", "job", "attempt")
    )
    return Reference(found["repository"].lower(), run, job, attempt)
