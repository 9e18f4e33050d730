"""What a scrape says about ranks in various conditions."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families as parse_text

from tests.support import samples
from tests.support.generated import everything
from train_exporter.model.snapshot import (
    DeviceTime,
    Frame,
    Group,
    Histogram,
    OpTotals,
    Process,
    Rank,
    Rendezvous,
    Snapshot,
)
from train_exporter.model.verdict import Suspect, Verdict
from train_exporter.model.vocabulary import BUCKET_BOUNDS, OPS, PHASES
from train_exporter.outputs.metrics.exposition import render

TEXT = "text/plain; version=0.0.4; charset=utf-8"
PROMETHEUS_2 = "application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,*/*;q=0.1"
PROMETHEUS_3 = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,text/plain;version=1.0.0;q=0.3"
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


class Scrape:
    def __init__(self, snapshot, verdict=None, compact="auto"):
        body, _ = render(snapshot, verdict or Verdict(), compact)
        self.samples = [sample for family in parse_text(body.decode()) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    @classmethod
    def of(cls, rank, compact="auto"):
        return cls(samples.snapshot([rank]), compact=compact)

    def __call__(self, name, *labels):
        """The metric's values by these labels."""
        found = [sample for sample in self.samples if sample.name == name]
        keys = [tuple(sample.labels.get(label) for label in labels) for sample in found]
        assert len(set(keys)) == len(keys)
        return {key[0] if len(key) == 1 else key: sample.value for key, sample in zip(keys, found, strict=True)}


@pytest.mark.parametrize("story", [samples.healthy, samples.stalled])
@pytest.mark.parametrize(("compact", "most"), [("off", 120), ("on", 30)])
def test_a_typical_rank_stays_within_its_budget_of_series(story, compact, most):
    assert len(Scrape(*story(), compact).samples) <= 8 * most


@pytest.mark.parametrize("kinds", range(6, 11))
def test_a_rank_that_uses_many_kinds_of_op_stays_within_its_budget_and_keeps_their_totals(kinds):
    whole, verdict = samples.healthy()
    ops = tuple(replace(whole.ranks[0].collectives[0], op=op, device=Histogram()) for op in OPS[1 : kinds + 1])
    ranks = tuple(replace(rank, collectives=ops, device=None, memory=None) for rank in whole.ranks)
    scrape = Scrape(replace(whole, ranks=ranks), verdict, "off")
    assert len(scrape.samples) <= 8 * 120
    assert len(scrape("train_collective_duration_seconds_sum", "rank", "op")) == 8 * kinds


@pytest.mark.parametrize("kinds", range(5, 11))
def test_from_five_kinds_of_op_on_both_clocks_a_rank_keeps_all_their_totals_and_no_buckets(kinds):
    ops = tuple(replace(samples.rank().collectives[0], op=op) for op in OPS[1 : kinds + 1])
    scrape = Scrape.of(samples.rank(collectives=ops))
    assert len(scrape("train_collective_duration_seconds_sum", "op", "clock")) == 2 * kinds
    assert {sample.labels["le"] for sample in scrape.samples if "op" in sample.labels and "le" in sample.labels} == {
        "+Inf"
    }


@pytest.mark.parametrize("number", [0, 1])
def test_a_compact_rank_that_serves_itself_stays_within_30_series_in_a_stall(number):
    whole, verdict = samples.stalled()
    alone = replace(whole, ranks=whole.ranks[number : number + 1])
    verdict = replace(verdict, conclusive=number == 1, waiters=samples.waiters(alone.ranks))
    assert len(Scrape(alone, verdict, "on").samples) <= 30


@pytest.mark.parametrize(
    ("world_size", "setting", "compact"),
    [(1024, "auto", False), (1025, "auto", True), (8, "on", True), (9999, "off", False)],
)
def test_compact_mode_follows_the_world_size_unless_it_is_set(world_size, setting, compact):
    scrape = Scrape(samples.snapshot(world_size=world_size), compact=setting)
    assert ("train_step_duration_seconds_count" not in scrape.names) == compact
    assert scrape("train_steps_total", "rank")["7"] == 1200


def test_a_rare_throttle_reason_has_a_series_only_while_it_holds():
    def reasons(*active):
        return Scrape.of(samples.rank(gpu=samples.gpu(throttle_reasons=active)))("train_gpu_throttle_active", "reason")

    assert (reasons()["hw_thermal"], "sync_boost" in reasons(), reasons("sync_boost")["sync_boost"]) == (0, False, 1)


