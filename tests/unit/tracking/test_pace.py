"""When a rank counts as slower than it used to be."""

import random

import pytest

from tests.support.paced_job import PacedRank

USUAL = {"compute": 0.5, "samples": 8, "tokens": 4096}


def changed(**changes):
    return USUAL | changes


def test_it_says_by_how_much_and_since_when_once_it_has_lasted_three_stall_limits():
    rank = PacedRank().train(300, 0.5).train(35, 2.0)
    assert not rank.slowdowns
    found = rank.train(30, 2.0).rank.slowdown
    assert (found.ratio, found.usual.seconds, found.recent.seconds) == pytest.approx((4, 0.5, 2))
    assert found.since_step == 600
    assert found.age_seconds == 66


def test_a_slowdown_never_becomes_the_usual_pace_and_ends_when_the_steps_are_fast_again():
    rank = PacedRank().train(60, 0.5).train(20_000, 1.0)
    assert rank.rank.slowdown.ratio == pytest.approx(2)
    assert rank.train(20, 0.5).rank.slowdown is None


def test_a_creep_over_hours_is_noticed():
    rank = PacedRank()
    rank.train(6 * 3600, lambda: 2 + 2 * rank.now / (4 * 3600))
    assert 1.5 < rank.slowdowns[0].ratio < 1.6


@pytest.mark.parametrize(
    "steps",
    [
        [changed(compute=2.0, samples=16, tokens=8192)],
        [*[USUAL] * 15, changed(input=8.0)],
        [*[USUAL] * 15, changed(compile=8.0, compiles=1)],
        [*[USUAL] * 15, changed(compute=8.5, gc=8.0)],
        [*[USUAL] * 3, changed(compute=4.0)],
    ],
    ids=["more than a larger batch explains", "loader pauses", "recompiles", "garbage", "every fourth step"],
)
def test_these_are_slowdowns(steps):
    assert PacedRank().train(120, USUAL).train(120, *steps).rank.slowdown


@pytest.mark.parametrize(
    "steps",
    [
        [changed(compute=2.0, samples=32)],
        [changed(compute=2.0, tokens=16384)],
        [changed(compute=2.0, passes=4, batches=4)],
        [changed(samples=1, tokens=512)],
        [*[USUAL] * 3, changed(compute=4.0, input=2.0, batches=20, samples=160)],
        [*[USUAL] * 20, changed(compute=30.0)],
        [changed(validation=1.0)],
        [changed(checkpoint=1.0)],
        [changed(compute=1.5, queued=1.0, peers=1.0)],
    ],
    ids=[
        "larger batch",
        "longer sequences",
        "more accumulation",
        "smaller batch",
        "evaluation with a loader",
        "evaluation without one",
        "declared evaluation",
        "saving",
        "busy machine",
    ],
)
def test_these_are_not(steps):
    assert not PacedRank().train(120, USUAL).train(600, *steps).slowdowns


def test_neither_a_slow_warm_up_nor_a_brief_fast_start_is_the_usual_pace():
    assert not PacedRank().train(15, 0.05).train(600, 0.5).slowdowns
    assert PacedRank().train(60, 3.0).train(60, 0.5).train(90, 1.5).rank.slowdown.ratio == pytest.approx(3)


def test_a_new_optimizer_has_a_pace_of_its_own():
    rank = PacedRank().train(120, 0.5)
    rank.stage += 1
    assert not rank.train(300, 2.0).slowdowns
    assert rank.train(120, 4.0).rank.slowdown.ratio == pytest.approx(2)


def test_a_cpu_that_waits_for_its_gpu_in_every_tenth_step_is_judged_by_all_steps():
    def run(launch, whole):
        return PacedRank().train(120, *[0.01] * 9, 1.91).train(120, *[launch] * 9, whole - 9 * launch).rank.slowdown

    assert run(0.01, 6.0).ratio == pytest.approx(3)
    assert run(0.05, 2.0) is None


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["lognormal", "spiky", "long steps"])
def test_an_hour_of_noise_is_no_slowdown_and_hides_no_large_one(seed, kind):
    draw = random.Random(seed)
    step = {
        "lognormal": lambda: 0.5 * draw.lognormvariate(0, 0.6),
        "spiky": lambda: draw.choice([0.02] * 40 + [0.3] * 9 + [4]) * draw.uniform(0.8, 1.2),
        "long steps": lambda: 3 * draw.lognormvariate(0, 0.4),
    }[kind]
    rank = PacedRank().train(3600, step)
    assert not rank.slowdowns
    assert rank.train(600, lambda: 8 * step()).slowdowns


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_slowdown_near_the_threshold_is_one_slowdown(seed):
    draw = random.Random(seed)
    rank = PacedRank().train(600, lambda: 0.5 * draw.lognormvariate(0, 0.3))
    rank.train(3600, lambda: draw.lognormvariate(0, 0.3))
    assert 1 <= len({each.since_step for each in rank.slowdowns}) <= 2


def test_a_declared_evaluation_does_not_end_a_slowdown():
    evaluation = changed(compute=2.5, eval=60.0, batches=200)
    rank = PacedRank().train(300, USUAL).train(3600, *[changed(compute=2.5)] * 120, evaluation)
    assert len({each.since_step for each in rank.slowdowns}) == 1
