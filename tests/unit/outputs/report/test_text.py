from dataclasses import replace

from tests.support import evidence, samples
from train_exporter.model.snapshot import Failure, Frame, Thread
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.report.text import report_text, verdict_text


def test_a_verdict_is_its_headline_details_and_advice():
    verdict = Verdict("stall", headline="Stalled.", details=("One.", "Two."), advice="look.")
    assert verdict_text(verdict) == "Stalled.\n  One.\n  Two.\n  Next: look."
    assert verdict_text(Verdict(headline="Fine.")) == "Fine."


def test_identical_stacks_are_merged_and_the_awaited_worker_leads():
    lines = report_text(*evidence.stalled()).split("\n")
    first = lines.index("Stacks, innermost frame first") + 1
    assert lines[first : first + 2] == [
        "  Worker 2 of rank 1: blocked on a lock or queue",
        "      read_sample (/srv/app/data.py:41)",
    ]
    assert "  Ranks 0, 2-7, training thread: blocked in native code" in lines
    assert sum("_engine_run_backward (torch/autograd/graph.py:841)" in line for line in lines) == 1
    assert any(line.startswith("  ranks 0, 2-7: ") and "all_reduce #1201" in line for line in lines)


def test_the_report_fits_two_screens_when_every_rank_differs():
    snapshot, verdict = evidence.stalled(world_size=256)
    deep = tuple(Frame(f"layer_{depth}", "/srv/app/model.py", depth) for depth in range(200))
    ranks = tuple(
        replace(
            rank,
            process=replace(
                rank.process,
                threads=(Thread("MainThread", (Frame("f", "a.py", rank.rank), *deep), rank.process.pid),),
                stacks_missing=f"reason {rank.rank}",
            ),
            failure=Failure("ValueError", "line\n" * 1000, deep),
            last_ops=(replace(rank.last_ops[0], position=rank.rank),),
        )
        for rank in snapshot.ranks
    )
    assert len(report_text(replace(snapshot, ranks=ranks), verdict).split("\n")) <= 100


def test_the_first_exception_is_shown_and_those_of_its_peers_are_only_named():
    lost_peer = Failure("DistBackendError", "connection reset", age_seconds=9, from_peer=True)
    raised = Failure("KeyError", "'label'", evidence.STUCK_WORKER, age_seconds=5)
    snapshot = samples.snapshot([samples.rank(0, failure=lost_peer), samples.rank(1, failure=raised)])
    report = report_text(snapshot, samples.verdict(snapshot, "dead", "exited_early", [1]))
    assert "Rank 1 raised KeyError: 'label'\n      read_sample" in report
    assert "Rank 0 also raised DistBackendError" in report
    assert "connection reset" not in report


def test_users_text_cannot_drive_the_terminal():
    hostile = evidence.HOSTILE
    failure = Failure(hostile, hostile, (Frame(hostile, hostile, 1),))
    snapshot = samples.snapshot([samples.rank(0, host=hostile, failure=failure)])
    report = report_text(snapshot, Verdict("dead", headline=f"a\n{hostile}", details=(hostile,), advice=hostile))
    assert report.replace("\n", "").isprintable()
    assert report.startswith("a\\n<img")
