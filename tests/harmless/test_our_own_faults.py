"""Whatever goes wrong around us, training ends with the same weights and exit status as without us."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest

from tests.support.jobs import PROGRAMS, Job

pytestmark = pytest.mark.xdist_group("hardships")

# `before` runs once, and `midway` between two halves of training. The test acts while the rank waits there.
TRAINING = """
import hashlib
{before}
def train(rank):
    step = trainer()
    for number, batch in enumerate(DataLoader(Samples(60), num_workers={workers}, multiprocessing_context={context})):
        step(batch)
        if number == 29:
            report("midway", os.getpid())
            {midway}
            wait_until_told("go on")
    report("weights", hashlib.sha256(step.model.module.weight.detach().numpy().tobytes()).hexdigest())
if __name__ == "__main__":
    fork_ranks(train, 1)
"""


def training(before="", midway="", context=None):
    return TRAINING.format(before=before, midway=midway, workers=int(context is not None), context=repr(context))


@pytest.fixture(scope="module")
def ends_well(tmp_path_factory):
    reference = Job(tmp_path_factory.mktemp("without"), training(), ranks=0, attach=None)
    try:
        reference.tell("go on")
        assert reference.wait() == 0
    finally:
        reference.close()

    def check(job):
        job.tell("go on")
        assert job.wait() == 0, job.log
        assert job.report("weights") == reference.report("weights")
        assert not job.incidents(), job.log

    return check


def halfway(job):
    return job.steps_reach(30, ranks=1)


def in_own_mounts(script):
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_a_busy_port_is_reported_once_and_taken_when_it_is_free(launch, ends_well):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        job = launch(training(), ranks=0, port=squatter.getsockname()[1])
        job.until(lambda: "cannot serve on 127.0.0.1" in job.log)
    assert halfway(job).value("train_exporter_collector_errors_total", collector="listen") >= 1
    ends_well(job)
    assert job.log.count("cannot serve") == 1


def test_a_watcher_that_is_killed_is_replaced_and_one_that_is_suspended_holds_nothing_up(launch, ends_well):
    job = launch(training(context="fork"), ranks=0)
    halfway(job)
    job.watcher().kill()
    metrics = job.metrics_when(lambda metrics: metrics.value("train_exporter_probe_errors_total", probe="watcher"))
    assert metrics.value("train_steps_total") == 30
    assert job.log.count("the watcher has gone") == 1
    job.watcher().suspend()
    ends_well(job)


def test_a_torch_that_lacks_what_one_probe_needs_loses_only_that_probe(launch, ends_well):
    before = "import train_exporter\ndel torch.autograd.graph._engine_run_backward\ntrain_exporter.start()"
    job = launch(training(before), ranks=0, attach=None)
    assert halfway(job).value("train_collective_duration_seconds_count", op="all_reduce") >= 29
    ends_well(job)
    assert job.log.count("train-exporter: backward") == 1


def test_a_full_dev_shm_changes_nothing(launch, ends_well):
    fill = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
    job = launch(training(), ranks=0, prefix=in_own_mounts(fill))
    assert halfway(job).value("train_node_shm_free_bytes") == 0
    ends_well(job)


def test_a_full_disk_loses_no_verdict(launch, ends_well):
    fill = "mkdir full && mount -t tmpfs -o size=4k none full && head -c 4096 /dev/zero > full/full"
    job = launch(training(), ranks=0, prefix=in_own_mounts(fill), incident_dir="full", stall_after=2)
    job.until(lambda: "Stalled for" in job.log and "No space left" in job.log)
    ends_well(job)


@pytest.mark.parametrize(
    "hardship",
    [
        {"before": "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))"},
        {"before": "os.close(2)"},
        {"context": "spawn"},
        {"before": "import train_exporter as t", "midway": "[(t.stop(), t.start()) for _ in range(50)]"},
    ],
    ids=["few descriptors", "closed stderr", "spawned workers", "start and stop in a loop"],
)
def test_a_hardship_changes_nothing(launch, ends_well, hardship):
    ends_well(launch(training(**hardship), ranks=0))


def test_thousands_of_process_groups_stay_a_few_series(launch, ends_well):
    before = """
