"""Simulated jobs of up to 512 ranks, each with one planted fault."""

import random
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.support.simulated_boards import PLANTED, nodes_of, snapshot_of, with_failed_peers
from tests.support.simulated_jobs import BLOCKED, ENDED, FROZEN, HEALTHY, MISMATCHED, PIPELINES, Job, Plan
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted, redacted_verdict

CAUSES = {
    **dict.fromkeys(BLOCKED, "user_code"),
    **dict.fromkeys(FROZEN, "frozen"),
    **dict.fromkeys(MISMATCHED, "collective_mismatch"),
    "loader": "dataloader",
    "checkpoint": "checkpoint",
    "killed": "dead",
    "raised": "exited_early",
    "left": "exited_early",
    "gpu": "gpu",
    "kernel": "gpu",
    "link": "collective_stuck",
}
STOPPED = (*BLOCKED, *FROZEN, *ENDED, "gpu")
FAULTS = tuple(fault for fault in CAUSES if fault != "kernel")  # these can happen on gloo too


def examples(count):
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def jobs(draw, faults, **fixed):
    pick = random.Random(seed := draw(st.integers(0, 2**32)))  # evenly, where hypothesis would favour the smallest
    choices = {
        "fault": faults,
        "data": (1, 2, 3, 4),
        "stages": (1, 2, 3, 4),
        "tensor": (1, 2, 3),
        "depth": (0, 0, 1, 4, 16, 64),
        "pipeline": PIPELINES,
        "pipeline_on_world": (False, False, True),
        "syncs": (False, True),
    }
    plan = Plan(seed=seed, **{name: pick.choice(values) for name, values in (choices | fixed).items()})
    assume(plan.size > 1)
    job = Job(plan)
    hosts = job.simulation.hosts
    assume(any(host.stream or host.halted for host in hosts))  # two like ops, swapped, do no harm
    # A mismatch that shows only when the other ranks end looks like their leaving early.
    assume(plan.fault not in MISMATCHED or not any(host.finished for host in hosts))
    return job


@st.composite
def views(draw, faults, **fixed):
    """A job, and a snapshot of it with any of the gaps that evidence can have."""
    job = draw(jobs(faults, **fixed))
    pick = random.Random(job.plan.seed + 1)
    stacks, gil_share, readable, marks = (
        pick.random() < 0.6,
        pick.choice((0, 0, 0.2, 1)),
        pick.random() < 0.9,
        pick.random() < 0.7,
    )
    snapshot = snapshot_of(job, stacks, gil_share, readable, marks)
    late = job.plan.fault in (*BLOCKED, *ENDED) and pick.random() < 0.2
    return job, with_failed_peers(job, snapshot) if late else snapshot


def assert_named(job, verdict):
    fault = job.plan.fault
    assert (verdict.cause, verdict.culprits) == (CAUSES[fault], () if fault == "link" else (job.culprit,)), job.plan
    assert verdict.conclusive


@examples(300)
@given(jobs(STOPPED, syncs=(True,)), st.booleans())
def test_a_rank_that_stops_is_named_with_its_cause(job, stacks):
    # With a transfer of its own open, only its stack can show that it is not what the rank waits for.
    open_transfer = job.plan.depth and job.plan.pipeline in ("early", "overlapped") and job.plan.stages > 1
    assume(not open_transfer or (job.plan.fault not in ("native", "gil") and stacks))
    verdict = diagnose(snapshot_of(job, stacks))
    assert_named(job, verdict)
    if stacks and job.plan.fault in (*BLOCKED, *FROZEN):
        assert verdict.suspects[0].where.line == PLANTED.line


@examples(100)
@given(jobs(("loader", "lock", "socket", "checkpoint", "suspended", "killed", "raised", "gpu")), st.booleans())
def test_a_rank_that_is_visibly_elsewhere_is_named_though_all_victims_hold_the_gil(job, readable):
    assume(not job.simulation.hosts[job.culprit].stream or job.plan.fault not in BLOCKED)
    assert_named(job, diagnose(snapshot_of(job, gil_share=1, readable=readable)))


@examples(200)
@given(jobs(("kernel",), depth=(1, 4, 16), pipeline=("plain", "batched"), syncs=(True,)), st.booleans())
def test_the_rank_whose_kernel_never_ends_is_named(job, stacks):
    assert_named(job, diagnose(snapshot_of(job, stacks)))


