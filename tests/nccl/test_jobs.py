"""Real jobs on a backend that returns at once and completes later. The GPU twins are in test_gpu.py."""

import pytest

# The backend must be in place first, so that the exporter's hooks lie above it as they do above NCCL.
PREAMBLE = """
        from like_nccl import OverGloo
        nccl = OverGloo()
        import train_exporter
        train_exporter.start()
        rank = join()
"""


def test_a_blocked_loader_is_named_and_ranks_that_spin_in_item_are_not(launch):
    job = launch(
        PREAMBLE
        + """
        def read_sample(index):
            if rank == 1 and index == 4 * 60:
                wait_until_told("go")

        step, loss = trainer(), torch.ones(1)
        for number, batch in enumerate(DataLoader(Samples(4 * 70, read_sample), batch_size=4)):
            step(batch)
            dist.all_reduce(loss)
            if number % 4 == 3:
                nccl.item(loss)
        nccl.synchronize()
        dist.destroy_process_group()
        """,
        ranks=3,
        attach=None,
        stall_after=4,
    )
    job.metrics_when(lambda m: m.by_rank("train_steps_total") == {0: 64, 1: 60, 2: 64})
    incident = job.incident(
        lambda incident: "read_sample" in incident["summary"] or "wait_until" in incident["summary"]
    )
    assert (incident["kind"], incident["cause"], incident["culprits"]) == ("stall", "dataloader", [1])
    assert "ranks 0, 2 wait in all_reduce" in incident["summary"]
    assert set(job.metrics().by_rank("train_collective_waiting_seconds", op="all_reduce")) == {0, 2}
    job.tell("go")
    metrics = job.finish()
    counts = metrics.by_rank("train_collective_duration_seconds_count", op="all_reduce", clock="host")
    assert counts == dict.fromkeys(range(3), 2 * 70)
    assert metrics.by_rank("train_collective_bytes_total", op="all_reduce") == dict.fromkeys(range(3), 70 * (36 + 4))
    assert not metrics.select("train_collective_duration_seconds_count", clock="device")
    assert "training is not affected" not in job.log


def test_device_timing_shows_which_rank_waited_and_a_declared_phase_is_no_stall(launch):
    job = launch(
        PREAMBLE
        + """
        step = trainer()
        for _ in range(5):
            step()
        nccl.synchronize()
        if rank == 1:
            with train_exporter.phase("evaluate", limit_seconds=3600):
                wait_until_told("go")
        began = time.monotonic()
        step()
        nccl.synchronize()
        report("waited", time.monotonic() - began)
        wait_until_told("end")
        dist.destroy_process_group()
        """,
        attach=None,
        stall_after=3,
        device_timing="on",
    )
    job.metrics_when(lambda m: (m.value("train_collective_waiting_seconds", rank=0) or 0) > 6)
    assert not job.metrics().select("train_culprit_info")
    job.tell("go")
    device = {"op": "all_reduce", "clock": "device"}
    metrics = job.metrics_when(lambda m: m.by_rank("train_collective_duration_seconds_count", **device) == {0: 6, 1: 6})
    seconds = metrics.by_rank("train_collective_duration_seconds_sum", **device)
    assert seconds[0] == pytest.approx(job.report("waited"), rel=0.25)
    assert seconds[1] < seconds[0] / 3
    job.tell("end")
    job.finish()


def test_a_blocked_pipeline_stage_is_named_past_batches_and_its_own_early_irecv(launch):
    job = launch(
        PREAMBLE
        + """
        cache = threading.Lock()

        def update_cache():
            with cache:
                pass

        step = trainer()
        while True:
            for _ in range(25):
                moves = ((dist.isend, (rank + 1) % 3), (dist.irecv, (rank - 1) % 3))
                for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(2), peer) for op, peer in moves]):
                    work.wait()
                step()
                nccl.synchronize()
            if rank == 2:
                dist.irecv(torch.ones(1), 0)
                with cache:
                    update_cache()
        """,
        ranks=3,
        attach=None,
        stall_after=4,
    )
    incident = job.incident(lambda incident: "update_cache" in incident["summary"])
    assert (incident["cause"], incident["culprits"]) == ("user_code", [2])
    counts = job.metrics().by_rank("train_collective_duration_seconds_count", op="send")
    assert counts == {0: 25, 1: 25, 2: 25}
