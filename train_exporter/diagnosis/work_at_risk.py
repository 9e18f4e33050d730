"""How much training would a restart lose? Often only one rank saves, so the latest save of any rank counts."""

from train_exporter.model.snapshot import Checkpoint, Rank, Snapshot
from train_exporter.model.wording import counted, duration


def last_checkpoint(snapshot: Snapshot) -> tuple[Rank, Checkpoint] | None:
    saves = [(rank, rank.checkpoints[-1]) for rank in snapshot.ranks if rank.checkpoints]
    return min(saves, key=lambda save: save[1].age_seconds, default=None)


def work_at_risk(snapshot: Snapshot) -> str:
    """One sentence, or "" for a job that has taken no step."""
    furthest = max(snapshot.ranks, key=lambda rank: rank.steps, default=None)
    if furthest is None or not furthest.steps:
        return ""
    if found := last_checkpoint(snapshot):
        rank, save = found
        lost, ago = rank.steps - save.step, duration(save.age_seconds)
        if lost <= 0:
            return f"A restart would lose no step: the last checkpoint is from step {save.step}, {ago} ago."
        training = duration(save.age_seconds - rank.step_age_seconds)
        return f"A restart would lose {counted(lost, 'step')} ({training}), since the checkpoint at step {save.step}."
    whole = f"all {furthest.steps} steps" if furthest.steps > 1 else "the one step"
    whole += f" ({duration(furthest.step_durations.total_seconds)}) of this run"
    if any(rank.rank == 0 for rank in snapshot.ranks):
        return f"No checkpoint has been seen, so a restart may lose {whole}."
    return f"These ranks have saved no checkpoint. Unless others have, a restart would lose {whole}."
