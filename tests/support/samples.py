"""Realistic snapshots and verdicts, for tests of whatever presents them. Keywords override any field."""

from dataclasses import replace

from train_exporter.model.snapshot import (
    Checkpoint,
    DeviceTime,
    Exit,
    Frame,
    Gpu,
    Group,
    Histogram,
    Node,
    OpTotals,
    PendingOp,
    Process,
    Rank,
    Snapshot,
)
from train_exporter.model.usage import Memory, Usage
from train_exporter.model.verdict import Suspect, Verdict, Waiters
from train_exporter.model.vocabulary import BUCKET_BOUNDS
from train_exporter.model.wording import name_ranks, place

JOB = "llama-ft"
READ_SAMPLE = Frame("read_sample", "data.py", 41)
GIB = 2**30


def histogram(count, seconds):
    """`count` observations of `seconds` each."""
    counts = [0] * (len(BUCKET_BOUNDS) + 1)
    counts[sum(seconds > bound for bound in BUCKET_BOUNDS)] = count
    return Histogram(tuple(counts), count * seconds)


def gpu(number=0, **changes):
    """Under full load and at its power cap, which is normal."""
    busy = Gpu(
        f"GPU-{number:08x}-1c2d-4e5f-8a9b-0c1d2e3f4a5b",
        index=number % 8,
        name="NVIDIA H100 80GB HBM3",
        utilization_ratio=0.97,
        memory_used_bytes=61 * GIB,
        memory_total_bytes=80 * GIB,
        sm_clock_hertz=1.755e9,
        max_sm_clock_hertz=1.98e9,
        memory_clock_hertz=2.619e9,
        power_watts=690.0,
        power_limit_watts=700.0,
        temperature_celsius=66.0,
        throttle_reasons=("sw_power_cap",),
        throttle_seconds={"gpu_idle": 30.0, "sw_power_cap": 410.0},
        ecc_errors={"corrected": 0, "uncorrected": 0},
        remapped_rows={"correctable": 0, "uncorrectable": 0, "pending": 0, "failed": 0},
    )
    return replace(busy, **changes)


