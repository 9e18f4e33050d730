"""Keeps a node's account of wall time, from its first rank's start to its last rank's end, across restarts."""

from collections import deque
from collections.abc import Sequence

from train_exporter.diagnosis.device_lag import straggling_share
from train_exporter.diagnosis.slowdown import usual_productive_share
from train_exporter.model.causes import STILL_STEPPING
from train_exporter.model.snapshot import DeviceTime, Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.model.vocabulary import BUCKET_BOUNDS, PHASES, names_an_evaluation
from train_exporter.tracking.time_split import RankTime, Splitter

CATEGORIES = ("productive", "startup", "input", "stragglers", "checkpoint", "compile", "stall", "restart", "other")
SICK_CATEGORIES = ("slowdown", "diverged")  # these are absent from a job that has never been so
_VERDICT_SECONDS = 5.0  # from the end of a rank's limit to the verdict, at most
_PART_OF_STEPS_SHARE = 0.8
_TRIAL_TICKS = 10  # a declared phase is judged for good once this many ticks have had steps, from its first on
_FIRST_SLOW_BUCKET = BUCKET_BOUNDS.index(0.01) + 1


class Goodput:
    """The totals never fall, so time since a rank's last progress is held back until it shows whether it is a stall."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(CATEGORIES + SICK_CATEGORIES, 0.0)
        self._undecided: deque[dict[str, float]] = deque()  # the time held back, by tick, oldest first
        self._splitter = Splitter()
        self._before: dict[object, Rank] = {}
        self._device_before: dict[object, DeviceTime | None] = {}
        self._unreported_seconds = 0.0  # in steps, since every rank's GPU last reported a timed one
        self._counted_until: float | None = None
        self._restarted = self._sees_stragglers = False
        self._in_busy_pause = False  # the last verdict was a stall whose culprit is visibly working
        self._stepping_ticks = 0
        self._trials: dict[str, list[bool]] = {}  # by declared phase, whether it came in each of those ticks
        self._declared_since_step: set[str] = set()

    @property
    def seconds(self) -> dict[str, float]:
        if self._counted_until is None:
            return {}
        # A job that reads no loader that we can see has waits for input all the same.
        unseen = SICK_CATEGORIES + (("input",) if self._sees_stragglers else ("input", "stragglers"))
        return {category: seconds for category, seconds in self._totals.items() if seconds or category not in unseen}

    def update(self, snapshot: Snapshot, verdict: Verdict, now: float, communication_ratio: float = 1.0) -> None:
        """Accounts for the time up to `now`, which is monotonic."""
        ranks = snapshot.ranks
        if not ranks:
            return
        if self._counted_until is None:
            self._counted_until = now - max(sum(rank.phase_seconds.values()) + _gone_seconds(rank) for rank in ranks)
        if self._before and self._before.keys().isdisjoint(map(_identity, ranks)):
            self._restarted |= any(rank.state != "finished" for rank in self._before.values())
        self._restarted |= snapshot.attempt > 0
        until = now - min(map(_gone_seconds, ranks))
        if (seconds := until - self._counted_until) > 1e-6:
            present = [rank for rank in ranks if now - _gone_seconds(rank) > self._counted_until]
            split = self._split(snapshot, present, seconds, communication_ratio)
            self._undecided.append(_less_sickness(split, snapshot, verdict))
            self._counted_until = until
        self._before = {_identity(rank): rank for rank in ranks}
        self._decide(snapshot, verdict)

    def _split(self, snapshot: Snapshot, ranks: Sequence[Rank], seconds: float, ratio: float) -> dict[str, float]:
        self._learn_phases(ranks[0])
        runs_ahead = any(group.runs_ahead for rank in ranks for group in rank.groups)
        times = [self._rank_time(rank, seconds) for rank in ranks]
        if runs_ahead:
            self._splitter.gpus_reported(self._straggling_seconds(ranks, times))
        if any(rank.steps for rank in ranks):
            comparable = all(rank.device for rank in ranks) and (len(ranks) > 1 or snapshot.complete)
            self._sees_stragglers |= comparable or not runs_ahead
        split = self._splitter.split(times, ratio, runs_ahead, snapshot.complete)
        if self._restarted:
            split["restart"] = split.pop("startup")
        return split

    def _straggling_seconds(self, ranks: Sequence[Rank], spent: Sequence[RankTime]) -> float:
        """The time lost to stragglers by the GPU's clock, or 0 until each rank has a newly timed step to show."""
        self._unreported_seconds += min(t.seconds.get("compute", 0.0) + t.seconds.get("peers", 0.0) for t in spent)
        news = (rank.device and rank.device.since(self._device_before.get(_identity(rank))) for rank in ranks)
        times = [time for time in news if time is not None]
        if len(times) < len(ranks):
            return 0.0
        # A rank's first report holds its start-up, in which ranks wait for each other for other reasons.
        warm = all(_identity(rank) in self._device_before for rank in ranks)
        self._device_before = {_identity(rank): rank.device for rank in ranks}
        seconds, self._unreported_seconds = self._unreported_seconds, 0.0
        # Timed steps that are only a sample stand for all steps since the last report.
        if all(rank.timed_ratio == 1 for rank in ranks):
            seconds = max(times, key=lambda time: time.wait_seconds / time.seconds).seconds
        return straggling_share(times) * seconds if warm else 0.0

    def _learn_phases(self, rank: Rank) -> None:
        """A user's phase that comes with nearly every step, such as "forward", is part of the step."""
        before = self._before.get(_identity(rank), Rank(0))
        self._declared_since_step |= {name for name, seconds in _growth(before, rank).items() if seconds > 1e-6}
        if rank.steps > before.steps:
            self._stepping_ticks += 1
            for name in self._declared_since_step.union(self._trials).difference(PHASES):
                if len(trial := self._trials.setdefault(name, [])) < _TRIAL_TICKS:
                    trial.append(name in self._declared_since_step)
            self._declared_since_step = set()

    def _kind(self, phase: str) -> str:
        if phase in PHASES:
            return "other" if phase == "finishing" else phase
        trial = self._trials.get(phase, [])
        ticks = _TRIAL_TICKS if len(trial) == _TRIAL_TICKS else self._stepping_ticks
        usual = sum(trial) >= max(_PART_OF_STEPS_SHARE * ticks, 2)
        # Where steps are fast, an evaluation can come in every tick too, and only its name tells it from "forward".
        return "compute" if usual and not names_an_evaluation(phase) else "other"

    def _rank_time(self, rank: Rank, seconds: float) -> RankTime:
        known = self._before.get(_identity(rank))
        before = known or Rank(0)
        spent: dict[str, float] = {}
        resting = (rank.idle or rank.suspended) and rank.steps == before.steps
        for phase, growth in _growth(before, rank).items():
            kind = "other" if resting else self._kind(phase)
            spent[kind] = spent.get(kind, 0.0) + growth
        # A new rank was started some time before or after the last tick, and one that ended leaves a gap.
        filler = "other" if known else "startup"
        spent[filler] = max(spent.get(filler, 0.0) + seconds - sum(spent.values()), 0.0)
        scale = seconds / sum(spent.values())
        slow_batches = _slow_batches(rank) - _slow_batches(before)
        return RankTime(
            {kind: part * scale for kind, part in spent.items()},
            max(rank.steps - before.steps, 0),
            0 < slow_batches <= (rank.batches - before.batches) * 2 / 3,
        )

    def _decide(self, snapshot: Snapshot, verdict: Verdict) -> None:
        live = [rank for rank in snapshot.ranks if rank.live]
        if all(rank.state not in ("starting", "running") for rank in snapshot.ranks):
            self._mark_unproductive(min(rank.step_age_seconds - _gone_seconds(rank) for rank in snapshot.ranks))
        was_busy = self._in_busy_pause
        self._in_busy_pause = bool(live) and verdict.is_stoppage and verdict.working and not verdict.page_due
        if self._in_busy_pause:
            # If it ends by itself it raises the stall limit, and the next one gets no verdict. Both must count alike.
            self._book_all_but(max(rank.progress_age_seconds for rank in live))
        elif live and verdict.is_stoppage:
            self._book_all_but(max(rank.progress_age_seconds for rank in live))
            # Ranks that wait for another node may be waiting for a healthy checkpoint there.
            certain = verdict.conclusive or verdict.lasted_seconds >= snapshot.page_after_seconds
            self._book_stall("stall" if certain else "stragglers")
        elif was_busy and any(rank.state in ("cancelled", "failed") for rank in snapshot.ranks):
            self._book_stall("stall")
        else:
            watched = filter(_has_usual_limit, live)
            gaps = (min(rank.progress_age_seconds, rank.limit_seconds + _VERDICT_SECONDS) for rank in watched)
            self._book_all_but(max(gaps, default=0.0))

    def _book_stall(self, category: str) -> None:
        self._splitter.stalled()
        while self._undecided:
            self._totals[category] += sum(self._undecided.pop().values())

    def _mark_unproductive(self, seconds: float) -> None:
        """Training is over, so the time since the last step led to no further step."""
        for split in reversed(self._undecided):
            seconds -= sum(split.values())
            if seconds < 0:
                return
            split["other"] = split.get("other", 0.0) + split.pop("productive", 0.0)

    def _book_all_but(self, last_seconds: float) -> None:
        due = sum(sum(split.values()) for split in self._undecided) - last_seconds
        while self._undecided and due > 0:
            split = self._undecided.popleft()
            length = sum(split.values())
            share = due / length if due < length - 1e-9 else 1.0
            for category, seconds in split.items():
                self._totals[category] += max(seconds * share, 0.0)  # rounding must not make a counter fall
            if share < 1:
                self._undecided.appendleft({category: seconds * (1 - share) for category, seconds in split.items()})
            due -= length


