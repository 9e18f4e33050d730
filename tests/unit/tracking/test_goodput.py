"""Whose fault each second is, and what `run` says of it."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import samples
from train_exporter.model.snapshot import DeviceTime, Exit, Group, PastOp, Process, Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.model.vocabulary import PHASES
from train_exporter.outputs.report.closing import closing_lines
from train_exporter.tracking.goodput import Goodput
from train_exporter.tracking.time_split import communication_ratio

HEALTHY = Verdict()


class Job:
    """Each call of `spend` is a tick, with the seconds that each rank has spent since the last."""

    def __init__(self, ranks=2, world_size=None, nccl=False):
        groups = (Group("0", runs_ahead=nccl),)
        self.ranks = [Rank(number, "gpu-7", groups=groups, process=Process(number)) for number in range(ranks)]
        self.goodput, self.now, self.world_size, self.attempt = Goodput(), 100.0, world_size or ranks, 0

    def spend(self, *phases, times=1, steps=1, verdict=HEALTHY, ratio=1.0, each=lambda rank: rank):
        for _ in range(times):
            self.now += (seconds := sum(phases[0].values()))
            self.ranks = [
                each(
                    replace(
                        rank,
                        phase_seconds=Counter(rank.phase_seconds) + Counter(phases[min(rank.rank, len(phases) - 1)]),
                        steps=rank.steps + steps,
                        progress_age_seconds=0.0 if steps else rank.progress_age_seconds + seconds,
                    )
                )
                for rank in self.ranks
            ]
            self.goodput.update(self.snapshot(), verdict, self.now, ratio)
        return self

    def snapshot(self):
        node = samples.node(goodput_seconds=self.goodput.seconds)
        return Snapshot("job", world_size=self.world_size, attempt=self.attempt, ranks=tuple(self.ranks), nodes=(node,))

    def spent(self):
        return pytest.approx({name: seconds for name, seconds in self.goodput.seconds.items() if seconds > 1e-9})


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(
    ("phase", "category"), [("input",) * 2, ("checkpoint",) * 2, ("compile",) * 2, ("compute", "stragglers")]
)
def test_waiting_belongs_to_what_the_late_rank_did_and_communication_is_productive(ranks, phase, category):
    late = Counter({"compute": 0.5, "peers": 0.2}) + Counter({phase: 0.3})
    job = Job(ranks).spend(late, {"compute": 0.5, "peers": 0.5}, times=10)
    assert job.spent() == {"productive": 7, category: 3}


def test_ranks_whose_batches_are_late_in_turn_lose_all_of_that_time_to_input():
    ops = [[PastOp("all_reduce", "0", n, seconds=0.2 * (n == rank)) for n in (0, 1)] for rank in (0, 1)]
    job = Job().spend(
        {"compute": 0.6, "input": 0.2, "peers": 0.2},
        ratio=communication_ratio(ops),
        each=lambda rank: replace(rank, batches=10, loader_waits=samples.histogram(1, 0.2)),
    )
    assert job.spent() == {"productive": 0.6, "input": 0.4}


def test_an_unusual_wait_for_another_node_is_not_communication():
    job = Job(world_size=16).spend({"compute": 0.9, "peers": 0.1}, times=10).spend({"compute": 0.9, "peers": 10.1})
    assert job.goodput.seconds["stragglers"] == pytest.approx(10, abs=0.25)


def test_on_nccl_a_checkpoint_holds_up_all_ranks_and_stragglers_are_unknown():
    job = Job(8, nccl=True).spend({"compute": 1, "checkpoint": 4}, {"compute": 5})
    assert job.spent() == {"productive": 1, "checkpoint": 4}
    assert "stragglers" not in job.goodput.seconds


def timed(*by_rank, step_seconds=1.0, timed_ratio=1.0):
    """For `each`: a rank's GPU reports one more step, with its (work, wait). The last pair serves all further ranks."""

    def report(rank):
        (work, wait), before = by_rank[min(rank.rank, len(by_rank) - 1)], rank.device or DeviceTime()
        totals = before.seconds + step_seconds, before.compute_seconds + work, before.wait_seconds + wait
        durations = samples.histogram(rank.steps, step_seconds)
        return replace(
            rank, device=DeviceTime(before.steps + 1, *totals), timed_ratio=timed_ratio, step_durations=durations
        )

    return report


BUSY, EVEN, SLOW_RANK_0 = {"compute": 1}, timed((0.9, 0.1)), timed((0.9, 0.1), (0.5, 0.5))


def warmed_up(ranks=2, **options):
    return Job(ranks, nccl=True, **options).spend(BUSY, each=EVEN)


@pytest.mark.parametrize("ranks", [2, 8])
def test_on_nccl_the_gpus_clock_shows_stragglers(ranks):
    job = warmed_up(ranks).spend(BUSY, times=10, each=SLOW_RANK_0)
    assert job.spent() == {"productive": 7, "stragglers": 4}
    assert "Find why rank 0 has more work or a slower GPU" in closing_lines(job.snapshot())[2]