def test_many_groups_workers_and_phases_add_few_series():
    typical = samples.rank()
    crowded = replace(
        typical,
        groups=tuple(Group(str(number), timeout_seconds=600.0) for number in range(500)),
        workers=tuple(replace(typical.workers[0], pid=number) for number in range(64)),
        phase_seconds=dict.fromkeys([*PHASES, *map(str, range(100))], 1.0),
    )
    assert len(Scrape.of(crowded).samples) - len(Scrape.of(typical).samples) == 2 + 5
    waits = Scrape.of(samples.waiting(crowded, 9.0, "barrier", "499"))(
        "train_collective_waiting_seconds", "group", "op"
    )
    assert waits == {("499", "barrier"): 9.0, ("0", None): 0, ("1", None): 0, ("2", None): 0}


@seeded
@given(
    st.dictionaries(st.sampled_from([*PHASES, "other", *"abcdefg"]), st.integers(0, 10**6)),
    st.sampled_from(["on", "off"]),
)
def test_phases_add_up_however_they_are_folded(seconds, compact):
    phases = Scrape.of(Rank(0, phase_seconds=seconds), compact)("train_phase_seconds_total", "phase")
    assert sum(phases.values()) == sum(seconds.values())


@seeded
@given(st.lists(st.sampled_from([*BUCKET_BOUNDS, 1000.0]), max_size=30))
def test_each_bucket_counts_the_observations_up_to_its_bound(durations):
    counts = Counter(durations)
    histogram = Histogram(tuple(counts[bound] for bound in (*BUCKET_BOUNDS, 1000.0)), sum(durations))
    buckets = Scrape.of(Rank(0, step_durations=histogram))("train_step_duration_seconds_bucket", "le")
    assert "1.0" in buckets  # as Prometheus 3 would rewrite it
    assert buckets == {bound: sum(each <= float(bound) for each in durations) for bound in buckets}


def test_unknown_values_are_absent():
    names = Scrape.of(
        Rank(0, process=Process(1, "running"), gpu=samples.gpu(power_watts=None, throttle_reasons=None))
    ).names
    assert "train_gpu_temperature_celsius" in names
    unknown = ("samples_total", "tokens_total", "gpu_power_watts", "gpu_throttle_active", "process_cpu_seconds_total")
    assert names.isdisjoint(f"train_{name}" for name in (*unknown, "process_allowed_cores", "collectives_pending"))


def test_a_group_whose_completions_cannot_be_seen_does_not_claim_to_be_idle():
    assert "train_collective_waiting_seconds" not in Scrape.of(Rank(0, groups=(Group("0", readable=False),))).names


def test_an_old_gpu_reading_is_dropped_but_its_counters_and_fault_stay():
    names = Scrape.of(samples.rank(gpu=samples.gpu(sample_age_seconds=90.0, lost=True))).names
    assert names.isdisjoint({"train_gpu_utilization_ratio", "train_gpu_throttle_active"})
    assert names >= {"train_gpu_throttle_seconds_total", "train_gpu_fault_info", "train_gpu_lost"}


def test_a_scrape_says_which_rank_is_killed_suspended_or_holds_the_gil():
    ranks = [
        samples.ended(samples.rank(0), "failed"),
        samples.rank(1, process=Process(7, "stopped"), heartbeat_age_seconds=30.0),
        samples.rank(2, heartbeat_age_seconds=40.0),
    ]
    scrape = Scrape(samples.snapshot(ranks))
    assert scrape("train_rank_up", "rank") == {"0": 0, "1": 1, "2": 1}
    assert scrape("train_heartbeat_age_seconds", "rank") == {"1": 30, "2": 40}
    states = scrape("train_process_state", "role", "rank", "state")
    assert {key[1:] for key in states if key[0] == "rank"} == {("0", "gone"), ("1", "stopped"), ("2", "running")}
    assert states["loader", "2", "sleeping"] == 4
    assert scrape("train_steps_total", "rank")["0"] == 1200


def test_a_rendezvous_counts_down_like_a_collective():
    scrape = Scrape.of(Rank(0, rendezvous=Rendezvous("init_process_group", age_seconds=50.0, timeout_seconds=600.0)))
    assert scrape("train_collective_waiting_seconds", "op") == {"init_process_group": 50}
    assert scrape("train_collective_timeout_seconds", "op") == {"init_process_group": 600}


def test_the_device_clock_stands_beside_the_host_clock_for_the_ops_that_it_has_timed():
    host, device = samples.histogram(4, 0.5), samples.histogram(1, 0.25)
    scrape = Scrape.of(Rank(0, collectives=(OpTotals("all_reduce", 0, host, device), OpTotals("barrier", 0, host))))
    counts = scrape("train_collective_duration_seconds_count", "op", "clock")
    assert counts == {("all_reduce", "host"): 4, ("all_reduce", "device"): 1, ("barrier", "host"): 4}
    assert len(scrape("train_collective_duration_seconds_bucket", "op", "clock", "le")) == 3 * 4


