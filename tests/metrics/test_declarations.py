"""The scrape and its reference follow from the declarations, and keep Prometheus' conventions."""

import subprocess

import pytest

from tests.metrics.generated import FILES, ROOT, everything
from train_exporter.outputs.metrics.catalog import METRICS, collect
from train_exporter.outputs.metrics.exposition import render


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == FILES[name](), "run python -m tests.metrics.generated, and review the diff"


def test_the_golden_scrape_has_every_metric_once():
    assert [metric.name for metric, _ in collect(*everything())] == [metric.name for metric in METRICS]


@pytest.mark.parametrize("compact", ["off", "on"])
def test_promtool_finds_no_fault(compact):
    body, _ = render(*everything(), compact)
    result = subprocess.run(["promtool", "check", "metrics"], input=body, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


def test_no_label_is_one_that_prometheus_sets():
    ours = {label for metric in METRICS for label in metric.all_labels}
    assert ours.isdisjoint({"job", "instance", "namespace", "pod", "container", "endpoint", "le", "pid"})