@examples(400)
@given(views(("kernel",), depth=(1, 4, 16, 64)))
def test_a_kernel_that_never_ends_is_never_missed_and_its_victims_never_named(view):
    job, snapshot = view
    verdict = diagnose(snapshot)
    assert verdict.kind == "stall", job.plan
    assert verdict.culprits in ((), (job.culprit,)), job.plan


@examples(120)
@given(jobs(MISMATCHED, data=(3, 4, 5), stages=(1,), tensor=(1, 3, 4), syncs=(True,)), st.booleans())
def test_a_rank_that_is_outvoted_in_its_group_is_named(job, stacks):
    assert_named(job, diagnose(snapshot_of(job, stacks)))


@pytest.mark.parametrize("depth", [0, 16])
def test_a_mismatch_between_two_ranks_is_a_tie_with_both_sides_shown(depth):
    verdict = diagnose(snapshot_of(Job(Plan("extra", data=2, depth=depth))))
    assert (verdict.cause, verdict.culprits, len(verdict.waiters)) == ("collective_mismatch", (), 2)


@examples(100)
@given(jobs(("link",), pipeline=("plain", "batched"), depth=(0, 1, 4), syncs=(True,)), st.booleans())
def test_a_stuck_link_is_called_so_and_blames_nobody(job, stacks):
    assert_named(job, diagnose(snapshot_of(job, stacks)))


@examples(600)
@given(views(FAULTS + MISMATCHED + ("gil", "link")))
def test_a_stall_is_never_missed_and_a_victim_never_named(view):
    job, snapshot = view
    verdict = diagnose(snapshot)
    assert verdict.kind in ("stall", "dead"), job.plan
    assert verdict.culprits in ((), () if job.plan.fault == "link" else (job.culprit,)), job.plan


@examples(250)
@given(views(STOPPED + HEALTHY), st.sampled_from((1, 2, 3, 4, 8)))
def test_a_node_is_conclusive_only_about_a_root_that_it_holds(view, ranks_per_node):
    job, snapshot = view
    for node in nodes_of(snapshot, ranks_per_node):
        verdict = diagnose(node)
        if verdict.is_incident and verdict.conclusive and not node.complete:
            assert verdict.culprits == (job.culprit,), job.plan
            assert job.culprit in [rank.rank for rank in node.ranks], job.plan


@examples(100)
@given(jobs(("loader", "lock", "checkpoint", "suspended", "killed", "raised", "gpu"), pipeline=("plain", "batched")))
def test_the_node_that_holds_a_blocked_root_needs_no_other(job):
    assume(not job.simulation.hosts[job.culprit].stream)
    assert_named(job, diagnose(nodes_of(snapshot_of(job), 4)[job.culprit // 4]))


@examples(200)
@given(views(HEALTHY))
def test_waiting_for_a_rank_that_is_within_its_limit_is_no_stall(view):
    job, snapshot = view
    assert not diagnose(snapshot).is_incident, job.plan


@examples(150)
@given(views(FAULTS + HEALTHY), st.randoms(use_true_random=True))
def test_neither_the_order_of_ranks_nor_redaction_changes_the_verdict(view, pick):
    _, snapshot = view

    def gist(verdict):
        return verdict.kind, verdict.cause, verdict.suspects, verdict.conclusive, verdict.working

    shuffled = replace(snapshot, ranks=tuple(pick.sample(snapshot.ranks, len(snapshot.ranks))))
    assert gist(diagnose(snapshot)) == gist(diagnose(shuffled)) == gist(diagnose(redacted(snapshot)))
    assert redacted_verdict(diagnose(snapshot), snapshot) == diagnose(redacted(snapshot))


@pytest.mark.parametrize("fault", FAULTS + HEALTHY)
@pytest.mark.parametrize(("depth", "pipeline"), [(0, "plain"), (16, "batched")])
def test_each_fault_among_512_ranks_gets_a_short_and_right_verdict(fault, depth, pipeline):
    job = Job(Plan(fault, data=8, stages=8, tensor=8, depth=depth, pipeline=pipeline, seed=3))
    snapshot = snapshot_of(job)
    verdict = diagnose(snapshot)
    if fault in HEALTHY:
        assert not verdict.is_incident
    else:
        assert_named(job, verdict)
        assert len(verdict.details) <= 8
        assert max(map(len, (verdict.summary, verdict.headline, *verdict.details))) < 240
    if fault != "link":
        others = [node for number, node in enumerate(nodes_of(snapshot)) if number != job.culprit // 8]
        assert not any(each.is_incident and each.conclusive for each in map(diagnose, others))
