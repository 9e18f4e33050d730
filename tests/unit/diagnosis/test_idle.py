"""Ranks that are in no collective, and when a page is due."""

from dataclasses import replace

import pytest

from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted, redacted_verdict
from train_exporter.diagnosis.status import may_abort
from train_exporter.model.snapshot import (
    Exit,
    Frame,
    Gpu,
    Group,
    PendingOp,
    Process,
    Rank,
    Rendezvous,
    Snapshot,
    Thread,
)

WORLD = Group("0", ((0, 3, 1),), "gloo", 600.0, entered=4, completed=4)


def rank(number, seconds, function="work", working=False, **thread):
    threads = (Thread("MainThread", (Frame(function, "/src/train.py", 5),), 100 + number, **thread),)
    process = Process(100 + number, "sleeping", working=working, threads=threads)
    return Rank(number, progress_age_seconds=seconds, groups=(WORLD,), process=process)


def in_barrier(number, seconds):
    pending = (PendingOp("barrier", "0", 5, seconds, blocking=True),)
    return replace(rank(number, seconds, "sync"), groups=(replace(WORLD, entered=5),), pending=pending)


def job(*ranks, world_size=3):
    return Snapshot("job", world_size=world_size, ranks=ranks)


WAITS = [{"blocked_on": "store"}, {"polls_for": "file"}, {"polls_for": "condition"}, {"other_end": 100}]


@pytest.mark.parametrize("wait", WAITS)
def test_a_rank_that_waits_outside_collectives_is_blamed_only_if_nobody_else_can_be(wait):
    waiting = rank(1, 200, "wait", **wait), in_barrier(2, 200)
    assert diagnose(job(rank(0, 1), *waiting)).kind == "healthy"
    assert diagnose(job(replace(rank(0, 200), limit_seconds=900), *waiting)).kind == "healthy"
    assert diagnose(job(rank(0, 20), *waiting)).culprits == (0,)
    assert diagnose(job(in_barrier(0, 20), *waiting)).culprits == (1,)


def test_a_long_idle_rank_is_late_only_from_when_it_is_needed():
    assert diagnose(job(rank(0, 1), rank(1, 3600), rank(2, 1))).kind == "healthy"
    assert diagnose(job(in_barrier(0, 5), rank(1, 3600), in_barrier(2, 5))).kind == "healthy"
    verdict = diagnose(job(in_barrier(0, 20), rank(1, 3600), in_barrier(2, 20)))
    assert (verdict.culprits, verdict.lasted_seconds, verdict.page_due) == ((1,), 5, False)


def test_a_rank_in_a_store_may_wait_for_another_node():
    assert not diagnose(job(rank(1, 200, blocked_on="store"))).conclusive
    assert diagnose(job(rank(1, 200, blocked_on="socket"))).culprits == (1,)


def test_of_idle_ranks_the_odd_one_is_a_suspect_and_a_tie_shows_both_lines():
    verdict = diagnose(job(rank(0, 20, "get"), rank(1, 20, "score"), rank(2, 20, "get")))
    assert verdict.culprits == (1,)
    assert "not certain" in " ".join(verdict.details)
    assert "Ranks 0, 2 are idle in get (train.py:5)." in verdict.details
    tie = diagnose(job(rank(0, 20, "get"), rank(1, 20, "score"), world_size=2))
    assert tie.culprits == (0, 1)
    assert all(f"{name} (train.py:5)" in " ".join(tie.details) for name in ("get", "score"))


@pytest.mark.parametrize("culprit", [{"working": True}, {}], ids=["working", "within grace"])
def test_the_page_comes_a_minute_before_the_timeout_and_the_abort_no_sooner_than_asked(culprit):
    def after(seconds):
        root = replace(rank(0, seconds, **culprit), limit_seconds=15 if culprit else 900)
        snapshot = job(root, in_barrier(1, seconds), in_barrier(2, seconds))
        verdict = diagnose(snapshot)
        return verdict.kind == "stall" and verdict.page_due, may_abort(snapshot, verdict)

    assert (after(535), after(545)) == ((False, False), (True, False))


def test_a_busy_gpu_is_work_unless_it_is_stuck():
    busy = replace(rank(0, 20), gpu=Gpu("GPU-1", utilization_ratio=0.9))
    assert diagnose(job(busy, world_size=1)).working
    assert not diagnose(job(replace(busy, device_stuck=True), world_size=1)).working


def test_a_rank_that_recompiles_alone_is_said_to():
    compiling = replace(rank(0, 400), phase="compile", compiles=7, limit_seconds=900)
    verdict = diagnose(job(compiling, *(replace(in_barrier(number, 400), compiles=2) for number in (1, 2))))
    assert "It alone has recompiled: 7 compilations, against 2 on its peers." in verdict.details
    assert "recompiles" in verdict.advice


def test_strangers_see_no_path_or_address():
    snapshot = job(rank(0, 20, blocked_on="socket", target="10.1.2.3:443"), world_size=1)
    verdict = diagnose(snapshot)
    assert "Blocked on: 10.1.2.3:443" in verdict.details
    assert "10.1.2.3" not in repr((redacted(snapshot), redacted_verdict(verdict, job())))


def test_advice_names_no_line_where_none_is_shown():
    verdict = diagnose(job(Rank(0, progress_age_seconds=20), world_size=1))
    assert "that line" not in verdict.advice


def test_a_rank_that_once_skipped_a_new_group_is_named():
    def making(number, count):
        return replace(rank(number, 20), rendezvous=Rendezvous("new_group", "", count, 20), rendezvous_calls=count)

    verdict = diagnose(job(making(0, 3), making(1, 3), making(2, 2)))
    assert (verdict.cause, verdict.culprits) == ("collective_mismatch", (2,))


def test_a_rank_that_only_communicates_may_be_serving_its_peers():
    server = replace(rank(0, 3600), only_communicates=True, limit_seconds=900)
    finished = replace(rank(1, 3), state="finished", exit=Exit(2, 0))
    assert diagnose(job(server, rank(1, 1), world_size=2)).kind == "healthy"
    assert diagnose(job(server, finished, world_size=2)).kind == "healthy"
    assert diagnose(job(server, rank(1, 20), world_size=2)).culprits == (1,)
    assert diagnose(job(server, replace(server, rank=1), world_size=2)).culprits == (0, 1)