def make_groups():
    for number in range(2000):
        dist.all_reduce(torch.ones(1), group=(group := dist.new_group()))
        if number % 20:
            dist.destroy_process_group(group)
    report("made")"""
    job = launch(training(before, "make_groups()"), ranks=0)
    job.report("made")
    metrics = halfway(job)
    assert metrics.value("train_collective_duration_seconds_count", op="all_reduce") == 2030
    assert len(metrics.samples) < 200
    assert not metrics.select("train_exporter_probe_errors_total")
    ends_well(job)


def test_a_wall_clock_that_jumps_changes_no_age(launch, ends_well, tmp_path):
    clock, library = tmp_path / "clock", tmp_path / "clock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, PROGRAMS.parent / "support/jumping_clock.c"], check=True)
    job = launch(training(), ranks=0, env={"LD_PRELOAD": str(library), "CLOCK_FILE": str(clock)}, stall_after=600)
    halfway(job)
    for seconds in (2 * 86400, -2 * 86400):
        clock.write_text(str(seconds))
        began = job.metrics().value("train_phase_seconds_total")
        metrics = job.metrics_when(lambda m, began=began: m.value("train_phase_seconds_total") > began + 2.5)
        assert json.loads(job.get("/snapshot"))["snapshot"]["taken_at"] - time.time() == pytest.approx(seconds, abs=60)
        assert 0 < metrics.value("train_progress_age_seconds") < 600
    clock.unlink()
    ends_well(job)


def test_a_job_that_is_suspended_and_resumed_with_its_watcher_is_no_stall(launch, ends_well):
    job = launch(training(), ranks=0, stall_after=7)
    halfway(job)
    processes, began = job.processes(), time.monotonic()
    for process in processes:
        process.suspend()
    job.until(lambda: time.monotonic() > began + 9)  # the pause is what is being tested
    for process in processes:
        process.resume()
    job.metrics_when(lambda metrics: metrics.value("train_progress_age_seconds") < 7)
    ends_well(job)


def test_a_notebook_that_trains_twice_and_idles_between_is_no_stall(launch):
    source = """
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        cell = "step = trainer()\\nfor _ in range(5): step()"
        shell.run_cell("from kit import *; import train_exporter; train_exporter.start()")
        shell.run_cell(cell), shell.run_cell("1 / 0")
        wait_until_told("go on")
        shell.run_cell(cell)
    """
    job = launch(source, ranks=0, attach=None, stall_after=2, env={"IPYTHONDIR": "ipython"})
    began = job.steps_reach(5, ranks=1).value("train_phase_seconds_total")
    job.metrics_when(lambda metrics: metrics.value("train_phase_seconds_total") > began + 5)
    job.tell("go on")
    metrics = job.finish()
    assert (metrics.value("train_steps_total"), metrics.value("train_rank_state", state="finished")) == (10, 1)
    assert not job.incidents(), job.log


def test_metrics_answer_and_tell_while_ranks_hold_the_gil_are_suspended_or_dead(launch):
    source = """
        import ctypes
        def train(rank):
            trainer()()
            report("pid", os.getpid())
            ctypes.PyDLL(None).sleep(3600) if rank == 0 else time.sleep(3600)
        fork_ranks(train, 4)
    """
    job = launch(source, ranks=0)
    pids = [job.report("pid", rank) for rank in range(4)]
    os.kill(pids[1], signal.SIGSTOP)
    os.kill(pids[2], signal.SIGKILL)
    metrics = job.metrics_when(
        lambda m: m.value("train_heartbeat_age_seconds", rank=0) > 3 and m.value("train_process_state", state="stopped")
    )
    assert metrics.by_rank("train_process_state", state="stopped") == {1: 1}
    assert metrics.by_rank("train_rank_up") == {0: 1, 1: 1, 2: 0, 3: 1}
    assert metrics.by_rank("train_rank_state", state="failed") == {2: 1}
    assert metrics.value("train_heartbeat_age_seconds", rank=3) < 2
    assert metrics.value("train_process_resident_memory_bytes", rank=3, role="rank") > 10_000_000
    assert "train_steps_total" in job.get("/metrics", timeout=1)
