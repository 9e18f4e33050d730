from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import samples
from train_exporter.diagnosis.judge import diagnose
from train_exporter.model.causes import SLOW_DEVICE
from train_exporter.model.snapshot import (
    DeviceTime,
    Frame,
    Group,
    Hotspot,
    Interval,
    Node,
    PeerCounts,
    Process,
    Rank,
    Snapshot,
)
from train_exporter.watcher.job.history import History

NCCL = (Group("0", runs_ahead=True),)
WORKERS = (Process(11, cores=(0, 1, 2, 3)), Process(12, cores=(0, 1, 2, 3)))


def third(peers=0.0, input=0.0, steps=50, **facts):
    """Ten seconds, with shares of them."""
    seconds = {"peers": 10 * peers, "input": 10 * input, "compute": 10 * (1 - peers - input)}
    return Interval(0.0, 10.0, steps, steps, seconds, **facts)


def judge(*thirds_by_rank, **facts):
    ranks = tuple(
        Rank(number, "gpu-0", recent_intervals=thirds if isinstance(thirds, tuple) else (thirds,) * 3, **facts)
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


def test_nccls_host_times_blame_nobody():
    assert story(third(0.6), third(), groups=NCCL) == "healthy"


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
    ranks = (
        Rank(0, recent_intervals=(third(0.4),) * 3, process=usual),
        Rank(1, recent_intervals=(third(),) * 3, process=slow),
    )
    assert diagnose(Snapshot("job", world_size=2, ranks=ranks)).suspects[0].where.function == "log_images"


def on_gpu(number, work, step, idle=0.0, timed=50, **facts):
    """In each step of `step` seconds its GPU works for `work`, idles for `idle`, and waits for peers in the rest."""
    device = DeviceTime(timed, timed * step, timed * work, timed * (step - work - idle))
    return Rank(number, "gpu-0", steps=1000, recent_intervals=(third(device=device),) * 3, **{"groups": NCCL, **facts})


def replicas(*work, communication=0.1, **facts):
    return [on_gpu(number, own, max(work) + communication, **facts) for number, own in enumerate(work)]


def pipeline(*work, best=None, width=1):
    """Each `width` ranks in a row are the replicas of one stage. `best` is what they took at their fastest."""
    world, ranks = len(work), []
    for number, own in enumerate(work):
        first = number - number % width
        runs = {"world": (0, world, 1), "replicas": (first, first + width, 1)}
        groups = tuple(Group(name, (run,), entered=9, completed=9, runs_ahead=True) for name, run in runs.items())
        links = tuple(
            PeerCounts("world", peer, 1000, 1000) for peer in (number - width, number + width) if 0 <= peer < world
        )
        step, past = sum(max(work[start : start + width]) for start in range(0, world, width)), (best or work)[number]
        ranks.append(on_gpu(number, own, step, groups=groups, links=links, usual_compute_seconds=past))
    return ranks


def verdict_on(ranks):
    return diagnose(Snapshot("job", world_size=len(ranks), ranks=tuple(ranks)))


def outcome(ranks):
    verdict = verdict_on(ranks)
    return verdict.culprits if verdict.is_incident else "advice" if verdict.advice else "nothing"


def test_the_ranks_of_a_ring_are_replicas_so_one_that_was_always_slow_is_named():
    ring = [
        replace(
            rank, links=(PeerCounts("world", (number + 1) % 4, 1000, 0), PeerCounts("world", (number - 1) % 4, 0, 1000))
        )
        for number, rank in enumerate(replicas(1, 1, 2, 1))
    ]
    assert outcome(ring) == (2,)


@pytest.mark.parametrize(("spread", "slowdown", "slow"), [(0.5, 1.0, False), (0.02, 1.4, True), (0.3, 2.0, True)])
def test_a_stage_is_slow_against_its_past_only_beyond_its_own_noise(spread, slowdown, slow):
    random, histories, work, found = Random(1), [History(), History()], [0.0, 0.0], []
    for step in range(1, 1501):
        work[0] += 0.5 * random.uniform(1 - spread, 1 + spread) * (slowdown if step > 1400 else 1)
        work[1] += 0.5
        now, ranks = 2.0 * step, []
        for rank, history, own in zip(pipeline(1, 1), histories, work, strict=True):
            rank = replace(rank, steps=step, device=DeviceTime(step, now, own, now - own))
            history.add(now, rank, Node("host"), 0, 0, 30)
            ranks.append(
                replace(
                    rank, recent_intervals=history.recent_intervals, usual_compute_seconds=history.usual_compute_seconds
                )
            )
        found += [step] if step % 10 == 0 and outcome(ranks) == (0,) else []
    assert bool(found) == slow
    assert all(step > 1400 for step in found)


def test_a_slow_gpu_is_named_with_how_slow_it_is_and_what_that_costs():
    verdict = verdict_on(replicas(1, 1, 4, communication=0))
    assert (verdict.kind, verdict.cause, verdict.culprits) == ("slow", "straggler", (2,))
    assert verdict.cost_ratio == pytest.approx(0.75)
    assert verdict.details[:-1] == ("By the GPU's clock, the work of rank 2 takes 300% longer than that of its peers.",)
    assert verdict.advice == SLOW_DEVICE


@pytest.mark.parametrize("peers", [1, 2, 7])
@pytest.mark.parametrize("communication", [0, 1])
@pytest.mark.parametrize(("work", "expected"), [(1.05, "nothing"), (1.1, "advice"), (1.25, "advice"), (1.3, (0,))])
def test_a_gpu_gets_advice_from_10_percent_and_an_incident_from_30(peers, communication, work, expected):
    assert outcome(replicas(work, *[1] * peers, communication=communication)) == expected


def test_the_advice_names_the_slowest_gpu():
    assert "rank 2 takes 15% longer" in verdict_on(replicas(1, 1.1, 1.15, 1, 1)).advice


def test_a_slow_gpu_that_costs_next_to_nothing_is_no_incident():
    assert outcome(replicas(1, 1.5, communication=50)) == "nothing"


def test_one_gpu_with_little_to_do_makes_no_stragglers_of_the_rest():
    assert outcome(replicas(0.2, 1, 1)) == outcome(replicas(1)) == "nothing"


@pytest.mark.parametrize("device", [None, DeviceTime(), DeviceTime(50, 50.0, 25.0, 25.0)])
def test_a_gpu_must_be_seen_to_be_slow_in_every_third(device):
    usual, slow = replicas(1, 2, communication=0)
    assert (
        outcome([usual, replace(slow, recent_intervals=(third(device=device), *slow.recent_intervals[1:]))])
        == "nothing"
    )


def test_a_rank_without_the_gpus_clock_does_not_hide_a_slow_peer():
    assert outcome([*replicas(1, 2, 1), Rank(3, groups=NCCL, recent_intervals=(third(),) * 3)]) == (1,)


@pytest.mark.parametrize(
    ("reasons", "words"),
    [
        (("sw_power_cap", "gpu_idle"), "is slowed down: sw_power_cap."),
        (("gpu_idle",), "reports no throttling."),
        ((), "reports no throttling."),
        (None, None),
    ],
)
def test_a_slow_gpus_throttle_reasons_are_given_if_they_are_known(reasons, words):
    gpu = samples.gpu(throttle_reasons=reasons)
    expected = [f"Its GPU {gpu.uuid} {words}"] if words else []
    assert list(verdict_on(replicas(1, 2, gpu=gpu)).details[1:-1]) == expected
    assert verdict_on(replicas(1, 1.15, gpu=gpu)).advice.endswith(" ".join(["its peers.", *expected, SLOW_DEVICE]))


def test_heat_makes_the_gpu_itself_the_cause():
    usual, slow = replicas(1, 2, gpu=samples.gpu(throttle_reasons=("hw_thermal",)))
    hot = replace(
        slow, recent_intervals=tuple(replace(each, gpu_slowdown_seconds=9.0) for each in slow.recent_intervals)
    )
    verdict = verdict_on([usual, hot])
    assert (verdict.cause, verdict.culprits) == ("gpu", (1,))
    assert "100% longer" in verdict.details[0]
    assert "hw_thermal" in verdict.details[1]


def test_a_gpu_that_idles_for_its_input_is_not_called_slow():
    def starved(idle):
        late = on_gpu(1, 1, 1 + idle, idle)
        thirds = (third(input=idle / (1 + idle), device=late.recent_intervals[0].device),) * 3
        return [on_gpu(0, 1, 1 + idle), replace(late, recent_intervals=thirds)]

    assert outcome(starved(0.2)) == "nothing"
    verdict = verdict_on(starved(1))
    assert (verdict.cause, verdict.culprits) == ("dataloader", (1,))
    assert "GPU" not in " ".join((*verdict.details, verdict.advice))


def test_a_gpu_that_idles_for_its_cpu_is_not_given_the_blame():
    usual, slow = replicas(1, 2, process=Process(1, profile=(Hotspot((Frame("step", "/src/train.py", 9),), 1.0),)))
    logging = Process(2, profile=(Hotspot((Frame("log_images", "/src/train.py", 30),), 0.5),))
    verdict = verdict_on([usual, replace(slow, process=logging)])
    assert verdict.suspects[0].where.function == "log_images"
    assert verdict.advice != SLOW_DEVICE


def test_slow_workers_are_named_where_the_gpus_clock_sees_no_waits_as_in_a_cuda_graph():
    in_graph = DeviceTime(50, 10.0, 0.01, 0.0)
    thirds = third(device=in_graph), third(input=0.5, device=in_graph)
    assert story(*thirds, groups=NCCL, workers=WORKERS) == ("dataloader", (1,))


def test_unequal_stages_of_a_pipeline_are_healthy():
    assert outcome(pipeline(1, 1, 3)) == outcome(pipeline(1, 1, 3, 3, width=2)) == "nothing"


def test_a_stage_is_compared_with_its_replicas_even_if_it_was_never_faster():
    assert outcome(pipeline(1, 1.4, 2, 2, width=2)) == (1,)


@pytest.mark.parametrize(("work", "expected"), [(1.05, "nothing"), (1.15, "advice"), (1.3, (1,))])
def test_a_stage_with_no_replica_is_compared_with_its_past(work, expected):
    ranks = pipeline(1, work, 1.5, best=(1, 1, 1.5))
    assert outcome(ranks) == expected
    verdict = verdict_on(ranks)
    assert ("longer than it used to" in " ".join((*verdict.details, verdict.advice))) == (expected != "nothing")


def test_a_change_in_the_job_itself_is_no_stages_fault():
    longer_sequences = pipeline(2, 3.5, 4, best=(1, 1, 2))
    unfrozen_layers = pipeline(2, 2, 1, 1, best=(1, 1, 1, 1), width=2)
    assert outcome(longer_sequences) == outcome(unfrozen_layers) == "nothing"


def test_a_message_at_start_up_makes_no_pipeline():
    first, second, last = replicas(1, 2, 1)
    sender, receiver = (
        replace(first, links=(PeerCounts("0", 1, sent=1),)),
        replace(second, links=(PeerCounts("0", 0, received=1),)),
    )
    assert outcome([sender, receiver, last]) == (1,)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.floats(1, 2), min_size=1, max_size=3), st.integers(2, 4), st.floats(1.4, 5), st.randoms())
def test_only_a_planted_gpu_is_named_whatever_the_stages_and_however_many_steps_are_timed(stages, width, factor, rng):
    def sampled(rank):
        time, share = rank.recent_intervals[0].device, rng.randint(1, 50) / 50
        seconds = (share * each for each in (time.seconds, time.compute_seconds, time.wait_seconds))
        return replace(rank, recent_intervals=(third(device=DeviceTime(round(50 * share), *seconds)),) * 3)

    work = [stage * rng.uniform(1, 1.05) for stage in stages for _ in range(width)]
    assert outcome([*map(sampled, pipeline(*work, width=width))]) == "nothing"
    planted = rng.randrange(len(work))
    work[planted] *= factor
    ranks = [*map(sampled, pipeline(*work, width=width))]
    # A light stage of a long step may cost too little for an incident.
    assert outcome(ranks) == (planted,) or (len(stages) > 2 and f"rank {planted} " in verdict_on(ranks).advice)
