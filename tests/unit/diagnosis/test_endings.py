from dataclasses import replace

import pytest

from train_exporter.diagnosis.judge import diagnose
from train_exporter.model.snapshot import Exit, Failure, Gpu, Group, PendingOp, Rank, Snapshot

WORLD = Group("0", ((0, 3, 1),), "gloo", 1800.0, entered=9, completed=9)


def ended(rank, state, status, age=5.0, **facts):
    return Rank(rank, state=state, exit=Exit(age, status), **{"groups": (WORLD,), **facts})


def raised(rank, age, from_peer=False):
    return ended(rank, "failed", 1, age - 0.5, failure=Failure("RuntimeError", age_seconds=age, from_peer=from_peer))


def waiting(rank, seconds):
    op = PendingOp("all_reduce", "0", 10, seconds, blocking=True)
    return Rank(rank, groups=(replace(WORLD, entered=10),), pending=(op,), progress_age_seconds=seconds)


def story(*ranks, world_size=3):
    verdict = diagnose(Snapshot("job", world_size=world_size, ranks=ranks))
    return verdict.kind, verdict.cause, verdict.culprits, verdict.conclusive


HEALTHY = "healthy", "none", (), True


@pytest.mark.parametrize(("state", "status"), [("finished", 0), ("cancelled", -15)])
def test_a_job_that_ends_as_one_is_no_incident(state, status):
    assert story(*(ended(rank, state, status) for rank in range(3))) == HEALTHY


def test_the_first_to_raise_is_named_and_not_those_that_followed():
    ranks = raised(0, 4.0), raised(1, 5.0), ended(2, "cancelled", -15, 3.0)
    assert story(*ranks) == ("dead", "exited_early", (1,), True)


def test_a_peers_error_is_never_the_cause_even_if_it_showed_first():
    ranks = raised(0, 9.0, from_peer=True), ended(1, "failed", -9), raised(2, 9.0, from_peer=True)
    assert story(*ranks) == ("dead", "dead", (1,), True)


def test_a_kill_comes_before_the_errors_that_its_closed_sockets_cause():
    assert story(raised(0, 5.3), ended(1, "failed", -9, 5.0), waiting(2, 5.0))[1:3] == ("dead", (1,))


def test_a_crash_during_a_cancellation_is_no_incident():
    assert story(ended(0, "cancelled", -15, 9.0), ended(1, "cancelled", -15, 9.0), raised(2, 5.0)) == HEALTHY


def test_a_crash_on_a_failed_gpu_is_put_down_to_the_gpu():
    crashed = replace(raised(1, 5.0), gpu=Gpu("GPU-1", fault="Xid 79"))
    assert story(waiting(0, 5), crashed, waiting(2, 5)) == ("dead", "gpu", (1,), True)


def test_a_rank_that_raised_and_lingers_is_named_at_once_and_is_a_stall_past_its_limit():
    lingering = Rank(1, groups=(WORLD,), failure=Failure("ValueError", age_seconds=3.0), progress_age_seconds=3.0)
    verdict = diagnose(Snapshot("job", world_size=3, ranks=(waiting(0, 3), lingering, waiting(2, 3))))
    assert verdict.headline == "Failed: rank 1 raised ValueError, and has not exited."
    assert verdict.provisional
    assert story(waiting(0, 3), replace(lingering, told_to_stop=True), waiting(2, 3)) == HEALTHY
    late = replace(lingering, progress_age_seconds=20.0)
    assert story(waiting(0, 20), late, waiting(2, 20)) == ("stall", "exited_early", (1,), True)


def test_a_rank_that_finishes_first_is_at_fault_only_if_peers_go_on_waiting():
    assert story(waiting(0, 1), ended(1, "finished", 0, 1.0), waiting(2, 1)) == HEALTHY
    assert story(Rank(0), ended(1, "finished", 0, 60.0), Rank(2)) == HEALTHY
    assert story(waiting(0, 5), ended(1, "finished", 0), waiting(2, 5)) == ("dead", "exited_early", (1,), True)


def test_one_terminated_rank_is_named_when_the_others_fail_of_it():
    ranks = raised(0, 5.0, from_peer=True), ended(1, "cancelled", -15), raised(2, 5.0, from_peer=True)
    assert story(*ranks) == ("dead", "dead", (1,), True)


def test_a_node_that_holds_only_victims_says_so():
    assert story(raised(0, 5.0, from_peer=True)) == ("dead", "unknown", (), False)


def test_an_abort_by_nccls_watchdog_is_a_victims_and_any_other_abort_is_not():
    group = replace(WORLD, backend="nccl", runs_ahead=True)
    blocked = [Rank(rank, groups=(group,), phase="input", progress_age_seconds=600.0) for rank in (1, 2)]
    aborted = ended(0, "failed", -6, groups=(group,), progress_age_seconds=605.0)
    assert story(aborted, *blocked)[1:3] == ("dead", (0,))
    timed_out = replace(aborted, groups=(replace(group, entered=10),), pending=(PendingOp("barrier", "0", 10, 605.0),))
    assert story(timed_out, *blocked)[1:3] == ("dataloader", (1, 2))


def test_a_rank_that_the_watchdog_aborts_for_its_own_gpu_is_no_victim():
    group = replace(WORLD, backend="nccl", runs_ahead=True, entered=10)
    op = PendingOp("all_reduce", "0", 10, 605.0)
    victim = ended(0, "failed", -6, groups=(group,), pending=(op,), progress_age_seconds=605.0)
    never_reached = replace(victim, rank=1, groups=(replace(group, queued=1),), pending=(replace(op, queued=True),))
    assert story(victim, never_reached, replace(victim, rank=2))[::2] == ("dead", (1,))
    faulty = replace(victim, rank=1, gpu=Gpu("GPU-1", fault="Xid 79"))
    assert story(victim, faulty, replace(victim, rank=2)) == ("dead", "gpu", (1,), True)


def aborted_on_nccl(waited_seconds):
    """The rank made progress a moment before its SIGABRT."""
    group = replace(WORLD, backend="nccl", runs_ahead=True, timeout_seconds=20.0, entered=10)
    op = PendingOp("barrier", "0", 10, waited_seconds + 0.2)
    return ended(1, "failed", -6, 0.2, groups=(group,), pending=(op,), progress_age_seconds=0.3)


def test_a_rank_whose_op_timed_out_is_a_victim_though_the_abort_let_its_gpu_go_on():
    assert story(Rank(0, groups=(WORLD,)), aborted_on_nccl(24.0), world_size=2)[1:3] == ("unknown", ())


def test_a_rank_that_aborts_in_the_middle_of_training_is_named_and_its_stderr_pointed_to():
    verdict = diagnose(Snapshot("job", world_size=2, ranks=(Rank(0, groups=(WORLD,)), aborted_on_nccl(0.1))))
    assert (verdict.cause, verdict.culprits, "stderr" in verdict.advice) == ("dead", (1,), True)
