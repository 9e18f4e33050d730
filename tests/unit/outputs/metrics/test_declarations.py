"""The scrape and its reference follow from the declarations, and keep Prometheus' conventions."""

import pytest

from tests.support.generated import FILES, ROOT, everything
from train_exporter.outputs.metrics.catalog import METRICS, collect


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == FILES[name](), "run python -m tests.support.generated, and review the diff"


def test_the_golden_scrape_has_every_metric_once():
    assert [metric.name for metric, _ in collect(*everything())] == [metric.name for metric in METRICS]


def test_no_label_is_one_that_prometheus_sets():
    ours = {label for metric in METRICS for label in metric.all_labels}
    assert ours.isdisjoint({"job", "instance", "namespace", "pod", "container", "endpoint", "le", "pid"})
