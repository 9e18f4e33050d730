import math
from dataclasses import replace

from tests.support import samples
from train_exporter.model.snapshot import Checkpoint, Node, Rank, Snapshot
from train_exporter.model.usage import Memory, Usage
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.report.page.document import status_page
from train_exporter.outputs.report.table import rank_table
from train_exporter.outputs.report.vitals import vitals

RANKS = (
    samples.rank(0, loss=2.0, grad_norm=0.5, tokens=1000, checkpoints=(Checkpoint(1000, 240.0),)),
    samples.rank(1, loss=3.0, grad_norm=math.inf, tokens=500, steps_skipped=3, checkpoints=()),
)


def test_what_is_known_is_shown_and_a_number_that_is_not_finite_is_not_averaged_away():
    shown = vitals(Snapshot("job", ranks=RANKS))
    assert shown[:4] == ["loss 2.5", "gradient norm inf", "3 updates skipped", "1,500 tokens"]
    assert "last checkpoint 4 min ago, at step 1000" in shown
    assert vitals(Snapshot("job", ranks=(Rank(0),))) == []


def test_the_status_page_has_them_and_the_table_each_ranks_loss():
    assert b"<li>3 updates skipped</li>" in status_page(Snapshot("job", ranks=RANKS), Verdict())
    headings, rows = rank_table([Rank(0, loss=math.nan), Rank(1, loss=0.0), Rank(2)], Verdict())
    assert [row[headings.index("Loss")] for row in rows] == ["NaN", "0", ""]


def test_of_each_kind_of_memory_the_one_that_will_run_out_is_shown():
    full, leaking = Usage(79 * samples.GIB, 80 * samples.GIB), Usage(40 * samples.GIB, 80 * samples.GIB)
    leaking = replace(leaking, remaining_seconds=600.0, near_seconds=5.0)
    ranks = (Rank(0, memory=Memory(device=full)), Rank(1, memory=Memory(device=leaking)))
    assert vitals(Snapshot("job", ranks=ranks, nodes=(Node("a", memory=full),))) == [
        "memory 79.0 GiB of 80.0 GiB",
        "GPU memory between steps 40.0 GiB of 80.0 GiB, full in 10 min",
    ]
