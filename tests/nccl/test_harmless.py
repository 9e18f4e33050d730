"""The same program, with and without the exporter."""

import pytest

from tests.support.jobs import PROGRAMS, Job

pytestmark = [pytest.mark.nccl, pytest.mark.xdist_group("nccl_harmless")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    jobs = {}
    try:
        for name, options in {"plain": {"attach": None}, "watched": {"stall_after": 2}}.items():
            jobs[name] = job = Job(tmp_path_factory.mktemp(name), PROGRAMS / "nccl_side_effects.py", **options)
            assert job.wait() == 0, job.log
        jobs["metrics"] = job.finish()
        yield jobs
    finally:
        for job in jobs.values():
            getattr(job, "close", lambda: None)()


def both(runs, report):
    return [[runs[name].report(report, rank) for rank in (0, 1)] for name in ("plain", "watched")]


def test_the_gpus_clock_ran_with_default_settings(runs):
    assert set(runs["metrics"].by_rank("train_device_compute_seconds_total")) == {0, 1}
    assert set(runs["metrics"].by_rank("train_collective_duration_seconds_count", clock="device")) == {0, 1}
    assert not runs["metrics"].select("train_exporter_probe_errors_total"), runs["watched"].log


@pytest.mark.standin
def test_we_make_no_synchronising_call(runs):
    plain, watched = (
        [(training, end - capturing) for training, capturing, end in ranks] for ranks in both(runs, "synchronising")
    )
    assert watched == plain
    assert all(map(all, plain))  # the script's own are counted


@pytest.mark.standin
def test_we_add_nothing_to_a_graph(runs):
    plain, watched = both(runs, "graph_tasks")
    assert watched == plain
    assert all(plain)


def test_a_graph_whose_capture_looked_like_a_stall_replays_alike(runs):
    assert both(runs, "replayed") == [[[3.0] * 4] * 2] * 2


def test_we_keep_no_large_tensor_alive(runs):
    plain, watched = both(runs, "allocated")
    assert watched == plain


@pytest.mark.gpu
def test_weights_are_identical(runs):
    """The stand-in computes nothing, so only a GPU can show this."""
    if runs["plain"].report("graph_tasks") is not None:
        pytest.skip("this is the stand-in")
    plain, watched = both(runs, "weights")
    assert watched == plain


@pytest.mark.standin
def test_with_device_timing_off_we_never_touch_the_device(launch):
    job = launch(
        """
        from gpu_kit import *
        join_nccl()
        step = gpu_trainer(torch.nn.Linear(8, 1).cuda())
        step()

        def counts():
            return [standin_count(name) for name in ("memsets", "events_recorded")]

        def calls_in_ten_steps():
            before = counts()
            for _ in range(10):
                dist.all_reduce(step(0))
            return [after - earlier for after, earlier in zip(counts(), before)]

        calls_in_ten_steps()
        watched = calls_in_ten_steps()
        import train_exporter
        train_exporter.stop()
        report("calls", [watched, calls_in_ten_steps()], 0)
        dist.destroy_process_group()
        """,
        ranks=1,
        device_timing="off",
    )
    watched, plain = job.report("calls")
    assert watched == plain
    assert not job.finish().select("train_device_compute_seconds_total")


@pytest.mark.standin
def test_a_loop_of_nothing_but_collectives_is_timed_with_a_bounded_number_of_events(launch):
    job = launch(
        """
        from gpu_kit import *
        from unittest.mock import patch
        from train_exporter.rank.probes.cuda.runtime import Runtime
        join_nccl()
        number = floats()
        # Only ours are counted. How many the backend makes depends on how far its watchdog lags.
        with patch.object(Runtime, "new_event", autospec=True, side_effect=Runtime.new_event) as new_event:
            for _ in range(12):
                for _ in range(1000):
                    dist.all_reduce(number)
                torch.cuda.synchronize()
        report("events", new_event.call_count)
        dist.destroy_process_group()
        """,
        ranks=1,
        device_timing="on",
    )
    assert 0 < job.report("events") < 8000  # of 24,000 that are recorded
    assert job.finish().value("train_collective_duration_seconds_count", clock="device") > 8000


def test_we_make_no_cuda_context(launch):
    job = launch(
        """
        join()
        step = trainer()
        for batch in DataLoader(Samples(8), batch_size=4):
            step(batch)
        report("initialised", torch.cuda.is_initialized())
        dist.destroy_process_group()
        """,
        ranks=1,
    )
    assert job.report("initialised") is False
    assert job.finish().value("train_steps_total") == 2


def test_a_job_with_a_side_threads_collective_and_no_destroy_exits_cleanly(launch):
    job = launch(
        """
        import threading
        from gpu_kit import *
        dist.init_process_group("gloo")
        side = threading.Thread(target=dist.all_reduce, args=(torch.ones(1),), kwargs={"group": dist.new_group([0])})
        side.start()
        side.join()
        """,
        ranks=1,
    )
    assert job.wait() == 0, job.log


def test_torchs_record_of_who_called_a_collective_does_not_begin_with_us(launch):
    """The watchdog prints these frames as the "Stack trace of the failed collective"."""
    job = launch(
        """
        import pickle
        from gpu_kit import *
        join_nccl()
        step = gpu_trainer(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).cuda())
        for _ in range(3):
            dist.all_reduce(step())
        native = torch._C._distributed_c10d
        is_new_backend = dist.group.WORLD._get_backend(torch.device("cuda")).name() == "nccl2"
        dump = native._dump_fr_trace(backend="nccl2") if is_new_backend else native._dump_nccl_trace()
        entries = pickle.loads(dump)["entries"]
        files = [entry["frames"][0]["filename"] for entry in entries if entry.get("frames")]
        report("innermost", [hasattr(dist.ProcessGroup, "register_pre_hook"), files], 0)
        dist.destroy_process_group()
        """,
    )
    has_hooks, files = job.report("innermost")
    if not has_hooks:
        pytest.skip("before torch 2.14, our kernels are on the stack of every collective")
    assert len(files) >= 3  # DDP's own ops have no Python frames
    assert not [file for file in files if "/train_exporter/" in file]
