"""From calls and raw recorder status, which is synthetic, to a verdict."""

import os
from dataclasses import replace

import pytest

from train_exporter.diagnosis.judge import diagnose
from train_exporter.snapshot import Exit, Snapshot


def judge(*ranks):
    return diagnose(Snapshot("job", world_size=len(ranks), ranks=ranks))


def blame(*ranks):
    verdict = judge(*ranks)
    return verdict.cause, verdict.culprits


def patient(rank):
    """As in a long declared phase."""
    return replace(rank, limit_seconds=3600.0)


def pending(rank):
    return [(op.op, op.position) for op in rank.pending]


def counts(rank, clock="host"):
    return {totals.op: count for totals in rank.collectives if (count := getattr(totals, clock).count)}


def after(player, collectives):
    player.all_reduce(collectives)
    player.complete()
    player.poll()
    return player


def test_an_op_is_pending_until_the_watchdog_has_seen_it_end(play):
    player = play(0)
    assert player.all_reduce(3) == [None] * 3
    assert pending(player.seen()) == [("all_reduce", 1), ("all_reduce", 2), ("all_reduce", 3)]
    player.complete(0, 1)
    rank = player.seen()
    assert pending(rank) == [("all_reduce", 3)]
    assert (rank.groups[0].backend, rank.groups[0].entered, rank.groups[0].completed) == ("nccl", 3, 2)
    assert (counts(rank), rank.collectives[0].bytes) == ({"all_reduce": 2}, 32)
    assert not any(player.nccl.dumps), "entries query CUDA, and are read only with device_timing"


def test_waiting_on_the_work_does_not_end_the_op(play):
    player = play(0)
    player.all_reduce(async_op=True)[0].wait()
    assert pending(player.seen()) == [("all_reduce", 1)]


def test_the_recorder_is_left_alone_while_nothing_is_open(play):
    player = after(play(0), 1)
    player.nccl.dumps.clear()
    player.poll()
    assert not player.nccl.dumps


def test_ops_that_are_open_when_the_group_is_destroyed_are_counted(play):
    player = after(play(0), 2)
    player.all_reduce(3)
    player.dist.destroy_process_group()
    rank = player.seen()
    assert counts(rank) == {"all_reduce": 5}
    assert rank.groups[0].completed == 2


def test_the_rank_with_nothing_open_is_named_however_far_the_others_ran_ahead(play):
    victim = after(play(0), 5)
    victim.all_reduce(40)
    victim = victim.seen()
    verdict = judge(victim, after(play(1), 5).seen("socket"))
    assert (verdict.cause, verdict.culprits) == ("user_code", (1,))
    assert [(side.op, side.position, side.ranks) for side in verdict.waiters] == [("all_reduce", 6, (0,))]


def test_a_victim_that_ran_ahead_to_the_end_of_its_script_is_not_named(play):
    first = after(play(0, 3), 5)
    first.all_reduce()
    first = first.seen()
    second = after(play(1, 3), 5)
    second.all_reduce(2)
    second.dist.destroy_process_group()
    second = second.seen("futex")
    assert blame(first, second, after(play(2, 3), 5).seen("socket")) == ("user_code", (2,))


def test_a_rank_in_lazy_set_up_waits_though_the_status_shows_nothing(play):
    player, seen = play(0), []
    group = player.dist.new_group([0, 1])
    player.all_reduce(2)
    player.complete()  # and no poll comes before the next call
    player.nccl.connect = lambda: seen.append(player.seen("poll"))
    player.all_reduce(group=group)
    assert not player.nccl.dumps, "a dump would race with the recorder learning of the group"
    other = play(1)
    other.dist.new_group([0, 1])
    other = after(other, 2).seen("disk")
    assert blame(seen[0], other) == ("user_code", (1,))
    assert [(side.group, side.position) for side in judge(seen[0], other).waiters] == [("1", 1)]
    assert judge(seen[0], patient(other)).kind == "healthy"


def test_a_barrier_right_after_the_first_op_waits_in_the_barrier(play):
    player, seen = play(0), []
    player.all_reduce()
    player.complete()
    player.nccl.synchronize = lambda: seen.append(player.seen())
    player.dist.barrier()
    assert pending(seen[0]) == [("barrier", 2)]
    assert judge(seen[0], patient(after(play(1), 1).seen("disk"))).kind == "healthy"


