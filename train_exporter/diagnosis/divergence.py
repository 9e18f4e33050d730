"""Does the loss stay NaN or infinite, or is every update skipped? On which ranks, and at which step, did it begin?

A rank's bad gradients reach its peers within the step, and their losses in the next. So the origin is the rank whose
loss turned first. Streaks are judged by their length from first to last, so that a pause never makes one longer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.where import user_frame
from train_exporter.model.snapshot import BadLosses, Rank, Skips, Snapshot
from train_exporter.model.wording import capitalised, counted, duration, name_hosts, name_ranks, place

# Once a few updates have been made from such losses, the weights are lost.
_LEAST_UPDATES, _LEAST_UPDATING_SECONDS = 3, 8.0
# While updates are left out the weights are safe, and a stretch of bad batches may yet end.
_LEAST_DROPPED, _LEAST_DROPPING_SECONDS = 12, 10.0
_ASSUMED_PASSES = 4.0  # in a step, before the job has taken one


class _Onset(NamedTuple):
    step: int
    age_seconds: float
    ranks: list[Rank]
    in_loss: bool  # and not in the gradients of a finite loss


def divergence(snapshot: Snapshot) -> Finding | None:
    live = [rank for rank in snapshot.ranks if rank.live]
    lasting = [rank for rank in live if _loss_stays_bad(rank)]
    skipping = [rank for rank in live if rank.skips and _skips_for_good(rank.skips)]
    if not lasting and not skipping:
        return None
    onset = _onset_of_losses(live, lasting) if lasting else _onset_of_skips(live)
    # Ranks with no loss, such as a pipeline's first stages, cannot show that they were still well.
    witnesses = [rank for rank in live if rank.loss is not None or rank.bad_losses]
    stands_out = len(onset.ranks) < len(witnesses) and onset.in_loss
    culprits = onset.ranks if stands_out or snapshot.complete else []
    places = {rank.rank: user_frame(rank.backward_frames) for rank in onset.ranks}
    notes = [f"The backward call is in {place(frame)}." for frame in places.values() if frame][:1]
    notes += _spread(snapshot, onset, lasting, stands_out)
    notes += _updates(live, lasting)
    # If no rank's loss was still finite in that step, the update before it may be what spoiled the weights.
    last_sound_step = onset.step - (2 if lasting and onset.in_loss and not stands_out else 1)
    notes += _checkpoints(snapshot, last_sound_step, spoiled=any(_has_updated(rank) for rank in lasting))
    return Finding(
        "diverged",
        "not_finite",
        [rank.rank for rank in culprits],
        onset.age_seconds,
        _claim(onset, bool(lasting), bool(culprits)),
        notes=notes,
        places=places,
        advice=_advice(onset, bool(lasting), stands_out, bool(culprits)),
        lead=f"Diverged at step {onset.step}",
    )


def with_bad_losses(finding: Finding, snapshot: Snapshot) -> Finding:
    """Scripts raise when they see NaN, and kernels fail on it, so the verdict on a failure mentions it."""
    streaks = {rank.rank: rank.bad_losses for rank in snapshot.ranks if rank.bad_losses}
    if not streaks or not (finding.kind == "dead" or finding.cause == "exited_early"):
        return finding
    first = min(map(_order, streaks.values()))
    ranks = name_ranks([number for number, streak in streaks.items() if _order(streak) == first])
    what = "gradients" if first[1] else "loss"
    note = f"Before that, the {what} of {ranks} had stopped being finite, at step {first[0]}."
    return replace(finding, notes=[*finding.notes, note])


def _has_updated(rank: Rank) -> bool:
    return rank.bad_losses is not None and rank.bad_losses.updates > 0


def _loss_stays_bad(rank: Rank) -> bool:
    if (streak := rank.bad_losses) is None:
        return False
    if streak.updates >= _LEAST_UPDATES and streak.seconds >= _LEAST_UPDATING_SECONDS:
        return True
    # Under accumulation, one dropped step has many losses.
    passes_per_step = _ASSUMED_PASSES if streak.step < 2 else (rank.backward_passes - streak.count) / (streak.step - 1)
    dropped = min(rank.skips.count, streak.count) if rank.skips else streak.count / max(passes_per_step, 1.0)
    return dropped >= _LEAST_DROPPED and streak.seconds >= _LEAST_DROPPING_SECONDS


def _skips_for_good(skips: Skips) -> bool:
    return skips.futile >= _LEAST_DROPPED and skips.seconds >= _LEAST_DROPPING_SECONDS


def _order(streak: BadLosses) -> tuple[int, bool]:
    """Within a step, one rank's bad loss comes before the bad gradients that it gives all."""
    return streak.step, streak.in_gradients


def _onset_of_losses(live: Sequence[Rank], lasting: Sequence[Rank]) -> _Onset:
    # Ranks cross the thresholds a moment apart, but one with a stray bad batch of late has no part in this.
    longest = max(rank.bad_losses.count for rank in lasting if rank.bad_losses)
    streaks = [(rank, each) for rank in live if (each := rank.bad_losses) and 2 * each.count >= longest]
    step, in_gradients = min(_order(streak) for _, streak in streaks)
    first = [(rank, streak) for rank, streak in streaks if _order(streak) == (step, in_gradients)]
    return _Onset(step, max(streak.age_seconds for _, streak in first), [rank for rank, _ in first], not in_gradients)


