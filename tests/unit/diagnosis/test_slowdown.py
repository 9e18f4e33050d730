"""What the verdict says when all ranks have become slower, and what goodput makes of it."""

from dataclasses import replace

import pytest

from tests.support import samples
from tests.support.paced_job import PacedRank
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted
from train_exporter.model.snapshot import Frame, Hotspot, Process, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.tracking.goodput import Goodput

HOOK, STEP = Frame("inspect", "/home/ada/train.py", 9), Frame("train_step", "/home/ada/train.py", 20)


def slowed(number=0, **step):
    return PacedRank(number).train(120, 0.5).train(90, {"compute": 0.5} | step).rank


def verdict_on(*ranks, world_size=None):
    return diagnose(Snapshot("job", world_size=world_size or len(ranks), ranks=ranks))


def test_it_blames_nobody_and_says_how_much_since_when_and_where():
    rank = slowed(compute=2.0)
    profile = Hotspot((HOOK, STEP), 0.75), Hotspot((STEP,), 0.25)
    rank = replace(rank, process=replace(rank.process, profile=profile))
    snapshot = Snapshot("job", world_size=2, ranks=(rank, slowed(1, compute=2.0)))
    verdict = diagnose(snapshot)
    assert verdict.gist == ("slow", "slowdown", (), True)
    assert verdict.cost_ratio == pytest.approx(0.75)
    assert verdict.headline.startswith("Steps are 4.0 times as slow as they were: every rank has been slower for 90")
    assert verdict.details[:3] == (
        "A step takes 2.0 s, and used to take 500 ms; the size of its batch is unknown.",
        "What grew: the step's own work, from 500 ms to 2.0 s.",
        "A short profile of rank 0 finds 75% in inspect (train.py:9), 25% in train_step (train.py:20).",
    )
    assert diagnose(redacted(snapshot)).details == verdict.details


@pytest.mark.parametrize(
    ("step", "grew", "advice"),
    [
        ({"input": 1.0}, "waiting for batches, from 0.0 ms to 1.0 s", "num_workers"),
        ({"compute": 1.5, "gc": 1.0}, "garbage collection, from 0.0 ms to 1.0 s", "gc.freeze"),
        ({"peers": 1.0}, "waiting for peers, from 0.0 ms to 1.0 s", "network"),
        ({"reward": 1.0}, "phase reward, from 0.0 ms to 1.0 s", "what grows"),
    ],
)
def test_the_part_that_grew_is_named_and_decides_the_advice(step, grew, advice):
    verdict = verdict_on(slowed(0, **step), slowed(1, **step))
    assert f"What grew: {grew}." in verdict.details
    assert advice in verdict.advice


def test_slower_input_is_looked_for_in_the_loader_workers():
    worker = Process(7, "running", profile=(Hotspot((Frame("decode", "data.py", 3),), 1.0),))
    details = verdict_on(replace(slowed(input=1.0), workers=(worker,))).details
    assert "A short profile of rank 0's loader workers finds 100% in decode (data.py:3)." in details


def test_the_function_that_recompiles_is_named():
    verdict = verdict_on(replace(slowed(compile=1.0, compiles=1), recompiled=HOOK))
    assert "torch.compile recompiles inspect (train.py:9) 1.0 times a step." in verdict.details
    assert "TORCH_LOGS=recompiles" in verdict.advice
    hidden = redacted(Snapshot("job", world_size=1, ranks=(replace(slowed(compile=1.0, compiles=1), recompiled=HOOK),)))
    assert "/home/ada" not in repr(hidden)
    assert diagnose(hidden).details == verdict.details


@pytest.mark.parametrize(("reasons", "told"), [(("hw_thermal",), True), (("gpu_idle",), False)])
def test_a_lower_clock_is_named_unless_the_gpu_is_only_idle(reasons, told):
    rank = slowed(compute=1.0)
    usual, recent = replace(rank.slowdown.usual, sm_clock_hertz=2e9), replace(rank.slowdown.recent, sm_clock_hertz=1e9)
    slowdown, gpu = replace(rank.slowdown, usual=usual, recent=recent), samples.gpu(throttle_reasons=reasons)
    details = verdict_on(replace(rank, slowdown=slowdown, gpu=gpu)).details
    assert ("The clock of rank 0's GPU has fallen from 2000 to 1000 MHz: hw_thermal." in details) == told


@pytest.mark.parametrize(
    ("function", "steps", "is_slow"),
    [("run_validation", (0.5, 0.5, 0.5, 4), False), ("upload", (0.5, 0.5, 0.5, 4), True), ("run_eval", (2,), True)],
)
def test_frequent_long_steps_are_a_slowdown_unless_the_profile_shows_an_evaluation(function, steps, is_slow):
    rank = PacedRank().train(120, 0.5).train(120, *steps).rank
    profile = (Hotspot((HOOK, Frame(function, "train.py", 30)), 0.7),)
    assert verdict_on(replace(rank, process=replace(rank.process, profile=profile))).is_incident == is_slow


def test_ranks_that_are_not_alike_are_no_slowdown():
    assert not verdict_on(slowed(0, compute=2.0), slowed(1)).is_incident
    assert not verdict_on(slowed(0, compute=2.0), slowed(1, peers=1.5)).is_incident


def test_a_node_that_only_waits_longer_may_be_waiting_for_a_straggler_elsewhere():
    assert not verdict_on(slowed(0, peers=1.5), slowed(1, peers=1.5), world_size=4).conclusive
    own = verdict_on(slowed(0, compute=2.0), slowed(1, compute=2.0), world_size=4)
    assert own.conclusive
    assert "every rank on gpu-7" in own.headline


@pytest.mark.parametrize(
    ("step", "verdict", "expected"),
    [
        ({"compute": 2.0}, Verdict("slow", "slowdown"), {"productive": 5, "slowdown": 15}),
        ({"compute": 0.5, "input": 1.5}, Verdict("slow", "slowdown"), {"productive": 5, "input": 15}),
        ({"compute": 0.5}, Verdict("diverged", "not_finite"), {"diverged": 5}),
    ],
)
def test_goodput_books_the_loss_once(step, verdict, expected):
    rank, goodput = PacedRank().train(120, 0.5).train(90, step), Goodput()
    goodput.update(Snapshot("job", ranks=(rank.rank,)), Verdict(), rank.now)
    before = goodput.seconds
    for _ in range(10):
        rank.step(**step)
        goodput.update(Snapshot("job", ranks=(rank.rank,)), verdict, rank.now)
    growth = {name: seconds - before.get(name, 0) for name, seconds in goodput.seconds.items()}
    assert {name: seconds for name, seconds in growth.items() if seconds > 1e-6} == pytest.approx(expected)
