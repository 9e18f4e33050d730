from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.board.layout import MARKS
from train_exporter.board.marks import is_reached, unreached


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 600 * MARKS), st.sets(st.integers(0, MARKS - 1), max_size=20))
def test_exactly_the_unwritten_marks_are_found_on_any_lap_and_in_any_order_of_streams(issued, lags):
    last, page = MARKS + issued, bytearray(MARKS)
    open_marks = sorted(last - lag for lag in lags if last - lag >= MARKS)
    marks = range(max(last - 2 * MARKS, MARKS), last + 1)
    for mark in marks:
        if mark not in open_marks:
            page[mark % MARKS] = mark // MARKS % 256
    assert unreached(bytes(page), last) == open_marks
    assert [mark for mark in marks[-MARKS:] if not is_reached(page, mark)] == open_marks