def test_the_gpus_own_work_comes_with_the_time_that_it_covers_or_not_at_all():
    scrape = Scrape(samples.snapshot([Rank(0, device=DeviceTime(4, 2.0, 1.5, 0.25)), Rank(1)]))
    assert scrape("train_device_compute_seconds_total", "rank") == {"0": 1.5}
    assert scrape("train_device_timed_seconds_total", "rank") == {"0": 2.0}


def test_a_culprit_is_exported_only_when_the_verdict_is_conclusive():
    snapshot, verdict = samples.stalled()
    blamed = Scrape(snapshot, verdict)("train_culprit_info", "rank", "host", "kind", "cause", "where")
    assert blamed == {("1", "gpu-7", "stall", "dataloader", "read_sample (data.py:41)"): 1}
    for other in (replace(verdict, conclusive=False), Verdict()):
        assert not [name for name in Scrape(snapshot, other).names if "culprit" in name or "incident" in name]


def test_a_culprit_that_never_attached_is_exported():
    verdict = Verdict("stall", "rendezvous", (Suspect(1),))
    scrape = Scrape(samples.snapshot([Rank(0, "gpu-7")], world_size=2, absent_ranks=(1,)), verdict)
    assert scrape("train_culprit_info", "rank", "host", "cause") == {("1", "gpu-7", "rendezvous"): 1}


def test_very_many_culprits_are_bounded():
    snapshot = samples.snapshot(Rank(number) for number in range(200))
    assert (
        len(Scrape(snapshot, samples.verdict(snapshot, "stall", "user_code", range(200)))("train_culprit_info", "rank"))
        == 8
    )


def test_ranks_are_not_stalled_when_the_diagnosis_saw_the_whole_job_and_found_no_stall():
    whole = samples.snapshot([samples.waiting(samples.rank(), 500.0)])
    assert Scrape(whole)("train_watcher_ranks", "status")["overdue"] == 1
    assert Scrape(replace(whole, world_size=2))("train_watcher_ranks", "status")["stalled"] == 1


def test_a_watcher_with_no_ranks_yet_claims_no_job():
    assert not [name for name in Scrape(Snapshot("early")).names if name != "train_exporter_build_info"]


@pytest.mark.parametrize("compact", ["off", "on"])
@pytest.mark.parametrize("wrong", [None, {"input": "long"}, {"input": 10**400}])
def test_a_metric_that_cannot_be_read_is_reported_and_spoils_nothing_else(compact, wrong):
    scrape, healthy = Scrape.of(samples.rank(phase_seconds=wrong), compact), Scrape.of(samples.rank(), compact)
    assert healthy.names - scrape.names == {"train_phase_seconds_total"}
    assert scrape("train_exporter_collector_up", "collector")["train_phase_seconds_total"] == 0


@seeded
@given(st.text(st.characters() | st.sampled_from('"\\\n{},\udcff'), min_size=1, max_size=300))
def test_any_text_is_one_label_value(text):
    snapshot = samples.snapshot([Rank(0, text)], job=text)
    verdict = samples.verdict(snapshot, "stall", "user_code", [0], Frame(text, text, 1))
    body, _ = render(snapshot, verdict, accept=PROMETHEUS_2)
    [culprit] = next(each for each in parse_openmetrics(body.decode()) if each.name == "train_culprit_info").samples
    assert set(culprit.labels) == {"train_job", "rank", "host", "kind", "cause", "where"}
    if text.isprintable():
        assert culprit.labels["train_job"] == text[:200]


@pytest.mark.parametrize("accept", [PROMETHEUS_2, PROMETHEUS_3])
def test_openmetrics_has_the_same_samples_as_the_text_format(accept):
    body, content_type = render(*everything(), accept=accept)
    assert content_type.startswith("application/openmetrics-text")
    found = [sample for family in parse_openmetrics(body.decode()) for sample in family.samples]
    assert found == Scrape(*everything()).samples


@pytest.mark.parametrize("accept", ["", "*/*", "text/html", ";;=,", "application/openmetrics-text;version=x.1"])
def test_any_other_caller_gets_the_text_format(accept):
    assert render(*samples.healthy(1), accept=accept)[1] == TEXT


def test_a_running_rank_that_has_taken_no_step_has_no_step_age():
    for steps in (0, 1):
        names = Scrape.of(Rank(0, steps=steps, step_age_seconds=4000.0)).names
        assert ("train_step_age_seconds" in names) == ("train_watcher_step_age_seconds" in names) == bool(steps)
