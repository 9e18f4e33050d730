"""The panels of a job that diverges or runs out, through our real metrics and a real Prometheus."""

import json
import math
import subprocess
import time

import pytest

from tests.support import samples
from tests.support.dashboards import Viewer
from tests.support.monitoring import prometheus
from train_exporter.model.snapshot import Checkpoint
from train_exporter.outputs.metrics.catalog import collect

pytestmark = pytest.mark.xdist_group("at risk")

STEP, END = 30, 90
# Of ranks 0-3 at each scrape. Rank 0 is a pipeline stage with no loss.
LOSSES = [(None, -1.0, 2.0, 5.0), (None, math.nan, 2.0, 4.0), (None, math.nan, math.inf, 3.0), (None, *[-math.inf] * 3)]


def node_at(node, seconds):
    """Rank 1 diverges on the first node, and rank 3 leaks on the second."""
    ranks = [
        samples.rank(
            number,
            f"gpu-{node}",
            loss=(loss := LOSSES[seconds // STEP][number]),
            grad_norm=loss and abs(loss),
            steps_skipped=seconds or None,
            checkpoints=(Checkpoint(1000, 600.0 + seconds),) if number == 0 else (),
        )
        for number in (2 * node, 2 * node + 1)
    ]
    snapshot = samples.snapshot(ranks, world_size=4)
    if node:
        return snapshot, samples.verdict(snapshot, "near_limit", "memory", [3], remaining_seconds=900.0 - seconds)
    return snapshot, samples.verdict(snapshot, *(("diverged", "not_finite", [1]) if seconds else ()))


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("at-risk"), int(time.time()) - 3600
    with (folder / "history.txt").open("w") as history:
        for seconds in range(0, END + 1, STEP):
            for node in range(2):
                for metric, points in collect(*node_at(node, seconds)):
                    for point in points if metric.type != "histogram" else ():
                        labels = point.labels | {"instance": f"gpu-{node}:10520"}
                        text = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
                        history.write(f"{metric.name}{{{text}}} {float(point.value)} {start + seconds}\n")
        history.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.txt", "prometheus-data"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with prometheus(folder, [], speedup=1) as server:
        yield Viewer(server, start, start + END, STEP, {})


def line(view, title, index=0):
    [(_, values)] = view.series(title, index)
    return values


def test_a_loss_that_is_not_finite_is_counted_and_spoils_no_line(view):
    assert (line(view, "job/Loss"), line(view, "job/Loss", 1)) == ([2, 3, 3], [5, 4, 3])
    assert line(view, "job/Ranks with no finite loss") == [0, 1, 2, 3]
    assert line(view, "job/Gradient norm") == [5, 4, 3]
    assert line(view, "job/Skipped updates") == [30, 60, 90]


def test_no_rank_of_a_diverged_job_is_shown_as_running(view):
    assert view.states("job/State", "train_job") == {samples.JOB: "Diverged"}
    assert view.latest("job/Verdict", "rank").keys() == {"1"}
    states = view.states("job/Ranks over time", "rank")
    assert states == {"0": "Job diverged", "1": "Blamed", "2": "Job diverged", "3": "Blamed"}


def test_the_job_and_the_fleet_show_the_last_checkpoint_and_the_time_left(view):
    assert line(view, "job/Checkpoint age") == [600, 630, 660, 690]
    assert view.latest("job/Time left", "cause") == {"memory": 810}
    assert (line(view, "fleet/Jobs", 6), line(view, "fleet/Jobs", 7)) == ([690], [810])
