"""The rules agree with the metrics and the docs."""

import re
import subprocess
from typing import get_args

import promql_parser
import pytest

from tests.alerts.stories import ALERT_RULES, RULES
from tests.support.monitoring import ALERTS
from train_exporter.model.verdict import Cause
from train_exporter.outputs.metrics.catalog import METRICS
from train_exporter.outputs.metrics.gpus import SLOWDOWNS
from train_exporter.outputs.metrics.watcher import STATUSES

ROOT = ALERTS.parent
OF_PROMETHEUS = {"ALERTS": {"alertname", "alertstate"}, "prometheus_rule_group_iterations_missed_total": {"rule_group"}}
OF_TARGETS = {"namespace", "instance"}
NAME = r"\btrain_(?!job\b(?!:))[a-z_:]+"


def parts(expression):
    found = []
    promql_parser.walk(promql_parser.parse(expression), pre_visit=found.append)
    return found


def selectors(expression):
    found = (getattr(part, "vector_selector", part) for part in parts(expression))
    return [part for part in found if isinstance(part, promql_parser.VectorSelector)]


def labels_by_series():
    """A recorded series can have only labels of the series that it is made from."""
    known = {metric.name: set(metric.all_labels) for metric in METRICS if metric.compact != "no"} | OF_PROMETHEUS
    for rule in RULES:
        if "record" in rule:
            sources = [each.name for each in selectors(rule["expr"]) if each.name != rule["record"]]
            known[rule["record"]] = set().union(*(known.get(name, ()) for name in sources))
    return {name: labels | OF_TARGETS for name, labels in known.items()}


KNOWN = labels_by_series()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.get("alert") or rule["record"])
def test_a_rule_uses_only_metrics_and_labels_that_compact_mode_exports(rule):
    available = set()
    for selector in selectors(rule["expr"]):
        assert {matcher.name for matcher in selector.matchers.matchers} <= KNOWN[selector.name]
        available |= KNOWN[selector.name]
    grouped = re.findall(r"\b(?:by|on) \(([^)]*)\)", rule["expr"])
    assert available
    assert {label for labels in grouped for label in labels.split(", ")} <= available

    template = rule.get("annotations", {}).get("description", "")
    for name in re.findall(NAME, template):
        available |= KNOWN[name]
    assert set(re.findall(r'(?:\.Labels\.|\$labels\.|[lL]abel ")(\w+)', template)) <= available


def test_the_rules_match_only_statuses_and_reasons_that_exist():
    matchers = [matcher for rule in RULES for each in selectors(rule["expr"]) for matcher in each.matchers.matchers]
    for label, values in {"status": STATUSES, "reason": SLOWDOWNS}.items():
        assert {text for each in matchers if each.name == label for text in each.value.split("|")} == set(values)


def test_the_rules_avoid_what_changed_in_prometheus_3():
    for rule in RULES:
        assert not any(isinstance(part, promql_parser.SubqueryExpr) for part in parts(rule["expr"]))
        assert not re.search(r"\b(le|count_over_time|holt_winters)\b", rule["expr"])


@pytest.mark.parametrize(
    "command", [["promtool", "check", "config", "prometheus.yml"], ["amtool", "check-config", "alertmanager.yml"]]
)
def test_the_example_configuration_is_valid(command):
    result = subprocess.run(command, cwd=ALERTS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_and_each_cause_has_a_runbook_and_nothing_else_has():
    pages = {path.stem for path in (ROOT / "docs/runbooks").glob("*.md")}
    assert pages == {*ALERT_RULES, *get_args(Cause)} - {"none"}
    for name, rule in ALERT_RULES.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbooks/{name}.md"
        assert f"runbooks/{name}.md" in (ROOT / "docs/alerts.md").read_text()


def test_the_docs_name_only_metrics_and_pages_that_exist():
    exported = {metric.name for metric in METRICS} | set(KNOWN) | {"train_exporter"}
    for path in [*(ROOT / "docs/runbooks").glob("*.md"), ROOT / "docs/alerts.md", ROOT / "docs/scale.md"]:
        text = path.read_text()
        assert {re.sub("_(sum|count|bucket)$", "", name) for name in re.findall(NAME, text)} <= exported, path
        assert all((path.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text)), path
