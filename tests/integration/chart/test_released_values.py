"""The chart keeps the values and pod labels of every release. tests/unit/test_released.py has the other names."""

import json
import re
from functools import reduce

import yaml

from tests.support.kubernetes import CHART, render
from tests.support.released import each_release


@each_release("chart_values")
def test_the_chart_takes_its_values_and_keeps_their_defaults(chart_values):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert {name: reduce(dict.get, name.split("."), defaults) for name in chart_values} == chart_values
    given = [f"--set-json={name}={json.dumps(value)}" for name, value in chart_values.items()]
    assert render({}, *given) == render()


@each_release("pod_labels_and_annotations")
def test_the_pod_monitor_reads_its_labels_and_annotations(pod_labels_and_annotations):
    (monitor,) = render()["PodMonitor"]
    relabelings = monitor["spec"]["podMetricsEndpoints"][0]["relabelings"]
    sources = {label for rule in relabelings for label in rule.get("sourceLabels", ())}
    for name in pod_labels_and_annotations:
        annotation = "__meta_kubernetes_pod_annotation_" + re.sub(r"\W", "_", name)
        assert name in monitor["spec"]["selector"]["matchLabels"] or annotation in sources
