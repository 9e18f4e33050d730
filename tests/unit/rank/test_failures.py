from time import monotonic

import pytest

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.decoder import Decoder
from train_exporter.board.reader import BoardReader
from train_exporter.rank.probes.failures import MOST_CHARACTERS_READ, record_exception
from train_exporter.rank.recorder import Recorder

WORKERS_TRACEBACK = 'Original Traceback (most recent call last):\n  File "/src/data.py", line 41, in read_sample\n'


@pytest.fixture
def recorder():
    recorder = Recorder(Board(), monotonic(), tracing=False)
    yield recorder
    recorder.board.close()


def shown(recorder):
    return Decoder(BoardReader(recorder.board.fd)).rank(monotonic(), 0.0).failure


def test_only_the_ends_of_a_huge_message_are_read(recorder):
    filler = 'File "' * MOST_CHARACTERS_READ
    unread = '\n  File "/src/middle.py", line 1, in middle\nconnection reset by peer\n'
    record_exception(recorder, RuntimeError(f"{WORKERS_TRACEBACK}{filler}{unread}{filler}the end"))
    failure = shown(recorder)
    assert [frame.function for frame in failure.frames] == ["read_sample"]
    assert not failure.from_peer
    assert failure.message.startswith("Original Traceback")
    assert failure.message.endswith("the end")


@pytest.mark.parametrize("exiting", [True, False])
def test_a_caught_exception_counts_before_the_exit_only_if_sys_exit_has_ended_the_script_over_it(recorder, exiting):
    record_exception(recorder, ValueError("n/a"), caught=True, exiting=exiting)
    assert shown(recorder) is None
    recorder.slots[layout.RETURNED_AT] = monotonic()
    assert (shown(recorder) is not None) == exiting
