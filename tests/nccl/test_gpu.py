"""Real NCCL: `pytest -m gpu`. These have not yet been run, for want of a GPU."""

import pytest

pytestmark = pytest.mark.gpu

PREAMBLE = """
        rank = int(os.environ["RANK"])
        if torch.cuda.device_count() < 2:  # NCCL refuses two ranks on one GPU unless they seem to be on two hosts
            os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("nccl")
        torch.manual_seed(0)
        model = DDP(torch.nn.Linear(8, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(batch=None):
            optimizer.zero_grad()
            loss = model((torch.randn(4, 8) + rank if batch is None else batch).cuda()).square().mean()
            loss.backward()
            optimizer.step()
            return loss
"""
FIFTY_STEPS = """
        for _ in range(50):
            dist.all_reduce(step().detach())
        report("weights", [parameter.flatten().tolist() for parameter in model.parameters()])
        dist.destroy_process_group()
"""


def test_counts_and_bytes_equal_the_scripts_own(launch):
    job = launch(PREAMBLE + FIFTY_STEPS)
    metrics = job.finish()
    assert metrics.by_rank("train_steps_total") == {0: 50, 1: 50}
    assert metrics.by_rank("train_collective_duration_seconds_count", op="all_reduce") == {0: 100, 1: 100}
    assert metrics.by_rank("train_collective_bytes_total", op="all_reduce") == {0: 2000, 1: 2000}
    assert "training is not affected" not in job.log


@pytest.mark.parametrize("device_timing", ["off", "on"])
def test_weights_are_identical_with_and_without_us(launch, device_timing):
    plain = launch(PREAMBLE + FIFTY_STEPS, attach=None)
    assert plain.wait() == 0, plain.log
    watched = launch(PREAMBLE + FIFTY_STEPS, device_timing=device_timing)
    assert watched.wait() == 0, watched.log
    assert watched.report("weights") == plain.report("weights")


def test_a_blocked_loader_is_named_and_the_rank_in_item_is_not(launch):
    job = launch(
        PREAMBLE
        + """
        def read_sample(index):
            if rank == 1 and index == 4 * 60:
                threading.Event().wait()

        for batch in DataLoader(Samples(read=read_sample), batch_size=4, num_workers=1):
            step(batch).item()
        """,
        stall_after=5,
    )
    incident = job.incident(lambda incident: "read_sample" in incident["summary"])
    assert (incident["cause"], incident["culprits"], incident["timeout_seconds"]) == ("dataloader", [1], 600)
    assert "rank 0 waits in all_reduce" in incident["summary"]


def test_device_timing_finds_a_late_peers_delay_on_the_rank_that_waited(launch):
    job = launch(
        PREAMBLE
        + """
        for number in range(25):
            time.sleep(0.2 * rank * (number >= 5))
            step().item()
        wait_until_told("end")
        """,
        device_timing="on",
    )
    device = {"op": "all_reduce", "clock": "device"}
    metrics = job.metrics_when(
        lambda m: m.by_rank("train_collective_duration_seconds_count", **device) == {0: 25, 1: 25}
    )
    seconds = metrics.by_rank("train_collective_duration_seconds_sum", **device)
    assert seconds[0] - seconds[1] == pytest.approx(20 * 0.2, rel=0.1)


def test_we_make_no_cuda_context(launch):
    job = launch(
        """
        dist.init_process_group("nccl")
        torch.nn.Linear(8, 1)
        for _ in DataLoader(Samples(8), batch_size=4):
            pass
        wait_until_told("look")
        contexts = [torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count())]
        report("contexts", contexts)
        """,
        ranks=1,
        device_timing="on",
    )
    job.metrics_when(lambda m: m.value("train_batches_total") == 2 and m.select("train_gpu_throttle_active"))
    job.tell("look")
    assert set(job.report("contexts")) == {False}

    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    users = {process.pid for handle in handles for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    assert users.isdisjoint(process.pid for process in job.processes())
