import os

from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.phase_clock import PhaseClock
from train_exporter.board.reader import BoardReader
from train_exporter.model.rank_ranges import as_runs
from train_exporter.model.snapshot import Group

seeded = settings(derandomize=True, deadline=None)


def test_a_write_cut_short_by_death_leaves_the_last_whole_value():
    board = Board()
    reader = BoardReader(board.fd)
    board.write(layout.WORKERS, [1, 2])
    assert reader.read(layout.WORKERS) == [1, 2]
    board.slots[layout.WORKERS.offset // 8] += 1
    assert reader.read(layout.WORKERS) == [1, 2]
    assert BoardReader(board.fd).read(layout.WORKERS) is None
    assert not board.write(layout.WORKERS, "x" * layout.WORKERS.capacity)


def test_a_reader_never_sees_a_mixture_of_two_writes():
    board = Board()
    reader = BoardReader(board.fd)
    if (writer := os.fork()) == 0:
        for number in range(20_000):
            board.write(layout.WORKERS, [number] * (number % 200 + 1))
            board.add_event(0, number, number)
        os._exit(0)
    seen = set()
    while not os.waitpid(writer, os.WNOHANG)[0] or not seen:
        if value := reader.read(layout.WORKERS):
            assert value == [value[0]] * (value[0] % 200 + 1)
            seen.add(value[0])
        assert all(event.start == event.end == event.serial - 1 for event in reader.events(most=8))
    assert len(reader.events()) == layout.RING_EVENTS - 1


def test_a_forked_child_that_disowns_the_board_writes_to_its_own():
    board = Board()
    slots = board.slots
    if (child := os.fork()) == 0:
        board.disown()
        slots[layout.STEPS] = 99
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert slots[layout.STEPS] == 0


@seeded
@given(st.sets(st.integers(0, 200)))
def test_a_groups_ranges_give_back_its_members(members):
    assert list(Group("g", as_runs(sorted(members))).ranks()) == sorted(members)


@seeded
@given(st.lists(st.tuples(st.floats(0.01, 10), st.integers(0, 2), st.floats(0, 1)), min_size=1))
def test_phase_counters_never_fall_and_add_up_to_wall_time(stretches):
    clock, totals, shown = PhaseClock(), [0.0, 0.0, 0.0], [0.0, 0.0, 0.0]
    for seconds, phase, moved_share in stretches:
        totals[phase] += seconds
        moved = totals[0] * moved_share
        totals[0], totals[1] = totals[0] - moved, totals[1] + moved
        before, shown = shown, clock.advance(totals, sum(totals))
        assert all(new >= old for old, new in zip(before, shown, strict=True))
        assert abs(sum(shown) - sum(totals)) < 1e-6
