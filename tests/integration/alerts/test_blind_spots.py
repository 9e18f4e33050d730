"""Warnings that the monitoring itself is at fault."""

from dataclasses import replace

from tests.integration.alerts.stories import B, expected_alert, moving, run_promtool, swap, tell, watcher
from tests.support.samples import node

FAILING = "TrainingCollectorFailing"
UNWATCHED = "Job llama-ft is not fully watched."


def nvml_fails_between(start, end):
    def story(now):
        snapshot, verdict = watcher(B)
        broken = replace(snapshot, nodes=(node("gpu-8", collector_up={"gpus": False, "boards": True}),))
        return moving() | ({"b": (broken, verdict)} if start <= now <= end else {})

    return story


def test_a_collector_that_keeps_failing_warns(tmp_path):
    says = [(FAILING, 660, f"gpu-8: collector gpus fails. {UNWATCHED}")]
    tell(tmp_path, nvml_fails_between(60, 900), 690, {FAILING: (660, None)}, says)


def test_a_collector_that_recovers_is_quiet(tmp_path):
    tell(tmp_path, nvml_fails_between(60, 300), 900)


def test_a_probe_that_has_failed_warns(tmp_path):
    served = moving() | {"b": watcher(swap(B, replace(B[1], probe_errors={"steps": 0, "collectives": 1})))}
    says = [(FAILING, 600, f"rank 5: probe collectives has failed. {UNWATCHED}")]
    tell(tmp_path, lambda now: served, 630, {FAILING: (600, None)}, says)


def test_skipped_evaluations_warn_only_for_our_own_rules(tmp_path):
    missed = 'prometheus_rule_group_iterations_missed_total{{instance="{}",rule_group="/rules/a.yml;{}"}}'
    text = "Prometheus ours keeps skipping evaluations of the training rules, so pages come late."
    late = expected_alert("TrainingAlertsLate", {"instance": "ours"}, text)
    test = {
        "input_series": [
            {"series": missed.format("ours", "train-exporter.jobs"), "values": "0+1x50"},
            {"series": missed.format("other", "node-exporter"), "values": "0+1x50"},
        ],
        "alert_rule_test": [
            {"alertname": "TrainingAlertsLate", "eval_time": "600s", "exp_alerts": []},
            {"alertname": "TrainingAlertsLate", "eval_time": "615s", "exp_alerts": [late]},
        ],
    }
    run_promtool(tmp_path, test)
