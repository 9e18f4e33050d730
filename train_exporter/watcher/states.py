"""Whether a rank that has ended finished, failed or was cancelled."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from train_exporter.diagnosis.endings import TERMINATED
from train_exporter.snapshot import Rank, State
from train_exporter.watcher.member import Member

_TOGETHER_SECONDS = 1.0


def state_of(member: Member, rank: Rank, others: Sequence[Member], cancelled_at: float | None, now: float) -> State:
    """`cancelled_at` is when the job as a whole was told to stop, if we know that it was."""
    if member.ended_at is None:
        return "finishing" if rank.returned or rank.left_group else "running" if rank.steps else "starting"
    broke_at = now - rank.failure.age_seconds if rank.failure else member.ended_at
    if member.interrupted or (cancelled_at is not None and broke_at > cancelled_at - _TOGETHER_SECONDS):
        return "finished" if member.status == 0 and not member.interrupted else "cancelled"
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
