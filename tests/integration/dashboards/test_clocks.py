"""The panels that read the GPU's clock, through our real metrics and a real Prometheus."""

import json
import subprocess
import time

import pytest

from tests.support import samples
from tests.support.dashboards import Viewer
from tests.support.monitoring import prometheus
from train_exporter.model.snapshot import DeviceTime, OpTotals, Rank
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.metrics.catalog import collect
from train_exporter.outputs.metrics.model import Buckets

pytestmark = pytest.mark.xdist_group("clocks")

WORLD_SIZE, SLOW, UNTIMED = 12, 7, 11
STEP, END = 30, 150


def rank_at(number, seconds):
    """Each rank times another share of its steps, and the slow one the fewest. No barrier is timed after start-up."""
    steps = 10 * seconds
    timed = 0 if number == UNTIMED else steps // (10 if number == SLOW else 1 + number % 3)
    work = 0.09 if number == SLOW else 0.06
    ops = (
        OpTotals("all_reduce", 0, samples.histogram(steps, 0.5), samples.histogram(timed, 0.01)),
        OpTotals("barrier", 0, samples.histogram(seconds, 0.25), samples.histogram(1, 9.0)),
    )
    device = DeviceTime(timed, timed * 0.1, timed * work, timed * (0.1 - work)) if timed else None
    return Rank(number, "gpu-0", steps=steps, collectives=ops, device=device)


def scrape_at(seconds):
    snapshot = samples.snapshot(rank_at(number, seconds + STEP) for number in range(WORLD_SIZE))
    for metric, points in collect(snapshot, Verdict()):
        for point in points:
            if isinstance(point.value, Buckets):
                yield f"{metric.name}_sum", point.labels, point.value.total
                yield f"{metric.name}_count", point.labels, point.value.cumulative[-1]
            else:
                yield metric.name, point.labels, point.value


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("clocks"), int(time.time()) - 3600
    with (folder / "history.txt").open("w") as history:
        for seconds in range(0, END + 1, STEP):
            for name, labels, value in scrape_at(seconds):
                text = ",".join(f"{label}={json.dumps(text)}" for label, text in labels.items())
                history.write(f"{name}{{{text}}} {float(value)} {start + seconds}\n")
        history.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.txt", "prometheus-data"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with prometheus(folder, [], speedup=1) as server:
        yield lambda rank=0: Viewer(server, start, start + END, STEP, {"rank": str(rank)})


def means(view, title):
    return pytest.approx({(labels["op"], labels["clock"]): values[-1] for labels, values in view.series(title)})


def test_an_ops_time_is_the_gpus_where_a_rank_has_it_and_else_the_hosts(view):
    on_device, on_host, barrier = {("all_reduce", "device"): 0.01}, {("all_reduce", "host"): 0.5}, ("barrier", "host")
    assert means(view(), "rank/Collective time") == {**on_device, barrier: 0.25}
    assert means(view(UNTIMED), "rank/Collective time") == {**on_host, barrier: 0.25}
    assert means(view(), "job/Collective time") == {**on_device, **on_host, barrier: 0.25}


def test_a_slow_gpu_stands_out_however_few_of_its_steps_are_timed(view):
    work = view().latest("job/Own work on the GPU", "rank")
    assert (work.pop(str(SLOW)), list(work.values())) == (pytest.approx(0.9), pytest.approx([0.6] * 4))
    for title in ("job/Own work on the GPU", "rank/Own work on the GPU"):
        [(_, median)] = view().series(title, 1)
        assert median[-1] == pytest.approx(0.6)
    assert view(SLOW).latest("rank/Own work on the GPU", "rank") == {str(SLOW): pytest.approx(0.9)}
    assert view(UNTIMED).series("rank/Own work on the GPU") == []