def _less_sickness(split: dict[str, float], snapshot: Snapshot, verdict: Verdict) -> dict[str, float]:
    """Steps that train nothing are lost, and so is the time that steps take beyond what they used to."""
    if verdict.kind == "diverged":
        return split | {"productive": 0.0, "diverged": split["productive"]}
    # What input, compiling or stragglers have added is in those categories already.
    share = usual_productive_share(snapshot) if verdict.kind in STILL_STEPPING else None
    lost = 0.0 if share is None else max(split["productive"] - share * sum(split.values()), 0.0)
    return split | {"productive": split["productive"] - lost, "slowdown": lost}


def _has_usual_limit(rank: Rank) -> bool:
    """Whether the rank is held to the usual stall limit. Under a longer one, time goes to its phase at once."""
    return rank.state == "running" and rank.phase != "compile" and rank.declared_phase is None


def _identity(rank: Rank) -> object:
    return rank.process.pid if rank.process else rank.rank


def _gone_seconds(rank: Rank) -> float:
    return rank.exit.age_seconds if rank.exit else 0.0


def _growth(before: Rank, rank: Rank) -> dict[str, float]:
    return {name: max(total - before.phase_seconds.get(name, 0.0), 0.0) for name, total in rank.phase_seconds.items()}


def _slow_batches(rank: Rank) -> int:
    return sum(rank.loader_waits.counts[_FIRST_SLOW_BUCKET:])