@pytest.mark.parametrize("blocked_on", ["lock", "sleep"])
@pytest.mark.parametrize("collectives_since", [0, 3])
def test_an_early_irecv_does_not_excuse_a_blocked_rank(play, blocked_on, collectives_since):
    victim = after(play(0), 5 + collectives_since)
    victim.all_reduce()
    victim = victim.seen()
    culprit = after(play(1), 5)
    culprit.dist.irecv(culprit.tensor(), 0)
    culprit.all_reduce(collectives_since)
    if collectives_since:
        culprit.complete(*range(1, collectives_since + 1))
    assert blame(victim, culprit.seen(blocked_on)) == ("user_code", (1,))


def test_an_open_irecv_that_later_ops_hide_is_still_a_wait(play):
    victim = after(play(0), 5)
    victim.dist.irecv(victim.tensor(), 1)
    victim.all_reduce()
    victim.complete(1)
    victim = victim.seen()
    assert not victim.pending
    verdict = judge(victim, after(play(1), 6).seen("futex"))
    assert (verdict.culprits, verdict.waiters[0].op) == ((1,), "recv")


def test_an_open_isend_that_later_ops_hide_blames_nobody_for_it(play):
    victim = after(play(0), 5)
    victim.dist.isend(victim.tensor(), 1)
    victim.all_reduce()
    victim.complete(1)
    assert blame(victim.seen(), after(play(1), 6).seen("futex")) == ("user_code", (1,))


def test_a_send_and_a_collective_with_one_number_leave_the_wait_unknown(play):
    victim = after(play(0), 1)
    victim.dist.isend(victim.tensor(), 1)  # enqueued and completed both read 1
    assert not victim.seen().groups[0].readable
    assert not victim.seen().groups[0].readable
    assert after(victim, 1).seen().groups[0].readable


def exchange(player, number, size):
    dist = player.dist
    moves = [(dist.isend, (number + 1) % size), (dist.irecv, (number - 1) % size)]
    for work in dist.batch_isend_irecv([dist.P2POp(op, player.tensor(), peer) for op, peer in moves]):
        work.wait()


def test_a_batch_is_one_op_to_nccl_and_a_wait_for_each_of_its_peers(play):
    ranks = []
    for number in range(4):
        player = after(play(number, 4), 7)
        for _ in range(2):
            exchange(player, number, 4)
        player.complete()
        if number != 2:
            exchange(player, number, 4)
        if number == 0:  # neither of its neighbours is the blocked one
            player.complete()
            exchange(player, number, 4)
        ranks.append(player.seen("futex" if number == 2 else None))
    assert pending(ranks[1]) == [("send", 3), ("recv", 3)]
    assert counts(ranks[2]) == {"all_reduce": 7, "send": 2, "recv": 2}
    assert {rank.groups[0].entered for rank in ranks} == {7}
    assert blame(*ranks) == ("user_code", (2,))


def test_an_old_release_is_not_trusted_with_sends_and_receives(play):
    player = after(play(0, release="2.5.1"), 3)
    assert player.seen().groups[0].readable
    player.dist.isend(player.tensor(), 1)
    rank = player.seen()
    assert not rank.groups[0].readable
    assert not rank.pending


def graphed(player):
    graph = player.torch.cuda.CUDAGraph
    after(player, 2).nccl.dumps.clear()
    graph.capture_begin(None)
    player.all_reduce()
    player.poll()
    assert not player.nccl.dumps
    graph.capture_end(None)
    return player


def test_under_cuda_graphs_only_a_rank_that_is_visibly_elsewhere_is_named(play):
    victim = graphed(play(0)).seen()
    assert not victim.pending
    assert not victim.groups[0].readable
    culprit = graphed(play(1))
    assert blame(victim, culprit.seen("futex")) == ("unknown", ())
    assert blame(victim, culprit.seen("disk")) == ("user_code", (1,))


def test_a_graph_without_collectives_changes_nothing(play):
    player = after(play(0), 2)
    player.torch.cuda.CUDAGraph.capture_begin(None)
    player.torch.cuda.CUDAGraph.capture_end(None)
    player.all_reduce()
    assert pending(player.seen()) == [("all_reduce", 3)]


def test_polling_goes_on_after_a_capture_that_could_not_begin(play):
    player = play(0)
    with pytest.raises(TypeError):
        player.torch.cuda.CUDAGraph.capture_begin(None, no_such_option=1)
    assert not after(player, 2).seen().pending


