"""A simulated job at rest, as its boards and the watcher would show it: with their gaps, and not as it really is."""

import random
from dataclasses import replace

from tests.support.simulated_jobs import ENDED, FROZEN, HEALTHY
from tests.support.simulator import Collective
from train_exporter.model.snapshot import (
    Exit,
    Failure,
    Frame,
    Gpu,
    Group,
    PeerCounts,
    PendingOp,
    Process,
    Rank,
    Snapshot,
    Thread,
)

STALLED_SECONDS, GRACE_SECONDS = 40.0, 30.0
RANKS_PER_NODE = 8
PLANTED = Frame("planted", "/src/train.py", 41)
_WAITING = (
    Frame("wait", "/env/lib/python3.11/site-packages/torch/distributed/c10d.py", 9),
    Frame("loop", "/src/a.py", 7),
)
_MOST_SHOWN = 24
_TICK_SECONDS = 1e-7
_BLOCKERS = {"loader": "lock", "native": "futex", "checkpoint": "disk", "lock": "lock", "socket": "socket"}
_BLOCKERS |= {"sleep": "sleep", "moving_checkpoint": "disk", "raised": "lock"}
_PHASES = {"loader": "input", "checkpoint": "checkpoint", "moving_checkpoint": "checkpoint", "declared_phase": "eval"}


def snapshot_of(job, stacks=True, gil_share=0.0, readable=True, marks=True):
    """`gil_share` of the victims on NCCL wait in a call that holds the GIL.

    On an unknown backend nothing is `readable`, and with device_timing=off the GPU writes no `marks`.
    """
    pick = random.Random(job.plan.seed)
    ranks = []
    for host in job.simulation.hosts:
        fault = job.plan.fault if host.halted else None
        holds_gil = fault is None and job.plan.depth > 0 and not host.finished and pick.random() < gil_share
        polled_at = job.simulation.ended_at
        if holds_gil or fault in (*FROZEN, "killed"):  # its housekeeping thread last ran a few ops earlier
            polled_at = pick.choice([host.moved_at, *(work.launched_at for work in host.works[-6:])])
        rank = _with_process(job, host, _board(job, host, polled_at, readable, marks), fault, holds_gil)
        ranks.append(rank if stacks else replace(rank, process=replace(rank.process, threads=())))
    return Snapshot("simulated", world_size=job.plan.size, ranks=tuple(ranks))


def nodes_of(snapshot, size=RANKS_PER_NODE):
    return [
        replace(snapshot, ranks=snapshot.ranks[first : first + size]) for first in range(0, len(snapshot.ranks), size)
    ]


def _age(job, tick):
    return STALLED_SECONDS + (job.simulation.ended_at - tick) * _TICK_SECONDS


def _board(job, host, polled_at, readable, marks):
    nccl = job.plan.depth > 0
    inside = host.stream[0][0] if host.stream and not nccl else None
    completed, open_works = {}, []
    queued = [work for work in host.works if nccl and marks and not work.started]
    for work in host.works:
        if nccl:
            over = not readable or (work.done_at is not None and work.done_at <= polled_at)
        else:  # a send or receive is over only once it has been waited for
            over = work.done_at is not None and work not in host.unjoined
        if over and isinstance(work.call, Collective):
            completed[work.call.group] = work.positions[0]
        stale = not nccl and work.done_at is not None and work.done_at > polled_at
        if (stale or not over) and work.launched_at <= polled_at:
            open_works.append(work)
    in_backward = inside is not None and isinstance(inside.call, Collective) and inside.call.in_backward
    pending = [
        replace(op, queued=work in queued)
        for work in open_works
        for op in _ops(job, work, work is inside and not in_backward)
    ]
    links = sorted({key[::2] for key in host.entered if isinstance(key, tuple)})
    destroying = host.finished and not inside
    return Rank(
        host.rank,
        f"gpu-{host.rank // RANKS_PER_NODE}",
        state="finishing" if destroying else "running",
        steps=host.steps,
        progress_age_seconds=_age(job, host.moved_at),
        limit_seconds=GRACE_SECONDS if destroying else 15.0,
        groups=tuple(
            Group(
                name,
                ((members.start, members.stop, members.step),),
                "nccl" if nccl else "gloo",
                600.0,
                host.entered[name],
                completed.get(name, 0),
                runs_ahead=nccl,
                readable=readable or not nccl,
                queued=sum(isinstance(work.call, Collective) and work.call.group == name for work in queued),
            )
            for name in job.groups_of[host.rank].values()
            for members in [job.groups[name]]
        ),
        links=tuple(
            PeerCounts(g, peer, host.entered[g, "send", peer], host.entered[g, "recv", peer]) for g, peer in links
        ),
        pending=() if destroying else tuple(pending[:_MOST_SHOWN]),
        in_backward=in_backward,
        left_group=destroying,
        device_stuck=nccl and marks and bool(host.stream),
    )


