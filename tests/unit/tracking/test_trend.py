"""Leaks and their look-alikes, as series of readings. The random ones are seeded."""

import math
import random

import pytest

from train_exporter.tracking.forecast import SHORTEST_SECONDS, Forecast, least_growth
from train_exporter.tracking.trend import Trend

GIB = 1 << 30
LIMIT = 64 * GIB
DAY = 86400


def first_warning(size_at, seconds, period=2.0, peak_at=lambda _: 0):
    """The time of the first warning, and the usage then."""
    trend, forecast = Trend(), Forecast()
    for now in (period * count for count in range(int(seconds / period))):
        trend.add(now, used := int(size_at(now)), peak_at(now))
        usage = forecast.of(now, used, LIMIT, trend.growth(least_growth(used, LIMIT), SHORTEST_SECONDS))
        if usage.near_seconds is not None:
            return now, usage
    return None


@pytest.mark.parametrize("seed", range(150))
def test_any_leak_is_announced_with_a_third_of_its_time_left(seed):
    dice = random.Random(seed)
    length = 40 * (7 * DAY / 40) ** dice.random()
    base, begins = dice.uniform(0.05, 0.8) * LIMIT, dice.choice([0, 1, 3]) * dice.random() * length
    noise = dice.choice([0, 0.01, 0.03]) * (LIMIT - base)
    rate, stair = (LIMIT - base - noise) / length, dice.choice([1e-6, 0.02, 0.08]) * length

    def size_at(now):
        return base + rate * stair * (max(now - begins, 0) // stair) + noise * dice.random()

    at, usage = first_warning(size_at, begins + length, max(2.0, length / 300))
    left = begins + length - at
    assert at > begins
    assert left >= length / 3
    assert usage.remaining_seconds == pytest.approx(left, rel=0.7 if stair > 1 or noise else 0.1)


@pytest.mark.parametrize("seed", range(150))
def test_no_warm_up_jump_or_noise_is_taken_for_a_leak(seed):
    dice = random.Random(seed)
    base = dice.uniform(0.05, 0.8) * LIMIT
    room, begins, warm_up = LIMIT - base, dice.choice([0, 50]), dice.uniform(1, 30)
    cache, noise = dice.uniform(0, 0.35) * room, dice.choice([0, 0.003, 0.01]) * room
    jump, jumps_at = dice.uniform(0, 0.5) * room, dice.uniform(120, 400)

    def size_at(now):
        filled = min(max(now - begins, 0) / warm_up, 1)
        return base + cache * filled + jump * (now > jumps_at) + noise * dice.random()

    assert first_warning(size_at, 600) is None


@pytest.mark.parametrize(
    "size_at",
    [
        pytest.param(lambda now: 60 * GIB + now * 4 * GIB / (90 * DAY), id="a creep of months"),
        pytest.param(lambda now: GIB + 20 * GIB * min(now / 3600, 1), id="a cache that fills for an epoch"),
        pytest.param(lambda now: GIB + 40 * GIB * (1 - math.exp(-now / 3600)), id="a cache with more and more hits"),
        pytest.param(lambda now: GIB + 20 * GIB * (now % 1800) / 1800, id="a sawtooth"),
        pytest.param(lambda now: GIB + 14 * GIB * min(now // 600, 3), id="a rotation of four checkpoints"),
    ],
)
def test_a_healthy_day_brings_no_warning(size_at):
    assert first_warning(size_at, DAY, period=20) is None


def test_a_limit_that_is_minutes_away_is_announced_within_a_minute():
    at, usage = first_warning(lambda now: GIB + now * 63 * GIB / 400, 400)
    assert 45 <= at <= 50
    assert usage.remaining_seconds == pytest.approx(400 - at)


def test_a_warm_up_of_a_minute_is_not_carried_on_to_the_limit():
    assert first_warning(lambda now: 10 * GIB + 4 * GIB * min(now / 60, 1), 600) is None


def test_an_evaluation_that_gathers_its_outputs_is_no_leak_the_second_time():
    trend, found = Trend(), []
    for now in range(0, 7200, 2):
        trend.add(now, 10 * GIB + 20 * GIB * (now % 1800 / 60) * (now % 1800 < 60))
        found += [now] * bool(trend.growth(GIB, SHORTEST_SECONDS))
    assert max(found) < 60


def test_the_swing_above_the_low_point_counts_against_the_limit():
    def low(now):
        return GIB + now * 31 * GIB / 7200

    at, usage = first_warning(low, 7200, period=10, peak_at=lambda now: low(now) + 32 * GIB)
    assert usage.remaining_seconds == pytest.approx(7200 - at, rel=0.1)
    assert at < 4800


def test_a_peak_that_came_once_does_not():
    at, usage = first_warning(lambda now: now * LIMIT / 7200, 7200, 10, lambda now: 60 * GIB * (now == 1000))
    assert usage.remaining_seconds == pytest.approx(7200 - at, rel=0.1)


def test_growth_that_was_given_back_is_no_news_until_it_goes_further():
    trend = Trend()
    for now in range(100):
        trend.add(now, now * GIB)
    found = []
    for now in range(100, 250):
        trend.add(now, (now - 100) * GIB)
        found.append(trend.growth(GIB))
    assert not any(found[:110])
    assert found[-1].bytes_per_second == GIB


def test_growth_is_still_known_just_after_a_kill_has_freed_the_memory():
    trend = Trend()
    for now in range(30):
        trend.add(now, now * GIB)
    trend.add(30, 0)
    assert trend.last_growth(GIB, since=25).bytes == 29 * GIB
    assert trend.last_growth(GIB, since=31) is None


def test_a_long_leak_takes_little_memory():
    trend = Trend()
    for now in range(100_000):
        trend.add(now, now)
    assert len(trend) < 250
    assert trend.growth(0).seconds == pytest.approx(100_000, rel=0.01)
