from pathlib import Path
from typing import get_args

import pytest

from train_exporter.model.causes import CAUSES, Cause

RUNBOOKS = Path(__file__).parents[3] / "docs/runbooks"


def test_the_table_has_each_cause_that_a_file_may_name():
    assert {*CAUSES, "none"} == set(get_args(Cause))


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_has_a_runbook(cause):
    assert (RUNBOOKS / f"{cause}.md").is_file()
