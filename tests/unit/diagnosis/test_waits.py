"""Waits that the simulator does not make."""

from dataclasses import replace

from train_exporter.diagnosis.judge import diagnose
from train_exporter.model.snapshot import Group, PeerCounts, PendingOp, Process, Rank, Rendezvous, Snapshot

WORLD = Group("0", ((0, 2, 1),), "gloo", 1800.0)


def story(*ranks, **facts):
    verdict = diagnose(Snapshot("job", **{"world_size": len(ranks), **facts}, ranks=ranks))
    return verdict.cause, verdict.culprits


def inside(rank, op, position, sent=0, received=0, group=WORLD, **facts):
    pending = (PendingOp(op, "0", position, 40.0, 1 - rank, blocking=True),)
    links = (PeerCounts("0", 1 - rank, sent, received),)
    return Rank(rank, groups=(group,), links=links, pending=pending, progress_age_seconds=40.0, **facts)


def test_two_ranks_that_both_send_first_are_both_named():
    assert story(inside(0, "send", 1, sent=1), inside(1, "send", 1, sent=1)) == ("collective_mismatch", (0, 1))


def test_a_rank_kept_in_a_finished_receive_by_another_threads_gil_is_frozen():
    held = inside(0, "recv", 1, received=1, heartbeat_age_seconds=40.0)
    assert story(held, inside(1, "recv", 1, sent=1, received=1)) == ("frozen", (0,))


def test_a_receive_from_anyone_waits_for_whoever_is_blocked():
    listener = replace(inside(0, "recv", 0), links=(), pending=(PendingOp("recv", "0", 0, 40.0, blocking=True),))
    assert story(listener, Rank(1, groups=(WORLD,), progress_age_seconds=40.0)) == ("user_code", (1,))


def test_ranks_that_all_pass_for_working_as_they_spin_are_not_called_busy():
    nccl = replace(WORLD, backend="nccl", runs_ahead=True)
    ranks = []
    for rank in range(2):
        groups = tuple(replace(nccl, name=str(name), entered=int(name == rank)) for name in range(2))
        pending, process = (PendingOp("all_reduce", str(rank), 1, 40.0),), Process(1, "running", working=True)
        ranks.append(Rank(rank, groups=groups, pending=pending, process=process, progress_age_seconds=40.0))
    assert story(*ranks) == ("collective_mismatch", ())


def joining(rank, address="node-0:29500"):
    call = Rendezvous("init_process_group", address, 1, 40.0, 600.0)
    return Rank(rank, state="starting", rendezvous=call, rendezvous_calls=1, progress_age_seconds=40.0)


def test_at_a_rendezvous_the_rank_that_is_absent_or_at_another_port_is_named():
    assert story(joining(0), joining(1), joining(2, "node-0:29501")) == ("rendezvous", (2,))
    assert story(joining(0), joining(1), world_size=3, absent_ranks=(2,)) == ("rendezvous", (2,))
    assert story(joining(0), joining(1), world_size=3) == ("unknown", ())
