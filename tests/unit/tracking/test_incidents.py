from dataclasses import replace

import pytest

from train_exporter.model.snapshot import Exit, Failure, Rank, Snapshot
from train_exporter.model.verdict import Suspect, Verdict
from train_exporter.tracking.incidents import Tracker

HEALTHY = Verdict()
STALL = Verdict("stall", "dataloader", (Suspect(1),), lasted_seconds=1.0)
DEAD = Verdict("dead", "dead", (Suspect(0),))
SLOW = Verdict("slow", "straggler", (Suspect(1),))
DIVERGED = Verdict("diverged", "not_finite", (Suspect(1),))
NEAR_LIMIT = Verdict("near_limit", "disk")
LIVE = (Rank(0), Rank(1))
GONE = (Rank(0, state="failed", exit=Exit()), Rank(1, state="cancelled", exit=Exit()))


class Watch:
    """One tick a second."""

    def __init__(self, *verdicts):
        self.tracker, self.now, self.ended = Tracker(), 0.0, []
        self.see(*verdicts)

    def see(self, *verdicts, ranks=LIVE, evidence_ready=True):
        for verdict in verdicts:
            self.now += 1
            snapshot = Snapshot("job", 1000 + self.now, 2, ranks=ranks)
            self.ended += self.tracker.update(snapshot, verdict, self.now, evidence_ready)
        return self.tracker.open


def test_a_verdict_seen_once_opens_nothing():
    watch = Watch(HEALTHY, STALL, HEALTHY, STALL)
    assert (watch.tracker.open, watch.tracker.verdict, watch.ended) == (None, HEALTHY, [])


def test_a_stall_waits_for_its_evidence_and_a_death_does_not():
    assert Watch().see(STALL, STALL, STALL, evidence_ready=False) is None
    assert Watch().see(DEAD, evidence_ready=False).verdict == DEAD


def test_an_incident_keeps_its_identity_until_the_job_resumes():
    watch = Watch(STALL, STALL, STALL, HEALTHY, STALL, STALL)
    assert (watch.tracker.open.detected_at, watch.ended) == (1002, [])
    assert watch.see(HEALTHY, HEALTHY) is None
    assert [(each.detected_at, each.resolved_at, each.outcome) for each in watch.ended] == [(1002, 1008, "resumed")]


def test_a_better_account_of_a_stall_replaces_the_first_in_the_same_incident():
    better = replace(STALL, cause="frozen")
    incident = Watch(STALL, STALL).see(better, better)
    assert (incident.detected_at, incident.verdict) == (1002, better)


def test_a_victim_that_times_out_does_not_become_the_story():
    watch = Watch(STALL, STALL)
    timed_out = Rank(0, failure=Failure("RuntimeError", from_peer=True))
    assert watch.see(DEAD, DEAD, ranks=(timed_out, Rank(1))).verdict == STALL
    assert (watch.tracker.verdict.culprits, watch.tracker.verdict.lasted_seconds) == ((1,), 3.0)
    watch.see(DEAD, ranks=GONE)
    assert (watch.tracker.verdict.kind, watch.tracker.verdict.culprits, watch.ended) == ("dead", (1,), [])


def test_a_death_here_explains_a_stall_that_had_no_root_here():
    vague = Verdict("stall", "unknown", conclusive=False)
    assert Watch(vague, vague).see(DEAD, ranks=(GONE[0], Rank(1))).verdict == DEAD


def test_cancelling_a_stalled_job_ends_its_incident():
    watch = Watch(STALL, STALL)
    assert watch.see(HEALTHY, ranks=GONE[1:]) is None
    assert [each.outcome for each in watch.ended] == ["ended"]


def test_a_stall_supersedes_a_slowdown():
    watch = Watch(SLOW, SLOW)
    assert watch.see(STALL, STALL).detected_at == 1004
    assert [(each.verdict.kind, each.outcome) for each in watch.ended] == [("slow", "superseded")]


def test_a_straggler_comes_to_page_though_each_verdict_looks_back_over_one_window():
    slow = replace(SLOW, lasted_seconds=30.0, page_after_seconds=120.0)
    watch = Watch(*[slow] * 91)
    assert not watch.tracker.verdict.page_due
    watch.see(slow)
    assert watch.tracker.verdict.page_due


def test_a_divergence_supersedes_a_slowdown_and_a_death_is_an_incident_of_its_own():
    watch = Watch(SLOW, SLOW, DIVERGED, DIVERGED)
    assert watch.see(DEAD, ranks=GONE).verdict == DEAD
    assert [(each.verdict.kind, each.outcome) for each in watch.ended] == [
        ("slow", "superseded"),
        ("diverged", "superseded"),
    ]


def test_a_job_near_the_threshold_of_slow_has_one_incident():
    watch = Watch(*([SLOW] * 3 + [HEALTHY] * 10) * 4)
    assert (watch.tracker.open.detected_at, watch.ended) == (1002, [])
    assert watch.see(*[HEALTHY] * 25) is None
    assert len(watch.ended) == 1


@pytest.mark.parametrize(("graver", "lesser"), [(DIVERGED, NEAR_LIMIT), (NEAR_LIMIT, SLOW)])
def test_a_lesser_trouble_that_outlives_a_graver_one_gets_its_own_incident(graver, lesser):
    watch = Watch(graver, graver)
    assert watch.see(*[lesser] * 35).verdict.kind == lesser.kind
    assert [(each.verdict.kind, each.outcome) for each in watch.ended] == [(graver.kind, "resumed")]


@pytest.mark.parametrize("trouble", [DIVERGED, NEAR_LIMIT])
def test_a_pause_is_reported_but_does_not_end_a_trouble_that_it_cannot_cure(trouble):
    watch = Watch(trouble, trouble)
    for _ in range(3):
        assert watch.see(*[STALL] * 60).verdict == STALL
        assert watch.see(HEALTHY, HEALTHY, trouble, trouble).detected_at == 1002
    assert [each.verdict.kind for each in watch.ended] == ["stall"] * 3
    watch.see(STALL, STALL, *[HEALTHY] * 35)
    assert (watch.tracker.open, watch.ended[-1].detected_at, watch.ended[-1].outcome) == (None, 1002, "resumed")


def test_a_job_that_ends_in_a_pause_ends_the_trouble_from_before_too():
    watch = Watch(DIVERGED, DIVERGED, STALL, STALL)
    assert watch.see(HEALTHY, ranks=GONE[1:]) is None
    assert [(each.verdict.kind, each.outcome) for each in watch.ended] == [
        ("diverged", "superseded"),
        ("stall", "ended"),
    ]
