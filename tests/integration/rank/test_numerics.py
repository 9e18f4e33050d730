import re

import pytest

from tests.support.jobs import PROGRAMS

PROGRAM = "numerics_cases.py"
CASES = re.findall(r"^(?:def )?case_(\w+)", (PROGRAMS / PROGRAM).read_text(), re.MULTILINE)
pytestmark = pytest.mark.xdist_group("numerics_cases")


@pytest.mark.parametrize("case", CASES)
def test_what_is_exported_is_what_the_job_computed(cases_job, case):
    report = cases_job.report(case)
    expected, after, changes = report["result"], report["after"], report["changes"]
    assert isinstance(expected, dict), expected
    exported = {
        "loss": after.get("train_loss"),
        "grad_norm": after.get("train_grad_norm"),
        "skipped": changes.get("train_steps_skipped_total", 0),
        "tokens": changes.get("train_tokens_total", 0),
    }
    expected = {"skipped": 0, **expected}
    assert {name: exported[name] for name in expected} == pytest.approx(expected, nan_ok=True)
    assert not [key for key in after if "probe_errors" in key], cases_job.log


def test_tokens_that_are_given_replace_those_counted(cases_job):
    assert cases_job.report("given_loss")["after"]["train_tokens_total"] == 5


def test_a_partial_loss_is_not_reduced(cases_job):
    changes = cases_job.report("partial")["changes"]
    assert not [key for key, change in changes.items() if change and "collective" in key]


def test_weights_are_identical_and_the_jobs_modes_see_nothing_of_ours(cases_job):
    (plain, _), (watched, _) = cases_job.report("with_and_without")
    assert watched == plain


def test_compiled_graphs_are_the_same(cases_job):
    (_, plain), (_, watched) = cases_job.report("with_and_without")
    assert watched == plain
    assert len(plain[1]) >= 3
