"""Every way to turn the exporter on, under every way to start ranks."""

import subprocess
import sys

from tests.support.waiting import free_port

STEPS = "step = trainer()\nfor _ in range(5): step()\n"


def job_names(metrics):
    return {sample.labels["train_job"] for sample in metrics.samples}


def test_the_variable_alone_under_spawn_with_spawned_loader_workers(launch):
    source = """
        def train(rank):
            join(rank)
            step = trainer()
            workers = {} if rank else {"num_workers": 1, "multiprocessing_context": "spawn"}
            for batch in DataLoader(Samples(5), **workers):
                step(batch)
            dist.destroy_process_group()
        if __name__ == "__main__":
            next(iter(DataLoader(Samples())))  # the parent looks at the data, which must not keep it a rank
            mp.spawn(train, nprocs=2)
    """
    metrics = launch(source, ranks=0, attach="variable").finish()
    assert metrics.by_rank("train_steps_total") == metrics.by_rank("train_batches_total") == {0: 5, 1: 5}
    assert metrics.by_rank("train_world_size") == {0: 2, 1: 2}


def test_trainers_with_no_process_group_are_numbered_and_share_a_job(launch):
    source = """
        def train(steps):
            step = trainer()
            for _ in range(steps):
                step()
            wait_until_told("end")
        trainers = [mp.get_context("fork").Process(target=train, args=(steps,)) for steps in (3, 4, 5)]
        for process in trainers:
            process.start()
    """
    job = launch(source, ranks=0)
    metrics = job.metrics_when(lambda metrics: metrics.value("train_steps_total") == 12)
    assert list(metrics.by_rank("train_steps_total")) == [0, 1, 2]
    assert len(job_names(metrics)) == 1
    job.tell("end")
    assert job.finish().value("train_rank_state", state="finished") == 3


def test_start_works_after_the_group_exists_and_stop_undoes_every_hook(launch):
    source = """
        import gc, train_exporter
        from torch.optim import optimizer
        def hooks():
            c10d = torch._C._distributed_c10d
            iterator = torch.utils.data.dataloader._BaseDataLoaderIter
            owners = (c10d.ProcessGroup, c10d.Work, DataLoader, iterator, mp.Process.__base__)
            return [
                [dict(vars(owner)) for owner in owners],
                [torch.save, torch.load, dist.init_process_group, torch.autograd._engine_run_backward, sys.excepthook],
                [list(gc.callbacks), list(sys.meta_path), dict(optimizer._global_optimizer_post_hooks)],
                [torch._C._dispatch_dump("c10d::allreduce_"), list(torch._dynamo.callback_handler.start_callbacks)],
                [threading.active_count(), len(os.listdir("/proc/self/fd"))],
            ]
        def train(rank):
            step = trainer()
            step()
            train_exporter.start(job="by hand"), train_exporter.stop()  # torch keeps the last kernel, and so one board
            gc.collect()
            before = hooks()
            for _ in range(20):
                train_exporter.start(job="by hand", grace="1h")
                train_exporter.start()
                step()
                train_exporter.stop()
                train_exporter.stop()
            gc.collect()
            report("restored", [old == new for old, new in zip(before, hooks())])
            train_exporter.start(job="by hand", stall_afterr=1, page_after="soon")
            for _ in range(5):
                step()
            wait_until_told("end")
        fork_ranks(train)
    """
    job = launch(source, ranks=0, attach=None)
    assert job.report("restored") == job.report("restored", 1) == [True] * 5
    metrics = job.steps_reach(5)
    assert job_names(metrics) == {"by hand"}
    assert metrics.by_rank("train_collective_duration_seconds_count", op="all_reduce") == {0: 5, 1: 5}
    job.until(lambda: "did you mean stall_after?" in job.log and "page_after is 'soon'" in job.log)
    job.tell("end")
    assert job.wait() == 0
    assert not job.incidents()


def test_two_runs_of_one_script_are_two_jobs_on_two_ports(launch):
    jobs = [launch(STEPS + "wait_until_told('end')", ranks=0, listen=None) for _ in range(2)]
    for job in jobs:
        job.port = int(job.until(lambda job=job: job.log.partition("127.0.0.1:")[2].partition("/")[0]))
    assert jobs[0].port != jobs[1].port
    first, second = (job_names(job.steps_reach(5, ranks=1)) for job in jobs)
    assert len(first | second) == 2


def test_the_next_run_takes_over_the_port_of_a_job_that_is_over(launch):
    port = free_port()
    first = job_names(launch(STEPS, ranks=0, port=port).finish())
    second = launch(STEPS + "wait_until_told('end')", ranks=0, port=port)
    second.metrics_when(lambda metrics: job_names(metrics) != first)
    assert "cannot serve" not in second.log


def test_each_rank_serves_itself_with_no_side_process(launch):
    source = """
        def train(rank):
            step = trainer()
            for batch in DataLoader(Samples(5), num_workers=1, multiprocessing_context="fork"):
                step(batch)
            if rank == 1:  # It does not poll for the file itself, which would look like a wait for an unseen peer.
                helper = threading.Thread(target=wait_until_told, args=["end"])
                helper.start()
                helper.join()
            dist.barrier()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, serve="rank", stall_after=3, port=free_port(count=2))
    assert job.steps_reach(5, ranks=1).by_rank("train_steps_total") == {0: 5}
    job.port += 1
    assert job.steps_reach(5, ranks=1).by_rank("train_steps_total") == {1: 5}
    assert job.watcher() is None
    job.metrics_when(lambda metrics: metrics.value("train_culprit_info", rank=1, cause="user_code"))
    job.tell("end")
    assert job.wait() == 0, job.log


def test_importing_us_or_leaving_the_variable_unset_does_nothing():
    code = (
        "import sys, threading\n"
        "assert 'train_exporter' not in sys.modules\n"
        "import train_exporter as t\n"
        "t.step(); batches = [1]; assert t.watch(batches) is batches\n"
        "assert not {'torch', 'psutil', 'prometheus_client', 'socket'} & set(sys.modules), sys.modules\n"
        "with t.phase('x', limit_seconds=1): pass\n"
        "assert threading.active_count() == 1 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], env={}, check=True)
