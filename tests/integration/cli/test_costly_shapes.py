"""Documents within the limits, shaped so that careless code would take quadratic time or many times their size."""

import pytest

from tests.support.large_inputs import asked, document, reported, waiting
from train_exporter.outputs.size_limits import MOST_LISTED_RANKS

RANKS = range(MOST_LISTED_RANKS)
FRAME = {"function": "f", "file": "/a.py", "line": 1}
WIDE = "\U0001f600"  # one such character makes Python store a whole text at 4 bytes a character


def interval(phase_seconds):
    return {"age_seconds": 0, "seconds": 10, "steps": 5, "phase_seconds": phase_seconds}


def pair_of(rank):
    return [[rank - rank % 2, rank - rank % 2 + 2, 1]]


def half_are_slow():
    process = {"pid": 1, "profile": [{"frames": [FRAME], "share": 1}]}
    return document([{"rank": r, "thirds": [interval({"peers": 9 * (r % 2)})] * 3, "process": process} for r in RANKS])


def pairs_are_stuck():
    nodes = [{"host": str(rank)} for rank in range(4 * len(RANKS))]
    return document([waiting(rank, "0", pair_of(rank), host=str(rank)) for rank in RANKS], nodes=nodes)


def pairs_wait_for_each_other():
    def crossed(rank):
        groups = [{"name": str(side), "members": pair_of(rank), "entered": int(side == rank % 2)} for side in (0, 1)]
        pending = [{"op": "barrier", "group": str(rank % 2), "position": 1, "age_seconds": 100}]
        return {"rank": rank, "progress_age_seconds": 100, "phase": "input", "groups": groups, "pending": pending}

    return document(list(map(crossed, RANKS)))


def overlapping_intervals():
    return document([{"rank": 0, "timeline": [interval(dict.fromkeys(map(str, range(1000)), 1))] * 1000}])


def long_cells():
    return document([{"rank": rank, "host": "'" * 1900 + WIDE} for rank in RANKS])


def many_nodes():
    return document(nodes=[{"host": "'" * 300 + WIDE}] * 100_000)


def long_frames():
    frame = {"function": "'" * 3200 + WIDE, "file": "'" * 3200}
    threads = [{"name": "t", "frames": [frame | {"line": line}] * 80} for line in range(60)]
    return document([{"rank": 0, "process": {"pid": 1, "threads": threads}}])


@pytest.mark.parametrize("make", [half_are_slow, pairs_are_stuck, pairs_wait_for_each_other])
def test_a_job_with_many_culprits_is_judged_in_time(make):
    assert asked("diagnose", [make()], most_seconds=6).status == 1


@pytest.mark.parametrize("make", [overlapping_intervals, long_cells, many_nodes, long_frames])
def test_a_page_is_written_within_the_caps(make):
    assert reported(make(), "--html", "/dev/null", most_seconds=10).status == 0
