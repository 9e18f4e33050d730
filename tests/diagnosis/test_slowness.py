from dataclasses import replace

import pytest

from train_exporter.diagnosis.judge import diagnose
from train_exporter.snapshot import Frame, Group, Hotspot, Interval, Node, Process, Rank, Snapshot

NCCL = (Group("0", runs_ahead=True),)
WORKERS = (Process(11, cores=(0, 1, 2, 3)), Process(12, cores=(0, 1, 2, 3)))


def third(peers=0.0, input=0.0, steps=50, **facts):
    """Ten seconds, with shares of them."""
    seconds = {"peers": 10 * peers, "input": 10 * input, "compute": 10 * (1 - peers - input)}
    return Interval(0.0, 10.0, steps, steps, seconds, **facts)


def judge(*thirds_by_rank, **facts):
    ranks = tuple(
        Rank(number, "gpu-0", thirds=thirds if isinstance(thirds, tuple) else (thirds,) * 3, **facts)
        for number, thirds in enumerate(thirds_by_rank)
    )
    return diagnose(Snapshot("job", world_size=len(ranks), ranks=ranks, nodes=(Node("gpu-0", 4, quota_cores=2),)))


def story(*thirds_by_rank, **facts):
    verdict = judge(*thirds_by_rank, **facts)
    return (verdict.cause, verdict.culprits) if verdict.kind == "slow" else verdict.kind


def test_the_rank_that_the_others_wait_for_is_named_with_its_cost():
    verdict = judge(third(0.55), third(0.05), third(0.55), third(0.55))
    assert (verdict.kind, verdict.cause, verdict.culprits) == ("slow", "straggler", (1,))
    assert verdict.cost_ratio == pytest.approx(0.5)


@pytest.mark.parametrize(
    "others",
    [third(0.25), (third(0.9), third(0.9), third(0.1)), (third(0.9), third(0.9, steps=0), third(0.9)), ()],
    ids=["too small", "not sustained", "not stepping", "not yet known"],
)
def test_a_lag_must_be_large_sustained_and_in_a_stepping_job(others):
    assert story(others, third(), others) == "healthy"


def test_waiting_that_all_ranks_share_is_communication():
    assert story(third(0.6), third(0.6), third(0.6)) == "healthy"


def test_one_rank_with_little_to_do_makes_no_stragglers_of_the_rest():
    assert story(third(0.8), third(), third(), third()) == "healthy"


def test_the_cause_is_where_the_laggards_time_goes():
    assert story(third(0.5), third(input=0.5)) == ("dataloader", (1,))
    assert story(third(0.5), third(gpu_slowdown_seconds=8.0)) == ("gpu", (1,))
    assert "45% in garbage collection" in " ".join(judge(third(0.5), third(gc_seconds=4.5)).details)


def test_nccls_host_times_blame_nobody_but_its_device_times_do():
    assert story(third(0.6), third(), groups=NCCL) == "healthy"
    assert story(third(device_wait_seconds=6.0), third(device_wait_seconds=1.0), groups=NCCL) == ("straggler", (1,))


def test_on_nccl_slow_input_counts_only_with_workers():
    assert story(third(), third(input=0.5), groups=NCCL) == "healthy"
    assert story(third(), third(input=0.5), groups=NCCL, workers=WORKERS) == ("dataloader", (1,))


def test_queueing_for_cores_is_an_incident_only_if_they_are_pinned_or_capped():
    queued = third(input=0.6, worker_cpu_seconds=5.0, worker_run_queue_seconds=5.0)
    pinned = tuple(replace(worker, cores=(0,)) for worker in WORKERS)
    assert story(queued, queued, workers=pinned) == ("cpu_affinity", (0, 1))
    assert story(queued, queued, workers=WORKERS) == "healthy"
    assert story(third(quota_throttled_seconds=5.0)) == ("cpu_affinity", (0,))


def test_ranks_that_are_all_pinned_to_one_core_are_all_named():
    queueing = third(run_queue_seconds=5.0)
    assert story(queueing, queueing, process=Process(1, cores=(0,))) == ("cpu_affinity", (0, 1))
    assert story(queueing, queueing, process=Process(1, cores=(0, 1))) == "healthy"


def test_an_evenly_input_bound_job_gets_advice_and_its_pauses_are_explained():
    bound = third(input=0.6, slow_batches=25)
    verdict = judge(bound, bound, workers=WORKERS)
    assert verdict.kind == "healthy"
    assert "60% of its time waiting for batches" in verdict.advice
    assert "once every 2 batches" in verdict.advice


def test_the_line_is_where_the_laggard_spends_time_that_its_peers_do_not():
    step, log = Frame("step", "/src/train.py", 9), Frame("log_images", "/src/train.py", 30)
    usual = Process(1, profile=(Hotspot((step,), 1.0),))
    slow = Process(2, profile=(Hotspot((step,), 0.6), Hotspot((log,), 0.4)))
    ranks = Rank(0, thirds=(third(0.4),) * 3, process=usual), Rank(1, thirds=(third(),) * 3, process=slow)
    assert diagnose(Snapshot("job", world_size=2, ranks=ranks)).suspects[0].where.function == "log_images"
