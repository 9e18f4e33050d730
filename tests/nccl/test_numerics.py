"""The loss, the norm and overflows of a GPU. The stand-in computes nothing, so the numbers are filled in."""

import pytest

pytestmark = pytest.mark.nccl

SOURCE = """
    import train_exporter
    from gpu_kit import *

    rank = join_nccl()
    model, scaler = DDP(torch.nn.Linear(8, 1).cuda()), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)

    def filled(tensor, value):
        tensor.data.fill_(value)
        return tensor

    def train_step(value, dtype=torch.float32):
        optimizer.zero_grad()
        compute(0.03)
        filled(model(torch.ones(4, 8, device="cuda")).mean().to(dtype), value).backward()
        optimizer.step()

    def scaled_step(overflow):
        optimizer.zero_grad()
        compute(0.03)
        scaler.scale(filled(model(torch.ones(4, 8, device="cuda")).mean(), 2.5)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.full((), 0.75, device="cuda"))
        for flag in scaler._found_inf_per_device(optimizer).values():
            flag.fill_(overflow)
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.standin
def test_numbers_arrive_with_no_synchronising_call_and_add_nothing_to_a_graph(launch):
    source = """
    def synchronising_calls():
        before = standin_count("synchronising")
        for overflow in (0, 1, 1, 0):
            scaled_step(overflow)
        train_step(1.25, torch.float64)
        return standin_count("synchronising") - before

    def graph_tasks():
        weight, graph = torch.nn.Parameter(floats()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = weight.sum()
            scaler.scale(loss).backward()
            torch.nn.utils.clip_grad_norm_(weight, 1.0)
            train_exporter.step(loss=loss)
        graph.replay()
        return standin_count("graph_tasks")

    for _ in range(12):  # DDP synchronises in its first ten steps, to time them
        train_step(9.0)
    synchronising_calls()
    watched = [synchronising_calls(), graph_tasks()]
    report("trained")
    wait_until_told("scraped")
    train_exporter.step(loss=torch.full((1,), 4.5, dtype=torch.bfloat16).cuda())
    wait_until_told("scraped again")
    train_exporter.stop()
    synchronising_calls()
    report("counts", [watched, [synchronising_calls(), graph_tasks()]])
    dist.destroy_process_group()
    """
    job = launch(SOURCE + source, ranks=1)
    job.report("trained")
    metrics = job.metrics_when(lambda m: (m.value("train_loss"), m.value("train_steps_skipped_total")) == (1.25, 4), 30)
    assert metrics.value("train_grad_norm") == 0.75
    assert not metrics.select("train_exporter_probe_errors_total"), job.log
    job.tell("scraped")
    job.metrics_when(lambda m: m.value("train_loss") == 4.5, 30)
    job.tell("scraped again")
    watched, plain = job.report("counts")
    assert watched == plain


def test_a_loss_that_turns_nan_on_a_gpu_is_traced_to_its_rank_and_step(launch):
    source = """
    for step in itertools.count(1):
        train_step(float("nan") if step >= 21 - rank else 1.0)
        if step % 8 == 0:  # so the CPU is several steps ahead at the onset
            torch.cuda.synchronize()
    """
    job = launch(SOURCE + source, env={"STANDIN_SPIN": "0"})
    incident = job.incident(lambda found: found["kind"] == "diverged")
    assert (incident["cause"], incident["culprits"]) == ("not_finite", [1])
    assert "train_step" in incident["summary"]
    assert "step 20" in incident["summary"]
