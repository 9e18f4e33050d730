"""The watcher of a real job, under signals and under limits on descriptors and address space."""

import os
import resource
import signal
import time

import psutil
import pytest

from tests.integration.outputs.otlp.collector import Collector
from tests.support.waiting import wait_for

TRAINS_UNTIL_TOLD = """
    step = trainer(0.02)
    while not told("end"):
        step()
"""


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def steps_go_on(job):
    return job.steps_reach(job.steps_reach(1, ranks=1).value("train_steps_total") + 60, ranks=1)


def test_no_warning_signal_ends_the_watcher_and_sigterm_does_once_the_job_is_over(launch):
    job = launch(TRAINS_UNTIL_TOLD, ranks=0)
    job.steps_reach(1, ranks=1)
    watcher = job.watcher()
    fatal = {
        signal.SIGKILL,
        signal.SIGSTOP,
        signal.SIGTERM,
        signal.SIGSEGV,
        signal.SIGBUS,
        signal.SIGFPE,
        signal.SIGILL,
    }
    for number in signal.valid_signals() - fatal:
        watcher.send_signal(number)
    steps_go_on(job)
    assert job.watcher() == watcher
    job.tell("end")
    job.finish()
    ended_at = time.monotonic()
    job.metrics_when(lambda _: time.monotonic() > ended_at + 1.5)  # until then, a SIGTERM may be meant for the job
    watcher.terminate()
    wait_for(lambda: gone(watcher), 15)


def test_a_watcher_that_is_terminated_with_its_job_serves_the_end_and_then_leaves(launch):
    job = launch(TRAINS_UNTIL_TOLD, ranks=0)
    steps_go_on(job)
    watcher = job.watcher()
    watcher.terminate()
    os.killpg(job.process.pid, signal.SIGTERM)
    job.metrics_when(lambda metrics: metrics.value("train_rank_state", state="cancelled"), 20)
    wait_for(lambda: gone(watcher), 15)


@pytest.mark.parametrize("spare", [0, 1], ids=["for the connection", "for the board"])
def test_a_watcher_with_no_descriptor_neither_spins_nor_loses_a_rank_and_then_recovers(launch, spare):
    source = """
        def train(rank):
            step = trainer(0.02)
            while True:
                step()
        import train_exporter
        def start(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT=os.environ["KIT_PORT"])
            wait_until_told(f"start {rank}")
            train_exporter.start()
            report("started")
            train(rank)
        import torch._dynamo
        for rank in range(2):
            mp.get_context("fork").Process(target=start, args=(rank,)).start()
    """
    job = launch(source, ranks=0, attach=None)
    job.tell("start 0")
    job.steps_reach(1, ranks=1)
    watcher = job.watcher()
    usual = watcher.rlimit(resource.RLIMIT_NOFILE)
    wait_for(lambda: all(link.status == psutil.CONN_LISTEN for link in watcher.net_connections()))
    in_use = {int(name) for name in os.listdir(f"/proc/{watcher.pid}/fd")}
    watcher.rlimit(resource.RLIMIT_NOFILE, (sorted(set(range(200)) - in_use)[spare], usual[1]))
    job.tell("start 1")
    job.report("started", rank=1)
    cpu_seconds = sum(watcher.cpu_times()[:2])
    time.sleep(2.5)  # the shortage is what is being tested
    assert sum(watcher.cpu_times()[:2]) - cpu_seconds < 0.5
    watcher.rlimit(resource.RLIMIT_NOFILE, usual)
    metrics = job.metrics_when(
        lambda m: (
            m.by_rank("train_rank_up") == {0: 1, 1: 1} and m.value("train_exporter_collector_up", collector="watcher")
        ),
        30,
    )
    assert metrics.value("train_exporter_collector_errors_total", collector="watcher")
    assert (job.watcher(), job.incidents()) == (watcher, [])


def test_a_stall_is_explained_within_a_small_address_space(launch):
    job = launch(TRAINS_UNTIL_TOLD + "    time.sleep(3600)", ranks=0, stall_after=2)
    job.steps_reach(1, ranks=1)
    watcher, limit = job.watcher(), 256 << 20
    watcher.rlimit(resource.RLIMIT_AS, (limit, limit))
    assert watcher.memory_info().vms < limit / 2
    job.tell("end")
    job.until(lambda: "train.py:6" in job.log, 30)
    assert not job.metrics().select("train_exporter_collector_errors_total"), job.log


def test_under_serve_rank_a_script_comes_across_none_of_our_threads(launch):
    source = """
        import logging
        logging.getLogger().setLevel(logging.DEBUG)
        step = trainer(0.02)
        while not told("end"):
            step()
        report("threads", [thread.name for thread in threading.enumerate()])
    """
    collector = Collector(status=400)  # the OpenTelemetry SDK logs each refusal, on a thread of ours
    try:
        job = launch(source, ranks=0, serve="rank", env=collector.env)
        job.metrics_when(lambda metrics: metrics.value("train_exporter_collector_up", collector="otlp") == 0)
        job.get("/")
        job.tell("end")
        assert set(job.report("threads")) == {"MainThread"}  # that one is not the watcher's
        assert job.wait() == 0, job.log
    finally:
        collector.close()
