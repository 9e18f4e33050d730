"""Real jobs that lose known amounts of time. The programs time each injected delay themselves."""

import re

import psutil
import pytest

from train_exporter.tracking.goodput import CATEGORIES

DELAYS = """
    import psutil
    born = psutil.Process().create_time() - psutil.boot_time()
    lost = dict.fromkeys(("input", "stragglers", "checkpoint", "compile", "stall"), 0.0)

    def lose(category, seconds):
        began = time.monotonic()
        time.sleep(seconds)
        lost[category] += time.monotonic() - began

    class SlowToSave:
        def __reduce__(self):
            lose("checkpoint", 2.5)
            return int, ()

    def slow_backend(graph, inputs):
        time.sleep(1.5)
        return graph

    def read(index):
        if rank == 1 and 10 <= index < 25:
            lose("input", 0.2)

    rank = join()
    train_step = trainer(0.1)
    compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
    dist.barrier()
    started = time.clock_gettime(time.CLOCK_BOOTTIME)
    for step, batch in enumerate(DataLoader(Samples(80, read))):
        if rank == 0 and 30 <= step < 45:
            lose("stragglers", 0.2)
        if rank == 0 and step == 50:
            torch.save(SlowToSave(), "checkpoint.pt")
        if rank == 1 and step == 55:
            began = time.monotonic()
            compiled(torch.ones(1))
            lost["compile"] += time.monotonic() - began
        if rank == 1 and step == 70:
            lose("stall", 9)
        train_step(batch)
    report("truth", {"born": born, "started": started, "ended": time.clock_gettime(time.CLOCK_BOOTTIME), **lost})
    dist.destroy_process_group()
    os._exit(0)
"""


def goodput(metrics):
    return {sample.labels["category"]: sample.value for sample in metrics.select("train_goodput_seconds_total")}


def test_each_category_is_within_3_points_of_the_truth(launch):
    job = launch(DELAYS, stall_after=4)
    job.steps_reach(1)
    readings = []
    job.until(lambda: readings.append(goodput(job.metrics())) or job.process.poll() is not None, 180)
    measured = goodput(job.finish())

    reports = [job.report("truth", rank) for rank in (0, 1)]
    born = min(report["born"] for report in reports)
    wall = max(report["ended"] for report in reports) - born
    truth = {name: sum(report.get(name, 0.0) for report in reports) for name in CATEGORIES}
    truth["startup"] = reports[0]["started"] - born
    truth["productive"] = wall - sum(truth.values())
    points = {name: 100 * (measured[name] / sum(measured.values()) - truth[name] / wall) for name in CATEGORIES}
    print(f"wall {wall:.1f} s;", {name: f"{truth[name] / wall:.1%} {points[name]:+.1f}" for name in CATEGORIES})
    assert sum(measured.values()) == pytest.approx(wall, rel=0.03)
    assert max(map(abs, points.values())) <= 3, points
    for name in CATEGORIES:
        series = [reading[name] for reading in readings if name in reading]
        assert series == sorted(series)
    assert re.search(r"Goodput: \d+% of .* went to productive steps\.\n.*The rest: .*stalls \d+%", job.log)
    assert "Fix what stalled" in job.log


def test_the_account_carries_across_a_restart(launch):
    job = launch(
        """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        train_step = trainer(0.1)
        for _ in range(20):
            train_step()
        report(f"trained{attempt}", os.getpid())
        wait_until_told(f"end{attempt}")
        os._exit(1 if attempt == "0" else 0)
        """,
        ranks=1,
        launcher=["--max-restarts", "1"],
    )
    born = psutil.Process(job.report("trained0")).create_time()
    first = goodput(job.metrics_when(lambda metrics: goodput(metrics).get("productive", 0) > 1.5))
    job.tell("end0")
    reborn = psutil.Process(job.report("trained1")).create_time()
    job.tell("end1")
    last = goodput(job.finish())
    assert (first["restart"], last["startup"]) == (0, pytest.approx(first["startup"], abs=0.5))
    assert last["productive"] > first["productive"] + 1.5
    assert last["restart"] > 0.5
    assert sum(last.values()) > reborn - born + 2


def test_a_busy_pause_that_ends_by_itself_is_no_stall_and_unseen_input_is_absent(launch):
    source = """
        train_step = trainer(0.05)
        for step in range(40):
            while step == 20 and not told("go"):
                sum(range(1_000_000))
            train_step()
    """
    job = launch(source, ranks=0, stall_after=3)
    job.incident()
    job.tell("go")
    metrics = job.finish()
    assert (goodput(metrics)["stall"], goodput(metrics)["productive"] > 4) == (0, True)
    assert "input" not in goodput(metrics)
    assert metrics.value("train_phase_seconds_total", phase="input") is None
    assert "Waits for input are unknown" in job.log
