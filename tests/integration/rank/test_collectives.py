import pytest

from tests.support.jobs import calls_and_bytes

PROGRAM = "collective_cases.py"
pytestmark = pytest.mark.xdist_group("collective_cases")


@pytest.mark.parametrize(
    "case",
    [
        "python_calls",
        "send_and_recv",
        "functional",
        "fsdp",
        "subgroup",
        "python_subclass",
        "ddp_with_several_buckets",
        "fast_steps_of_varying_sizes",
    ],
)
def test_calls_and_bytes_equal_the_scripts_own(cases_job, case):
    for rank in (0, 1):
        seen = cases_job.report(case, rank)
        assert calls_and_bytes(seen["changes"]) == seen["result"]
        assert not [key for key in seen["after"] if "probe_errors" in key], cases_job.log


def test_a_subgroup_shows_its_own_timeout_and_not_the_users(cases_job):
    after = cases_job.report("subgroup")["after"]
    timeouts = [value for key, value in after.items() if key.startswith("train_collective_timeout_seconds")]
    assert sorted(timeouts) == [33, 177, 1800]


@pytest.mark.parametrize(
    ("case", "late_rank", "op"), [("late_peer", 1, "all_reduce"), ("late_peer_with_buffers", 0, "broadcast")]
)
def test_a_late_peer_shows_as_collective_time_on_the_other_rank(cases_job, case, late_rank, op):
    waiter, late = cases_job.report(case, 1 - late_rank), cases_job.report(case, late_rank)
    delay = late["result"]
    for metric in (f"train_collective_duration_seconds_sum:{op}", "train_phase_seconds_total:peers"):
        assert waiter["changes"][metric] == pytest.approx(delay, rel=0.1)
        assert late["changes"][metric] < 0.1 * delay


def test_a_slow_loader_shows_as_wait_on_its_rank_with_worker_start_up_apart(cases_job):
    slow, quick = (cases_job.report("slow_loader", rank)["changes"] for rank in (0, 1))
    assert slow["train_dataloader_wait_seconds_sum"] == pytest.approx(12 * 0.4, rel=0.1)
    assert quick["train_dataloader_wait_seconds_sum"] < 0.1 * 12 * 0.4
    assert slow["train_dataloader_startup_seconds_total"] >= 1.0 <= quick["train_dataloader_startup_seconds_total"]
