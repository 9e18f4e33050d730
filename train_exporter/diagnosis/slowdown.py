"""Are all ranks slower than the job used to be, and where does the extra time go?

`tracking/pace.py` compares each rank with its own past. A delay that a few ranks cause is the subject of `slowness.py`.
"""

from collections.abc import Iterator
from statistics import median

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.where import busiest_lines, user_frame
from train_exporter.model.snapshot import Pace, Rank, Slowdown, Snapshot
from train_exporter.model.vocabulary import names_an_evaluation
from train_exporter.model.wording import capitalised, duration, name_ranks, place, step_time

_NOTABLE_SHARE = 0.15  # of the extra time
_LOWER_CLOCK_RATIO, _UNCHANGED_RATIO = 0.85, 1.25
_WAITING, _GARBAGE, _OWN_WORK = "waiting for peers", "garbage collection", "the step's own work"
_PHASE_WORDS = {"input": "waiting for batches", "compile": "compiling", "checkpoint": "checkpoints"}
_ADVICE = {
    _PHASE_WORDS["input"]: "Check the data and its storage at this point of the epoch, or raise num_workers.",
    _PHASE_WORDS["compile"]: "TORCH_LOGS=recompiles says why. Pad to a few shapes, or compile with dynamic=True.",
    _GARBAGE: "Find the objects that pile up from step to step, or call gc.freeze() after set-up.",
    _WAITING: "Check the network between the hosts, and whether ranks take turns at being late.",
}
_LOW_CLOCKS = "Check the cooling and the power limits of the GPUs (nvidia-smi -q -d PERFORMANCE)."


def _slowed(snapshot: Snapshot) -> list[tuple[Rank, Slowdown]]:
    """The ranks that train, or none unless each of them has slowed down."""
    ranks = [rank for rank in snapshot.ranks if rank.live and rank.steps]
    slowed = [(rank, rank.slowdown) for rank in ranks if rank.slowdown and rank.state == "running"]
    return (
        slowed if len(slowed) == len(ranks) and all(each.recent.seconds > 0 < each.ratio for _, each in slowed) else []
    )


def usual_productive_share(snapshot: Snapshot) -> float | None:
    """While the job is slower than it was: the share of time in which it used to do the work of its present steps."""
    slowed = _slowed(snapshot)
    if not slowed or any(rank.step_age_seconds > 3 * each.recent.seconds + 1 for rank, each in slowed):
        return None  # it is in a pause, such as an evaluation
    usual = [(1 - each.usual.phase_seconds.get("input", 0.0) / each.usual.seconds) / each.ratio for _, each in slowed]
    return median(usual)


def slowdown(snapshot: Snapshot) -> Finding | None:
    slowed = _slowed(snapshot)
    working = [(rank, each) for rank, each in slowed if not _only_waits(each)]
    if not slowed or (working and len(working) * 2 <= len(slowed)):
        return None  # most ranks wait for a few, so the ranks are not alike
    if any(_evaluates_more_often(*pair) for pair in slowed):
        return None
    rank, each = (working or slowed)[0]
    everyone = "every rank" if snapshot.complete else f"every rank on {rank.host}"
    if snapshot.world_size == 1:
        everyone = "the job"
    growth = _growth(each)
    clocks = list(_clocks(rank, each))
    notes = [*_work(each), *_parts(each, growth), *clocks, *_recompiles(rank, each), *_profile(slowed, growth)]
    if 0 < len(working) < len(slowed):
        waiting = [other.rank for other, its in slowed if _only_waits(its)]
        notes.append(f"{capitalised(name_ranks(waiting))} only wait{'s' * (len(waiting) == 1)} longer for the others.")
    return Finding(
        "slow",
        "slowdown",
        lasted_seconds=each.age_seconds,
        lead=f"Steps are {each.ratio:.1f} times as slow as they were",
        claim=f"{everyone} has been slower for {duration(each.age_seconds)}, since about step {each.since_step}",
        notes=notes,
        # Ranks that only wait longer may be waiting for a straggler on another node.
        conclusive=bool(working) or snapshot.complete,
        cost_ratio=1 - 1 / each.ratio,
        advice=_LOW_CLOCKS if clocks else _ADVICE.get(next(iter(growth), ""), ""),
    )


