from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.sources.gpu.watch import ThrottleClock

HOT = ("hw_thermal",)


def seconds_after(*samples):
    clock = ThrottleClock()
    for active, counter in samples:
        clock.advance(1.0, active, {} if counter is None else {"hw_thermal": counter})
    return clock.seconds["hw_thermal"]


def test_a_counter_that_moves_is_believed_over_samples():
    assert seconds_after(((), 100), (HOT, 100.25), (HOT, 100.25), ((), 100.5)) == 0.5


def test_a_counter_that_never_moves_gives_way_to_samples():
    assert seconds_after(((), 100), (HOT, 100), (HOT, 100)) == 2


def test_time_is_not_counted_twice_when_a_counter_returns():
    assert seconds_after(((), 0), (HOT, 1), (HOT, None), (HOT, 3)) == 3


def test_a_counter_that_restarts_loses_nothing():
    assert seconds_after(((), 100), (HOT, 101), (HOT, 0), (HOT, 1)) == 2


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([(), HOT, None]), st.none() | st.floats(0, 1e6)), max_size=12))
def test_time_throttled_never_falls(samples):
    totals = [seconds_after(((), None), *samples[:count]) for count in range(len(samples) + 1)]
    assert totals == sorted(totals)