def _ops(job, work, blocking):
    call, age = work.call, _age(job, work.launched_at)
    if isinstance(call, Collective):
        return [PendingOp(call.op, call.group, work.positions[0], age, None, call.size, blocking)]
    ops = [
        PendingOp(op, call.group, position, age, peer)
        for (op, peer), position in zip(call.moves, work.positions, strict=True)
    ]
    if blocking:  # gloo has no batches: the host waits for each part in turn
        ends = [
            (call.group, *((work.rank, op.peer) if op.op == "send" else (op.peer, work.rank)), op.position)
            for op in ops
        ]
        first = next(index for index, key in enumerate(ends) if key in job.simulation.arrivals)
        return [replace(ops[first], blocking=True), *ops[first + 1 :]]
    return ops


def _with_process(job, host, rank, fault, holds_gil):
    pid = 1000 + host.rank
    if fault in (None, "gpu"):
        spins = job.plan.depth > 0 and not rank.left_group
        thread = Thread("MainThread", _WAITING, pid, None if spins else "futex", holds_gil)
        return replace(
            rank,
            process=Process(pid, "running" if spins else "sleeping", threads=(thread,)),
            heartbeat_age_seconds=STALLED_SECONDS * holds_gil,
            gpu=Gpu(f"GPU-{host.rank}", fault="Xid 79" if fault else None),
        )
    if fault in ENDED:
        ending = {
            "killed": {"state": "failed", "exit": Exit(STALLED_SECONDS, -9)},
            "raised": {
                "state": "failed",
                "exit": Exit(STALLED_SECONDS - 1, 1),
                "failure": Failure("ValueError", "secret", (PLANTED,), STALLED_SECONDS),
            },
            "left": {"state": "finished", "exit": Exit(STALLED_SECONDS, 0), "returned": True, "pending": ()},
        }
        return replace(rank, process=Process(pid), **ending[fault])
    working = fault in ("loop", *HEALTHY)
    thread = Thread("MainThread", (PLANTED, *_WAITING[1:]), pid, _BLOCKERS.get(fault), fault == "gil")
    state = (
        "stopped" if fault == "suspended" else "running" if fault in ("loop", "gil", "declared_phase") else "sleeping"
    )
    return replace(
        rank,
        phase=_PHASES.get(fault, "compute"),
        declared_phase="eval" if fault == "declared_phase" else None,
        limit_seconds=3600.0 if fault == "declared_phase" else rank.limit_seconds,
        progress_age_seconds=0.5 if fault == "moving_checkpoint" else rank.progress_age_seconds,
        heartbeat_age_seconds=STALLED_SECONDS * (fault in FROZEN),
        process=Process(pid, state, working=working, threads=(thread,)),
    )


def with_failed_peers(job, snapshot):
    """Later: each rank that was inside an op with the culprit has failed of it, or NCCL's watchdog has aborted it."""
    ranks = list(snapshot.ranks)
    for index, rank in enumerate(ranks):
        if rank.live and any(
            job.culprit == op.peer or (op.peer is None and job.culprit in job.groups[op.group])
            for op in rank.pending[:1]
        ):
            failure = None if job.plan.depth else Failure("RuntimeError", "closed", _WAITING, 9.0, from_peer=True)
            ended = Exit(8.0, -6 if job.plan.depth else 1)
            if index != job.culprit:
                ranks[index] = replace(rank, state="failed", failure=failure, exit=ended, process=Process(index))
    return replace(snapshot, ranks=tuple(ranks))
