"""The URLs and ids by which people name a run or a job."""

import pytest

from runnerd.model.run_references import Reference, parse

RUN = "https://github.com/Acme/Solver/actions/runs/12"
REPOSITORY = "acme/solver"


@pytest.mark.parametrize(
    ("text", "run", "job", "attempt"),
    [
        (RUN, 12, None, None),
        (f" <{RUN}/>.\n", 12, None, None),
        (f"{RUN}/workflow?pr=3", 12, None, None),
        (f"{RUN}/attempts/2", 12, None, 2),
        (f"{RUN}/job/34?pr=3#step:5:6", 12, 34, None),
        (f"{RUN}/attempts/2/job/34", 12, 34, 2),
        (f"{RUN}?from=other/place/actions/runs/99", 12, None, None),
        ("acme/solver/actions/runs/12#summary-34", 12, None, None),
        ("https://git.example.org:8443/acme/solver/actions/runs/12/jobs/34", 12, 34, None),
        ("https://git.example.org/api/v3/repos/acme/solver/actions/jobs/34", None, 34, None),
        ("https://github.com/acme/solver/runs/34?check_suite_focus=true", None, 34, None),
        ("https://github.com/acme/solver/pull/3/checks?sha=ab&check_run_id=34", None, 34, None),
    ],
)
def test_url_gives_its_repository_and_ids(text, run, job, attempt):
    assert parse(text) == Reference(REPOSITORY, run, job, attempt)


def test_number_may_be_either_id():
    assert parse("12") == Reference(run_id=12, job_id=12, is_bare=True)


@pytest.mark.parametrize(
    "text",
    ["", "١٢", "9" * 30, "12345678.1", f"{RUN}x", "https://github.com/a/b/pull/3", "a/" * 999],
)
def test_anything_else_is_no_reference(text):
    assert parse(text) is None