def rank(number=0, host="gpu-7", world_size=8, steps=1200, **changes):
    """A healthy rank with a GPU that times every other step, 4 loader workers, 5 ops and 3 groups."""
    pid, cores = 4000 + 10 * number, tuple(range(8))
    ops = {"all_reduce": 0.02, "all_gather": 0.005, "reduce_scatter": 0.005, "broadcast": 0.0005, "barrier": 0.25}
    phases = {"startup": 30.0, "input": steps / 64, "compute": steps * 27 / 64, "peers": steps / 16}
    timed = steps // 2
    healthy = Rank(
        number,
        host,
        local_rank=number % 8,
        torch_version="2.13.0",
        phase_seconds=phases | {"checkpoint": 12.0, "compile": 0.0, "finishing": 0.0},
        steps=steps,
        batches=steps,
        samples=steps * 16,
        tokens=steps * 16 * 2048,
        step_durations=histogram(steps, 0.5),
        loader_waits=histogram(steps, 1 / 64),
        loader_startup_seconds=1.5,
        gc_seconds=0.75,
        collectives=tuple(
            OpTotals(op, steps * 2**20, histogram(steps, seconds), histogram(timed, seconds / 2))
            for op, seconds in ops.items()
        ),
        timed_ratio=0.5,
        device=DeviceTime(timed, timed / 2, timed * 27 / 64, timed / 16) if timed else None,
        progress_age_seconds=0.125,
        step_age_seconds=0.25,
        heartbeat_age_seconds=0.125,
        groups=tuple(
            Group(name, ((0, world_size, 1),), "nccl", 1800.0, steps, steps, runs_ahead=True) for name in "012"
        ),
        process=Process(pid, "running", steps / 2, memory_bytes=6 * GIB, cores=cores),
        workers=tuple(Process(pid + n, "sleeping", steps / 8, memory_bytes=GIB, cores=cores) for n in range(1, 5)),
        loader_cpu_seconds=steps / 2,
        gpu=gpu(number),
        loss=2.5,
        grad_norm=0.75,
        steps_skipped=3,
        checkpoints=(Checkpoint(steps * 5 // 6, 100.0),),
        memory=Memory(device=Usage(40 * GIB, 79 * GIB), device_reserved_bytes=58 * GIB),
    )
    return replace(healthy, **changes)


def blocked(rank, seconds, **changes):
    """The rank after `seconds` without progress."""
    return replace(rank, progress_age_seconds=seconds, step_age_seconds=seconds, **changes)


def waiting(rank, seconds, op="all_reduce", group="0", timeout_seconds=1800.0, **changes):
    pending = PendingOp(op, group, rank.steps + 1, seconds, blocking=True, timeout_seconds=timeout_seconds)
    groups = tuple(replace(each, entered=pending.position) if each.name == group else each for each in rank.groups)
    return blocked(rank, seconds, phase="peers", pending=(pending,), groups=groups, **changes)


def ended(rank, state="finished", seconds=1.0, **changes):
    status = {"finished": 0, "cancelled": -15, "failed": 1}[state]
    gone = Process(rank.process.pid)
    changes = {"workers": (), "loader_cpu_seconds": None} | changes
    return blocked(rank, seconds, state=state, exit=Exit(seconds, status), process=gone, **changes)


def node(host="gpu-7", **changes):
    parts = dict.fromkeys(("boards", "processes", "gpus", "stacks", "incidents"), True)
    roomy = Node(host, 64, 900 * GIB, 1024 * GIB, 60 * GIB, 64 * GIB, 0, None, 0.0, collector_up=parts)
    return replace(roomy, **changes)


def snapshot(ranks=None, **changes):
    """Of a whole job, unless `world_size` says that there are more. By default, 8 healthy ranks on one node."""
    ranks = tuple(rank(number) for number in range(8)) if ranks is None else tuple(ranks)
    nodes = tuple(node(host) for host in dict.fromkeys(each.host for each in ranks))
    return replace(Snapshot(JOB, 1798177200.5, len(ranks), ranks=ranks, nodes=nodes), **changes)


def waiters(ranks):
    sides = {}
    for each in ranks:
        if each.live and each.pending:
            sides.setdefault((each.pending[0].op, each.pending[0].group), []).append(each)
    return tuple(
        Waiters(
            op,
            group,
            tuple(each.rank for each in side),
            side[0].pending[0].position,
            max(each.pending[0].age_seconds for each in side),
            side[0].pending[0].timeout_seconds,
        )
        for (op, group), side in sides.items()
    )


def verdict(snapshot, kind="healthy", cause="none", culprits=(), where=None, **changes):
    """States a conclusion about the snapshot, without diagnosing it."""
    blamed = [each for each in snapshot.ranks if each.rank in culprits]
    sides = waiters(snapshot.ranks)
    if kind == "healthy":
        return replace(Verdict(waiters=sides), **changes)
    ages = (each.overdue_seconds if each.live else each.exit.age_seconds for each in blamed or snapshot.ranks)
    who = f"{name_ranks(culprits)} on {blamed[0].host}: " if blamed else ""
    finding = who + cause + (f" in {place(where)}" if where else "")
    stated = Verdict(
        kind,
        cause,
        tuple(Suspect(each.rank, each.host, where) for each in blamed),
        sides,
        timeout_seconds=sides[0].timeout_seconds if sides else None,
        lasted_seconds=max(0.0, *ages),
        page_after_seconds=snapshot.page_after_seconds,
        summary="; ".join([finding, *(f"{name_ranks(side.ranks)} wait in {side.op}" for side in sides)]),
        headline=f"{kind.capitalize()}: {finding}.",
    )
    return replace(stated, **changes)


def healthy(world_size=8):
    """A snapshot and its verdict."""
    whole = snapshot(rank(number, world_size=world_size) for number in range(world_size))
    return whole, verdict(whole)


def stalled(seconds=150.0, world_size=8, **changes):
    """A snapshot and its verdict: rank 1 has been blocked in its dataset for `seconds`, and the others wait."""
    ranks = [rank(number, world_size=world_size) for number in range(world_size)]
    whole = snapshot(
        (blocked(each, seconds, phase="input") if each.rank == 1 else waiting(each, seconds) for each in ranks),
        **changes,
    )
    return whole, verdict(whole, "stall", "dataloader", [1], READ_SAMPLE)
