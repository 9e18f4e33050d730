"""When something of ours breaks, it says so once, shows in a metric, and training goes on."""

import os
import signal
import socket

import pytest

UNTIL_TOLD = """
step = trainer(0.01)
for number in itertools.count():
    step()
    if number == 20:
        report("training")
    if number > 20 and told("end"):
        break
"""


def ends_well(job):
    job.tell("end")
    assert job.wait() == 0, job.log
    assert not job.incidents()


def test_a_busy_port_is_reported_once_and_taken_when_it_is_free(launch):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        job = launch(UNTIL_TOLD, ranks=0, port=squatter.getsockname()[1])
        job.report("training")
        job.until(lambda: "cannot serve on 127.0.0.1" in job.log)
    assert job.steps_reach(20, ranks=1).value("train_exporter_collector_errors_total", collector="listen") >= 1
    ends_well(job)
    assert job.log.count("cannot serve") == 1


def test_a_watcher_that_is_killed_or_suspended_costs_no_step(launch):
    job = launch(UNTIL_TOLD, ranks=0)
    steps = job.steps_reach(20, ranks=1).value("train_steps_total")
    job.watcher().kill()
    metrics = job.metrics_when(lambda metrics: metrics.value("train_exporter_probe_errors_total", probe="watcher"))
    assert metrics.value("train_steps_total") > steps
    assert job.log.count("the watcher has gone") == 1
    job.watcher().suspend()
    ends_well(job)


def test_a_torch_that_lacks_what_one_probe_needs_loses_only_that_probe(launch):
    source = "import train_exporter\ndel torch.autograd.graph._engine_run_backward\ntrain_exporter.start()\n"
    job = launch(source + "next(iter(DataLoader(Samples())))" + UNTIL_TOLD, ranks=0, attach=None)
    assert job.steps_reach(20, ranks=1).value("train_exporter_probe_errors_total", probe="backward") == 1
    ends_well(job)
    assert job.log.count("train-exporter: backward") == 1


def test_a_full_dev_shm_changes_nothing(launch):
    script = 'mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full && exec "$@"'
    job = launch(UNTIL_TOLD, ranks=0, prefix=["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"])
    assert job.steps_reach(20, ranks=1).value("train_node_shm_free_bytes") == 0
    ends_well(job)


@pytest.mark.parametrize(
    "hardship",
    [
        "import resource\ntrainer()\nlowest_free = os.open(os.devnull, os.O_RDONLY)\nos.close(lowest_free)\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 2, lowest_free + 2))",
        "os.close(2)",
    ],
    ids=["few descriptors", "closed stderr"],
)
def test_a_cramped_process_still_trains(launch, hardship):
    job = launch(hardship + UNTIL_TOLD, ranks=0)
    job.report("training")
    ends_well(job)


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
