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


@pytest.mark.parametrize("name", ["torch._C._dispatch_keyset_full_after", "dist.distributed_c10d._new_group_with_tag"])
def test_without_the_collectives_probe_a_waiting_rank_is_still_not_blamed(launch, name):
    source = f"""
        import train_exporter
        del {name}
        train_exporter.start()
        def train(rank):
            step = trainer()
            for number in itertools.count():
                step()
                time.sleep(3600 * (rank == 1 and number == 5))
        fork_ranks(train)
    """
    job = launch(source, ranks=0, attach=None, stall_after=4)
    incident = job.incident()
    assert (incident["cause"], incident["culprits"]) == ("user_code", [1])
    assert "train-exporter: collectives" in job.log


def test_an_unreadable_token_stops_the_serving_and_not_the_training(launch, ends_well):
    job = launch(training(), ranks=0, token_file="missing")
    job.until(lambda: "nothing is served, and training goes on: cannot read token_file" in job.log)
    assert not job.metrics().samples
    ends_well(job)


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


def test_near_its_limit_of_descriptors_a_rank_is_left_alone(launch, ends_well):
    job = launch(training("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))"), ranks=0)
    ends_well(job)
    assert job.log.count("the exporter stays off") == 1


def test_a_rank_that_has_no_descriptor_left_when_its_watcher_dies_trains_on(launch, ends_well):
    before = """
def use_up_descriptors():
    import contextlib, resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.write(1, b"none left")
    wait_until_told("go on")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"""
    job = launch(training(before, "use_up_descriptors()"), ranks=0)
    halfway(job)
    job.until(lambda: "none left" in job.log)
    job.watcher().kill()
    job.until(lambda: "the watcher has gone" in job.log)
    ends_well(job)


@pytest.mark.parametrize("before", ["os.close(2)", "os.close(2); results = open('results', 'wb')"])
def test_a_closed_stderr_is_not_mistaken_for_what_took_its_place(launch, ends_well, before):
    job = launch(training(before), ranks=0)
    assert halfway(job).value("train_steps_total") == 30
    ends_well(job)
    assert job.finish().value("train_steps_total") == 60
    assert not b"".join(file.read_bytes() for file in job.folder.glob("results"))


def test_spawned_workers_are_seen_and_become_no_ranks(launch, ends_well):
    job = launch(training(context="spawn"), ranks=0)
    metrics = job.metrics_when(lambda m: m.value("train_process_resident_memory_bytes", role="loader"))
    assert metrics.by_rank("train_rank_up") == {0: 1}
    ends_well(job)


def test_start_and_stop_in_a_loop_leak_nothing(launch, ends_well):
    before = """
import gc, train_exporter
def cycle(times):
    for _ in range(times):
        train_exporter.stop(), train_exporter.start()
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count(), len(gc.callbacks)"""
    job = launch(training(before, 'report("open", [cycle(2), cycle(50)])'), ranks=0)
    first, last = job.report("open")
    assert last == first
    ends_well(job)
    assert job.finish().value("train_steps_total") == 30


def test_pickled_and_deep_copied_objects_train_like_the_originals(launch):
    source = """
        import copy, pickle
        def train(model, optimizer, loader):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            return model.weight.tolist()
        step = trainer()
        parts = step.model, step.optimizer, DataLoader(Samples(10))
        train(*parts)
        report("weights", [train(*copy.deepcopy(parts)), train(*pickle.loads(pickle.dumps(parts))), train(*parts)])
    """
    job, reference = launch(source, ranks=0), launch(source, ranks=0, attach=None)
    assert job.report("weights") == reference.report("weights")
    assert job.finish().value("train_batches_total") == 40


def test_a_rank_that_is_killed_in_the_middle_of_a_board_write_is_named(launch):
    source = """
        from train_exporter import attach
        from train_exporter.board import layout
        def train(rank):
            step = trainer(0.02)
            while not (rank == 1 and told("die")):
                step()
            board = attach._attachment.exporter().context.recorder.board
            for cell in (layout.IDENTITY, layout.PENDING, layout.GROUP_FACTS[0]):
                board.slots[cell.offset // 8] += 1
                board.memory[cell.offset + 16 : cell.offset + 20] = b"torn"
            os.kill(os.getpid(), signal.SIGKILL)
        fork_ranks(train)
    """
    job = launch(source, ranks=0)
    job.steps_reach(5)
    job.tell("die")
    assert job.wait() == 1
    assert [(incident["cause"], incident["culprits"]) for incident in job.incidents()] == [("dead", [1])]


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


@pytest.mark.parametrize("watcher_too", [True, False], ids=["by a scheduler", "by job control"])
def test_a_job_that_is_suspended_and_resumed_is_no_stall(launch, ends_well, watcher_too):
    job = launch(training(), ranks=0, stall_after=7, page_after=1, on_stall="abort")
    halfway(job)
    watcher, began = job.watcher(), time.monotonic()
    processes = [process for process in job.processes() if watcher_too or process != watcher]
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
        shell.run_cell("train_exporter.stop(); ours = step.model.weight.tolist()"), shell.run_cell(cell)
        shell.run_cell("report('same', step.model.weight.tolist() == ours)")
    """
    job = launch(source, ranks=0, attach=None, stall_after=2, env={"IPYTHONDIR": "ipython"})
    began = job.steps_reach(5, ranks=1).value("train_phase_seconds_total")
    job.metrics_when(lambda metrics: metrics.value("train_phase_seconds_total") > began + 5)
    job.tell("go on")
    metrics = job.finish()
    assert (metrics.value("train_steps_total"), metrics.value("train_rank_state", state="finished")) == (10, 1)
    assert job.report("same")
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
