"""Whether a rank that has ended finished, failed or was cancelled."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from train_exporter.board import layout
from train_exporter.diagnosis.endings import TERMINATED
from train_exporter.model.snapshot import Rank, State
from train_exporter.watcher.job.member import Member

_TOGETHER_SECONDS = 1.0
_WIND_DOWN_SECONDS = 120.0


def state_of(member: Member, rank: Rank, others: Sequence[Member], cancelled_at: float | None, now: float) -> State:
    """`cancelled_at` is when the job as a whole was told to stop, if we know that it was."""
    slots = member.board.slots
    # A signal that training has long outlived was no cancellation.
    signals = (slots[layout.SIGNALLED_AT], cancelled_at and cancelled_at - _TOGETHER_SECONDS)
    told_at = min((at for at in signals if at and slots[layout.STEP_AT] < at + _WIND_DOWN_SECONDS), default=None)
    if member.ended_at is None:
        winding_down = told_at is not None and member.progress_at > told_at - rank.limit_seconds / 3
        return (
            "finishing" if rank.returned or rank.left_group or winding_down else "running" if rank.steps else "starting"
        )
    broke_at = now - rank.failure.age_seconds if rank.failure else member.ended_at
    if (
        rank.failure is not None
        and rank.failure.from_peer
        and any(o.board.slots[layout.SIGNALLED_AT] and o.status == 0 for o in others)
    ):
        return "cancelled"  # its peer saw the signal a step sooner
    if member.interrupted or (told_at is not None and broke_at > told_at):
        return "cancelled"
    if rank.failure is not None or member.oom_killed:
        return "failed"
    if member.status in TERMINATED:
        return "cancelled"
    if member.status is not None and member.status >= 0:
        return "failed" if member.status else "finished"
    if rank.returned or rank.left_group:  # a crash in the interpreter's teardown undoes no training
        return "finished"
    together = [o.status for o in others if o.ended_at and abs(o.ended_at - member.ended_at) < _TOGETHER_SECONDS]
    if member.status is None and any(status in TERMINATED for status in together):
        return "cancelled"
    # No fault kills all ranks at once; a scheduler or a user does.
    killed_together = len(together) == len(others) > 1 and set(together) <= {None, -signal.SIGKILL}
    return "cancelled" if killed_together else "failed"
