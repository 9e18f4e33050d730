"""The golden scrape and docs/metrics.md. After changing a metric: python -m tests.support.generated"""

import re
from dataclasses import fields, replace
from pathlib import Path

from tests.support import samples
from train_exporter.model.board_values import BoardValues
from train_exporter.outputs.metrics.catalog import COMPACT_ABOVE_RANKS, LONGEST_LABEL, SECTIONS
from train_exporter.outputs.metrics.exposition import render
from train_exporter.tracking.goodput import CATEGORIES

ROOT = Path(__file__).parents[2]
DEVICE_WORK = "rate(train_device_compute_seconds_total[5m]) / rate(train_device_timed_seconds_total[5m])"
INTRODUCTION = f"""\
# Metrics

<!-- Generated from train_exporter/outputs/metrics/ by `python -m tests.support.generated`. -->

`/metrics` serves every rank of a job on one node, in the Prometheus text format or in OpenMetrics.

- Every series carries `train_job`. A rank's series also carry `rank`, and a watcher's carry `host`.
- None carries `job`, `instance`, `namespace`, `pod` or `container`, which belong to Prometheus.
- An unknown value is absent, never zero. A rank that has ended keeps its final counters and loses its ages.
- Ages are measured on the node with a monotonic clock, so clock skew does not affect them.
- Label values are cut to {LONGEST_LABEL} characters, and control characters in them show as escapes.
- Jobs of more than {COMPACT_ABOVE_RANKS:,} ranks export only the metrics marked as compact, with which every alert
  works. `--compact on` or `off` overrides that. [Scale](scale.md) has the series counts.
- GPU readings older than a minute are left out, since NVML can hang.
- The GPU's clock may time only a sample of steps. Take counts and rates of ops from `clock="host"`, and only means
  and quantiles from `clock="device"`.
- To keep a rank to about 120 series, collectives get buckets only as far as there is room: the device's clock first,
  and the common ops first. With five kinds of op on both clocks there is none. Counts and sums always stay.

| To see | Query |
|---|---|
| Steps a second | `min by (train_job) (rate(train_steps_total[5m]))` |
| Share of time spent waiting for input | `rate(train_phase_seconds_total{{phase="input"}}[5m])` |
| The slowest rank on gloo | `bottomk by (train_job) (1, rate(train_phase_seconds_total{{phase="peers"}}[5m]))` |
| Each GPU's own work, as a share of a step | `{DEVICE_WORK}` |
| Collectives a second | `rate(train_collective_duration_seconds_count{{clock="host"}}[5m])` |
| Ranks that are gone | `train_rank_up == 0` |
| Ranks that are suspended or hold the GIL | `train_heartbeat_age_seconds > 5` |
| Share of a timeout used | `train_collective_waiting_seconds / train_collective_timeout_seconds` |
"""


def everything():
    """A snapshot and verdict for which every metric has a series."""
    snapshot, verdict = samples.stalled(world_size=2)
    victim, culprit = snapshot.ranks
    victim = replace(victim, **{value.name: 1 for value in fields(BoardValues) if getattr(victim, value.name) is None})
    broken = samples.gpu(1, xids={"79": 1}, ecc_errors={"uncorrected": 2}, remapped_rows={"pending": 1}, fault="Xid 79")
    ranks = (victim, replace(culprit, gpu=broken, probe_errors={"compile": 1}))
    node = samples.node(collector_up={"boards": True, "stacks": False}, collector_errors={"stacks": 3})
    node = replace(node, goodput_seconds=dict.fromkeys(CATEGORIES, 10.0), otlp_dropped={"traces": 512})
    return replace(snapshot, ranks=ranks, nodes=(node,)), replace(verdict, cost_ratio=1.0)


def golden_scrape():
    text = render(*everything())[0].decode()
    return re.sub(r'([{,](?:version|python))="[^"]*"', r'\1="x"', text)


def reference():
    lines = [INTRODUCTION]
    for title, metrics in SECTIONS.items():
        lines += [f"## {title}", "", "| Metric | Type | Labels | Compact | Meaning |", "|---|---|---|---|---|"]
        for metric in metrics:
            labels = ", ".join(f"`{label}`" for label in metric.all_labels[1:])
            compact = "" if metric.compact == "no" else metric.compact
            lines.append(f"| `{metric.name}` | {metric.type} | {labels} | {compact} | {metric.help} |")
        lines.append("")
    return "\n".join(lines)


FILES = {"tests/fixtures/golden.prom": golden_scrape, "docs/metrics.md": reference}

if __name__ == "__main__":
    for name, make in FILES.items():
        (ROOT / name).write_text(make())