def test_under_blocking_wait_a_rank_waits_while_it_is_inside_wait(play):
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    player, seen = play(0), []
    player.all_reduce(2)
    player.nccl.synchronize = lambda: seen.append(player.seen("poll"))
    player.all_reduce(async_op=True)[0].wait()
    assert [(op.position, op.blocking) for op in seen[0].pending] == [(3, True)]
    assert not player.seen().pending
    culprit = play(1)
    culprit.all_reduce(2)
    assert blame(seen[0], culprit.seen("lock")) == ("user_code", (1,))
    assert blame(seen[0], culprit.seen("futex")) == ("unknown", ())


@pytest.mark.parametrize("said_so", [True, False])
def test_with_no_recorder_ops_are_counted_and_no_victim_is_named(play, said_so):
    if said_so:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    victim = play(0, recorder=False)
    victim.all_reduce(3)
    victim = victim.seen()
    assert (counts(victim), victim.pending) == ({"all_reduce": 3}, ())
    culprit = play(1, recorder=False)
    culprit.all_reduce(2)
    assert blame(victim, culprit.seen("futex")) == ("unknown", ())
    groups = (replace(victim.groups[0], timeout_seconds=300.0),)
    timed_out = replace(victim, state="failed", exit=Exit(1.0, -6), groups=groups)  # by NCCL's watchdog
    assert blame(timed_out, culprit.seen("lock")) == ("user_code", (1,))


def test_a_victim_that_holds_the_gil_is_not_called_frozen(play):
    victim = after(play(0), 5)
    victim.all_reduce(3)  # it then blocks in a CUDA call, and no poll ever sees these
    victim = victim.seen(holds_gil=True)
    assert victim.frozen
    assert not victim.pending
    assert blame(victim, after(play(1), 7).seen("socket")) == ("user_code", (1,))


def test_a_rank_that_holds_the_gil_is_named_though_its_record_shows_ops_open(play):
    victim = after(play(0), 7)
    victim.all_reduce()
    victim = victim.seen()
    culprit = after(play(1), 5)
    culprit.all_reduce(2)
    culprit.poll()
    culprit = culprit.seen(holds_gil=True)
    assert len(culprit.pending) == 2
    assert blame(victim, culprit) == ("frozen", (1,))


def test_in_steps_that_are_not_timed_ddps_ops_are_still_counted_and_waited_for(play, monkeypatch):
    monkeypatch.setattr("train_exporter.probes.collectives.sampler._CALL_SECONDS", 10.0)
    player, seen = play(0), []
    torch = player.torch
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1), init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(torch.ones(3)).sum().backward()
        optimizer.step()

    def reduced(rank):
        return next((totals.host.count, totals.bytes) for totals in rank.collectives if totals.op == "all_reduce")

    for _ in range(40):
        step()
        player.complete()
        player.poll()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
    rank = player.seen()
    assert (reduced(rank), rank.pending) == ((40, 640), ())
    player.nccl.start = lambda launched: seen.append(player.seen("futex"))  # as when the launch queue is full
    step()
    assert pending(seen[0]) == pending(player.seen()) == [("all_reduce", rank.groups[0].entered + 1)]
    player.complete()
    rank = player.seen()
    assert (reduced(rank), rank.pending) == ((41, 656), ())


def test_device_timing_counts_each_op_once_with_the_devices_duration(play):
    player = play(0, device_timing=True)
    assert os.environ["TORCH_NCCL_ENABLE_TIMING"] == "1"
    for seconds in (0.5, 0.25):
        player.all_reduce(2)
        player.complete(seconds=seconds)
        player.poll()
    player.dist.barrier()
    exchange(player, 0, 2)
    player.complete()
    player.dist.destroy_process_group()
    rank = player.seen()
    assert counts(rank, "device") == {"all_reduce": 4, "barrier": 1, "recv": 1}
    assert rank.collectives[0].device.total_seconds == pytest.approx(1.5)


def test_device_timing_reads_no_entries_while_an_op_is_stuck(play):
    player = after(play(0, device_timing=True), 1)
    player.all_reduce()
    player.nccl.dumps.clear()
    for _ in range(3):
        player.poll()
    player.dist.destroy_process_group()
    assert player.nccl.dumps == [False] * 4