def _evaluates_more_often(rank: Rank, each: Slowdown) -> bool:
    """Most steps are as fast as ever, and the profile finds the extra time in a function that is named for that."""
    spots = rank.process.profile if rank.process else ()
    share = sum(spot.share for spot in spots if any(names_an_evaluation(frame.function) for frame in spot.frames))
    return (
        each.recent.median_seconds < _UNCHANGED_RATIO * each.usual.median_seconds and share > (1 - 1 / each.ratio) / 2
    )


def _only_waits(each: Slowdown) -> bool:
    return next(iter(_growth(each)), "") == _WAITING


def _split(pace: Pace) -> dict[str, float]:
    """A step's seconds by what they go to. On a GPU the CPU's waits for peers lie within its own work."""
    phases = pace.phase_seconds
    named = {
        _PHASE_WORDS.get(name, f"phase {name}"): phases[name] for name in phases if name not in ("compute", "peers")
    }
    named |= {_WAITING: pace.waiting_seconds, _GARBAGE: pace.gc_seconds}
    return named | {_OWN_WORK: max(pace.seconds - sum(named.values()), 0.0)}


def _growth(each: Slowdown) -> dict[str, float]:
    """The parts of a step that have notably grown, each with its extra seconds, the largest first."""
    usual, recent = _split(each.usual), _split(each.recent)
    extra = {name: seconds - usual.get(name, 0.0) for name, seconds in recent.items()}
    least = _NOTABLE_SHARE * (each.recent.seconds - each.usual.seconds)
    return {name: extra[name] for name in sorted(extra, key=lambda name: -extra[name]) if extra[name] >= least}


def _work(each: Slowdown) -> Iterator[str]:
    usual, recent = each.usual, each.recent
    text = f"A step takes {step_time(recent.seconds)}, and used to take {step_time(usual.seconds)}"
    amounts = (usual.tokens, recent.tokens, "tokens"), (usual.samples, recent.samples, "samples")
    for before, now, unit in (*amounts, (usual.passes, recent.passes, "backward passes")):
        if before and now > 1.1 * before:
            yield f"{text}, though it now has {now:,.0f} {unit} against {before:,.0f}."
            return
    unknown = "" if usual.tokens or usual.samples else "; the size of its batch is unknown"
    yield f"{text}{unknown}."


def _parts(each: Slowdown, growth: dict[str, float]) -> Iterator[str]:
    usual, recent = _split(each.usual), _split(each.recent)
    parts = [f"{name}, from {step_time(usual.get(name, 0.0))} to {step_time(recent[name])}" for name in growth]
    yield from [f"What grew: {'; '.join(parts[:3])}."] if parts else []


def _clocks(rank: Rank, each: Slowdown) -> Iterator[str]:
    """A GPU also lowers its clock when it has little to do, which is then no cause."""
    before, now = each.usual.sm_clock_hertz, each.recent.sm_clock_hertz
    reasons = [reason for reason in (rank.gpu and rank.gpu.throttle_reasons) or () if reason != "gpu_idle"]
    if before and now and now < _LOWER_CLOCK_RATIO * before and reasons:
        fall = f"from {before / 1e6:.0f} to {now / 1e6:.0f} MHz"
        yield f"The clock of rank {rank.rank}'s GPU has fallen {fall}: {', '.join(reasons)}."


def _recompiles(rank: Rank, each: Slowdown) -> Iterator[str]:
    if compiles := each.recent.compiles:
        function = rank.recompiled and user_frame([rank.recompiled])
        often = f"{compiles:.1f} times a step" if compiles >= 0.95 else f"every {1 / compiles:.0f} steps"
        yield f"torch.compile recompiles {place(function) + ' ' if function else ''}{often}."


def _profile(slowed: list[tuple[Rank, Slowdown]], growth: dict[str, float]) -> Iterator[str]:
    in_workers = next(iter(growth), "") == _PHASE_WORDS["input"]
    for rank, _ in slowed:
        whose, lines = f"rank {rank.rank}'s loader workers", busiest_lines(rank.workers, True) if in_workers else []
        if not lines and rank.process:
            whose, lines = f"rank {rank.rank}", busiest_lines([rank.process], False)
        if lines:
            shares = ", ".join(f"{share:.0%} in {place(line)}" for line, share in lines[:3])
            yield f"A short profile of {whose} finds {shares}."
            return