def _onset_of_skips(live: Sequence[Rank]) -> _Onset:
    longest = max(rank.skips.count for rank in live if rank.skips)
    streaks = [(rank, each) for rank in live if (each := rank.skips) and 2 * each.count >= longest]
    own_fault = [(rank, skips) for rank, skips in streaks if 2 * skips.after_bad_loss > skips.count]
    step = min(skips.step for _, skips in streaks)
    age = max(skips.age_seconds for _, skips in streaks)
    return _Onset(step, age, [rank for rank, _ in own_fault or streaks], bool(own_fault))


def _claim(onset: _Onset, loss_stays_bad: bool, is_named: bool) -> str:
    who = name_ranks([rank.rank for rank in onset.ranks])
    who += f" on {hosts}" if (hosts := name_hosts(rank.host for rank in onset.ranks if rank.host)) else ""
    since = f"for {duration(onset.age_seconds)}"
    if not is_named:
        return f"the loss has not been finite {since}" if loss_stays_bad else f"every update has been skipped {since}"
    if loss_stays_bad and onset.in_loss:
        return f"the loss of {who} has not been finite {since}"
    if loss_stays_bad:
        return f"the gradients of {who} were not finite, and the loss has not been since, {since}"
    if onset.in_loss:
        return f"every update has been skipped {since}, after a loss of {who} that was not finite"
    return f"every update of {who} has been skipped {since}, for gradients that are not finite"


def _spread(snapshot: Snapshot, onset: _Onset, lasting: Sequence[Rank], stands_out: bool) -> Iterator[str]:
    first = {rank.rank for rank in onset.ranks}
    later = {r.rank: r.bad_losses for r in snapshot.ranks if r.bad_losses and r.bad_losses.count > 1}
    if stands_out and lasting and (followers := sorted(later.keys() - first)):
        yield f"{capitalised(name_ranks(followers))} followed, as gradients are shared."
    elif not stands_out and not snapshot.complete:
        yield "No rank in view was ahead of the others, so it may have begun on another node."
    elif not stands_out and len(first) > 1:
        yield "They turned in the same step, so the cause is common to them, or is in one's gradients, which all share."
    if onset.in_loss and (lossless := [r.rank for r in snapshot.ranks if r.loss is None and not r.bad_losses]):
        yield f"No loss is known of {name_ranks(lossless)}. In a pipeline, an earlier stage may be the source."


def _updates(live: Sequence[Rank], lasting: Sequence[Rank]) -> Iterator[str]:
    if skips := max((rank.skips for rank in live if rank.skips), key=lambda each: each.count, default=None):
        yield (
            f"The loop runs, but no optimizer step has been taken for {duration(skips.age_seconds)}: "
            f"{counted(skips.count, 'update')} in a row {'was' if skips.count == 1 else 'were'} skipped."
        )
    elif any(map(_has_updated, lasting)):
        yield "Updates are not being skipped, so the weights are probably no longer finite."
    else:
        idle = min(rank.step_age_seconds for rank in lasting)
        if idle > _LEAST_DROPPING_SECONDS:
            yield f"The loop runs, but skips its updates: no optimizer step has been taken for {duration(idle)}."


def _checkpoints(snapshot: Snapshot, last_sound_step: int, spoiled: bool) -> Iterator[str]:
    saved = [each for rank in snapshot.ranks for each in rank.checkpoints]
    sound = [each for each in saved if each.step <= last_sound_step]
    if last := max(sound, key=lambda each: (each.step, -each.age_seconds), default=None):
        text = f"The last checkpoint from before is of step {last.step}, saved {duration(last.age_seconds)} ago."
        text += f" A restart would lose {counted(last_sound_step - last.step, 'good step')}."
    elif snapshot.complete and last_sound_step > 0:
        text = f"No checkpoint from before was seen, so a restart may lose {counted(last_sound_step, 'good step')}."
    else:
        text = f"No checkpoint from before was seen{'' if snapshot.complete else ' on the ranks in view'}."
    if spoiled and (later := [each.step for each in saved if each.step > last_sound_step]):
        text += f" Do not resume from that of step {min(later)} or a later one: its weights may not be finite."
    yield text


def _advice(onset: _Onset, loss_stays_bad: bool, stands_out: bool, is_named: bool) -> str:
    if not is_named:
        return "Run `train-exporter diagnose` with all of the job's hosts to find where it began, and stop the job."
    if stands_out:
        whose = name_ranks([rank.rank for rank in onset.ranks])
        return f"Stop the job, and check the batch and the device of {whose} at step {onset.step}."
    if not (onset.in_loss and loss_stays_bad):
        return "Stop the job, and rerun that step under `torch.autograd.detect_anomaly()` to find the op."
    return "Stop the job, and check the learning rate, the data and any schedule around that step."
