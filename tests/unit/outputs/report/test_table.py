"""The table of ranks that `top` and the status page share."""

from train_exporter.model.snapshot import DeviceTime, Group, Interval, Rank
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.report.table import rank_table


def test_on_nccl_the_wait_for_peers_is_the_gpus_or_blank():
    phases, nccl = {"compute": 9.0, "peers": 1.0}, (Group("0", runs_ahead=True),)
    whole_run, lately = DeviceTime(10, 10.0, 8.0, 2.0), DeviceTime(2, 2.0, 1.0, 1.0)
    ranks = [
        Rank(0, phase_seconds=phases),
        Rank(1, phase_seconds=phases, groups=nccl),
        Rank(2, phase_seconds=phases, groups=nccl, device=whole_run),
        Rank(
            3,
            groups=nccl,
            device=whole_run,
            recent_intervals=(Interval(0.0, 10.0, phase_seconds=phases, device=lately),),
        ),
        Rank(4, groups=nccl, device=whole_run, recent_intervals=(Interval(0.0, 10.0, phase_seconds=phases),)),
    ]
    headings, rows = rank_table(ranks, Verdict())
    assert [row[headings.index("Peers")] for row in rows] == ["10%", "", "20%", "50%", ""]


def test_the_input_share_is_blank_for_a_rank_that_has_read_no_loader():
    unknown, small = (Rank(0, phase_seconds={"compute": 9.0, "input": seconds}) for seconds in (0.0, 0.001))
    headings, rows = rank_table([unknown, small], Verdict())
    assert [row[headings.index("Input")] for row in rows] == ["", "0%"]
    assert "Input" not in rank_table([unknown], Verdict())[0]
