from functools import reduce

from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.model.snapshot import Frame
from train_exporter.tracking.limits import FLOOR_SECONDS, Gap, learned_limit, with_gap

GRACE = 900.0
UPLOAD, READ = Frame("upload", "train.py", 7), Frame("read", "train.py", 9)


def gap(seconds, ended_at=0.0, early=False, alarmed=False, at=()):
    return Gap(seconds, ended_at, early, alarmed, 100, frozenset(at))


def limit(*gaps, now=0.0, steps=100, at=()):
    return learned_limit(reduce(with_gap, gaps, []), now, steps, GRACE, set(at))


def test_a_long_pause_soon_counts_only_at_its_own_line():
    pause = gap(600, alarmed=True, at=[UPLOAD])
    assert limit(pause, steps=105) == GRACE
    assert limit(pause, steps=200) == limit(pause, steps=200, at=[READ]) == FLOOR_SECONDS
    assert limit(pause, steps=200, at=[UPLOAD], now=30 * 3600) == GRACE


def test_a_long_pause_with_no_line_soon_earns_only_a_minute():
    assert limit(gap(600), steps=200) == 60


def test_a_pause_at_one_line_erases_nothing_that_others_have_taught():
    gaps = gap(10), gap(100, at=[READ]), gap(600, at=[UPLOAD])
    assert limit(*gaps, steps=200) == 30
    assert limit(*gaps, steps=200, at=[READ]) == 300


def test_short_steps_get_the_floor():
    assert limit() == limit(gap(0.1), gap(5)) == FLOOR_SECONDS == 15


def test_the_limit_is_three_times_the_longest_gap_and_at_most_the_grace():
    assert limit(gap(20), gap(8)) == 60
    assert limit(gap(2000)) == GRACE


def test_a_gap_that_raised_an_alarm_earns_less():
    assert limit(gap(100, alarmed=True)) == 150


def test_start_up_counts_only_until_the_job_has_settled():
    gaps = gap(100, early=True), gap(10)
    assert limit(*gaps, steps=1) == 300
    assert limit(*gaps, steps=3) == 30


def test_a_restarts_start_up_does_not_erase_what_was_learned():
    assert limit(gap(10), gap(100, early=True)) == 30


def test_a_gap_is_forgotten_after_hours_and_a_long_one_later():
    assert limit(gap(20), gap(10, ended_at=5 * 3600), now=7 * 3600) == 30
    assert limit(gap(200), now=7 * 3600) == 600


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(0, 299), max_size=60))
def test_few_gaps_are_kept_and_never_at_the_cost_of_the_longest(lengths):
    kept = reduce(with_gap, map(gap, lengths), [])
    assert len(kept) <= 32
    assert learned_limit(kept, 0, 100, GRACE) == max(FLOOR_SECONDS, 3 * max(lengths, default=0))