def test_even_gpus_lose_nothing_to_stragglers_and_a_lone_one_cannot_tell():
    assert warmed_up().spend(BUSY, times=5, each=EVEN).goodput.seconds["stragglers"] == 0
    assert "stragglers" not in warmed_up(1, world_size=8).spend(BUSY, times=5, each=EVEN).goodput.seconds


def test_a_step_that_outlasts_many_ticks_loses_all_that_its_gpus_report():
    job = warmed_up()
    for _ in range(3):
        job.spend(BUSY, times=9, steps=0).spend(BUSY, each=timed((9, 1), (5, 5), step_seconds=10))
    assert job.spend(BUSY, times=5, each=EVEN).spent() == {"productive": 24, "stragglers": 12}


def test_a_sample_of_timed_steps_stands_for_all_steps():
    job = warmed_up()
    for _ in range(5):
        job.spend(BUSY, times=3).spend(BUSY, each=timed((0.9, 0.1), (0.5, 0.5), timed_ratio=0.25))
    assert job.spend(BUSY, times=4, each=EVEN).spent() == {"productive": 17, "stragglers": 8}


def test_gpus_that_wait_for_a_checkpoint_lose_that_time_only_once():
    job = warmed_up().spend({"checkpoint": 1}, BUSY, times=8, steps=0).spend(BUSY, each=EVEN)
    job.spend(BUSY, each=timed((0.9, 0.1), (0.9, 8.1), step_seconds=9)).spend(BUSY, times=9, each=EVEN)
    assert job.spent() == {"productive": 12, "checkpoint": 8}


def test_a_wait_that_both_a_barrier_and_the_gpus_show_is_lost_only_once():
    job = warmed_up().spend(BUSY, {"compute": 0.6, "peers": 0.4}, times=10, each=SLOW_RANK_0)
    assert job.spent() == {"productive": 7, "stragglers": 4}


def test_what_the_gpus_report_of_a_stall_is_not_lost_again():
    job = warmed_up().spend(BUSY, times=60, steps=0, verdict=Verdict("stall")).spend(BUSY, each=EVEN)
    job.spend(BUSY, each=timed((60.9, 0.1), (0.9, 60.1), step_seconds=61)).spend(BUSY, times=9, each=EVEN)
    assert job.spent() == {"productive": 12, "stall": 60}


def test_a_stall_counts_from_the_last_progress_and_a_pause_that_ends_in_time_is_none():
    job = Job().spend({"compute": 1}, times=5).spend({"input": 1}, times=10, steps=0).spend({"compute": 1})
    job.spend({"input": 1}, times=15, steps=0).spend({"input": 1}, times=5, steps=0, verdict=Verdict("stall"))
    assert job.spend({"compute": 1}).spent() == {"productive": 7, "input": 10, "stall": 20}


def test_waiting_for_another_node_is_a_stall_only_once_it_would_page():
    job = Job(world_size=16).spend({"compute": 1})
    for lasted in (60, 120):
        job.spend({"peers": 60}, steps=0, verdict=Verdict("stall", conclusive=False, lasted_seconds=lasted))
    assert job.spent() == {"productive": 1, "stragglers": 60, "stall": 60}


def test_a_declared_phase_is_productive_only_if_steps_keep_having_it():
    job = Job().spend({"forward": 1}, times=50).spend({"evaluate": 20, "forward": 1})
    assert job.spent() == {"productive": 50, "other": 21}  # its first occurrence cannot be told


@pytest.mark.parametrize("name", ["evaluate", "Validation", "run_eval", "val", "test set"])
def test_a_declared_evaluation_is_never_productive_however_often_it_comes(name):
    job = Job().spend({"compute": 0.5, name: 0.5}, times=20).spend({"compute": 1}, times=20).spend({name: 5})
    assert job.spent() == {"productive": 30, "other": 15}


def test_a_declared_phase_is_judged_once():
    job = Job().spend({"retrieval": 1}, times=10).spend({"compute": 1}, times=20).spend({"retrieval": 5})
    assert job.spent() == {"productive": 34, "other": 1}
    job = Job().spend({"score": 1}).spend({"compute": 1}, times=10).spend({"score": 1}, times=100)
    assert job.spent() == {"productive": 10, "other": 101}


def test_a_phase_that_joins_every_step_later_in_the_run_becomes_productive():
    job = Job().spend({"compute": 1}, times=100).spend({"critic": 1}, times=20)
    assert job.spent() == {"productive": 111, "other": 9}


WORKING = Verdict("stall", working=True, page_after_seconds=900)


def in_busy_pause(*phases):
    return Job().spend(BUSY).spend(*phases, times=15, steps=0).spend(*phases, times=25, steps=0, verdict=WORKING)


@pytest.mark.parametrize("phases", [[BUSY], [BUSY, {"peers": 1}], [{"evaluate": 1}]])
def test_a_busy_pause_that_ends_by_itself_counts_as_it_would_without_a_verdict(phases):
    unnoticed = Job().spend(BUSY).spend(*phases, times=40, steps=0).spend(BUSY)
    assert in_busy_pause(*phases).spend(BUSY).goodput.seconds == pytest.approx(unnoticed.goodput.seconds)


