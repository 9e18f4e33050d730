from dataclasses import replace

from tests.support import samples
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.work_at_risk import work_at_risk
from train_exporter.model.snapshot import Checkpoint, Snapshot


def at_risk(*ranks):
    return work_at_risk(Snapshot("job", world_size=8, ranks=ranks))


def test_the_latest_save_of_any_rank_counts_and_the_stall_is_not_training():
    older = samples.rank(0, checkpoints=(Checkpoint(200, 900.0),))
    newer = samples.blocked(samples.rank(1, checkpoints=(Checkpoint(600, 700.0), Checkpoint(1000, 500.0))), 400.0)
    assert at_risk(older, newer) == "A restart would lose 200 steps (100 s), since the checkpoint at step 1000."


def test_a_job_that_stopped_right_after_a_save_loses_nothing():
    assert "would lose no step" in at_risk(samples.rank(checkpoints=(Checkpoint(1200, 30.0),)))


def test_without_a_save_it_says_how_sure_that_is():
    assert at_risk(samples.rank(0, checkpoints=())) == (
        "No checkpoint has been seen, so a restart may lose all 1200 steps (10 min) of this run."
    )
    assert at_risk(samples.rank(4, checkpoints=())).startswith(
        "These ranks have saved no checkpoint. Unless others have"
    )
    assert at_risk(samples.rank(steps=0)) == ""


def test_a_verdict_ends_its_details_with_it():
    snapshot, _ = samples.stalled()
    ranks = tuple(replace(rank, checkpoints=(Checkpoint(1000, 300.0),)) for rank in snapshot.ranks)
    assert diagnose(replace(snapshot, ranks=ranks)).details[-1].startswith("A restart would lose 200 steps")