@pytest.mark.parametrize(
    "end",
    [
        {"verdict": Verdict("stall")},
        {"verdict": replace(WORKING, lasted_seconds=900)},
        {"each": lambda rank: replace(rank, state="cancelled", step_age_seconds=41, exit=Exit())},
    ],
    ids=["stops working", "pages", "cancelled"],
)
def test_any_other_busy_pause_is_a_stall_from_its_start(end):
    assert in_busy_pause(BUSY).spend(BUSY, steps=0, **end).spent() == {"productive": 1, "stall": 41}


def test_input_is_unknown_until_the_loop_reads_a_loader():
    job = Job().spend(BUSY)
    assert "input" not in job.goodput.seconds
    assert closing_lines(job.snapshot())[-1].startswith("Waits for input are unknown")
    assert "input" in job.spend({"compute": 1, "input": 0.001}).goodput.seconds
    assert "unknown" not in closing_lines(job.snapshot())[-1]


def test_the_clock_stops_with_the_last_rank_unless_the_job_restarts():
    job = Job().spend({"startup": 3}).spend({"compute": 5})
    job.spend({}, steps=0, each=lambda rank: replace(rank, state="failed", exit=Exit(0.0)))
    job.now += 10
    job.spend({}, steps=0, each=lambda rank: replace(rank, exit=Exit(10.0)))
    assert job.spent() == {"startup": 3, "productive": 5}
    job.ranks, job.attempt = [Rank(number, process=Process(10 + number)) for number in (0, 1)], 1
    assert job.spend({"startup": 4}).spend({"compute": 2}).spent() == {"startup": 3, "productive": 7, "restart": 14}


shares = st.dictionaries(st.sampled_from([*PHASES, "evaluate"]), st.floats(0.001, 5), min_size=1)
ticks = st.tuples(shares, shares, st.integers(0, 3), st.sampled_from(["healthy", "stall"]), st.floats(0, 1))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(ticks, max_size=15), st.booleans(), st.sampled_from([3, 16]))
def test_categories_never_fall_and_add_up_to_wall_time(ticks, nccl, world_size):
    job = Job(3, world_size, nccl).spend({"startup": 1})
    for first, others, steps, kind, ratio in ticks:
        before = job.goodput.seconds
        gpus = timed((4, 1), (4 * ratio, 5 - 4 * ratio), step_seconds=5)
        job.spend(first, others, steps=steps, verdict=Verdict(kind), ratio=ratio, each=gpus)
        assert all(job.goodput.seconds[name] >= seconds for name, seconds in before.items())
    assert sum(job.spend({"compute": 1}).goodput.seconds.values()) == pytest.approx(job.now - 100)


@pytest.mark.parametrize(
    ("late", "others", "advice"),
    [
        ({"compute": 6, "input": 4}, {"compute": 6, "input": 4}, "up to 40 s: Raise the DataLoader's num_workers"),
        ({"compute": 6, "input": 4}, {"compute": 6, "peers": 4}, "Check the data and storage of rank 0"),
        ({"compute": 10}, {"compute": 6, "peers": 4}, "only rank 0 does"),
        ({"compute": 6, "checkpoint": 3, "input": 1}, {"compute": 6, "peers": 3, "input": 1}, "async_save"),
        ({"compute": 6, "startup": 4}, {"compute": 6, "startup": 4}, "Too little time was lost"),
    ],
)
def test_the_closing_lines_name_the_change_most_worth_making(late, others, advice):
    lines = closing_lines(Job(4).spend(late, others, times=10).snapshot())
    assert lines[0] == "Goodput: 60% of 100 s went to productive steps."
    assert advice in lines[2]


def test_only_the_node_of_rank_0_has_closing_lines_and_only_after_a_step():
    snapshot = Job(world_size=16).spend({"compute": 1}).snapshot()
    assert closing_lines(snapshot)[0].startswith("Goodput on gpu-7: 100%")
    assert not closing_lines(replace(snapshot, ranks=snapshot.ranks[1:]))
    assert not closing_lines(
        Job().spend({"startup": 30}, steps=0, each=lambda r: replace(r, state="starting")).snapshot()
    )


@pytest.mark.parametrize("resting", [{"idle": True}, {"process": Process(0, "stopped")}])
def test_time_at_a_prompt_or_suspended_is_not_productive(resting):
    job = Job(1).spend({"compute": 1.0}, times=2)
    job.spend({"compute": 1.0}, times=8, steps=0, each=lambda r: replace(r, progress_age_seconds=0.0, **resting))
    assert job.spent() == {"productive": 2, "other": 8}


def test_the_time_after_the_last_step_is_not_productive():
    job = Job(1).spend({"compute": 1.0}, times=2).spend({"compute": 1.0}, times=7, steps=0)
    job.spend(
        {"compute": 1.0}, steps=0, each=lambda r: replace(r, state="finished", step_age_seconds=8.0, exit=Exit(0))
    )
    assert job.spent() == {"productive": 2, "other": 8}
