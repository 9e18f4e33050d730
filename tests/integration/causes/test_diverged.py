"""Real jobs that keep stepping, though they learn nothing any more. They run side by side, as each takes 10 s."""

import math

import pytest

from tests.support.jobs import Job

pytestmark = pytest.mark.xdist_group("diverged")

SOURCES = {
    "bad_batch": """
        def train(rank):
            step = trainer(0.05)
            for number in itertools.count(1):
                step(torch.full((4, 8), float("nan") if (rank, number) == (1, 7) else 1.0))
        fork_ranks(train)
    """,
    "all_skipped": """
        weight, scaler = torch.nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], lr=0.1)
        def scaled_step():
            time.sleep(0.05)
            optimizer.zero_grad()
            scaler.scale(weight.sqrt().sum()).backward()  # the loss is 0, and its gradient infinite
            scaler.step(optimizer)
            scaler.update()
        while True:
            scaled_step()
    """,
    "absorbed": """
        weight, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=2.0**40)
        optimizer = torch.optim.SGD([weight], lr=0.0)
        for number in range(32):
            time.sleep(0.45)
            optimizer.zero_grad()
            scaler.scale(weight.half().float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    started = {}
    try:
        for name, source in SOURCES.items():
            started[name] = Job(tmp_path_factory.mktemp(name), source, ranks=0, on_stall="abort")
        yield started
    finally:
        for job in started.values():
            job.close()


def verdict(job):
    incident = job.incident(lambda found: found["kind"] == "diverged")
    places = [
        (rank["where"] or {}).get("function") for rank in incident["ranks"] if rank["rank"] in incident["culprits"]
    ]
    return incident["cause"], incident["culprits"], places


def test_a_bad_batch_is_traced_to_its_rank_step_and_line(jobs):
    job = jobs["bad_batch"]
    assert verdict(job) == ("not_finite", [1], ["train_step"])
    job.until(lambda: "Diverged at step 7" in job.log)
    losses = job.metrics_when(lambda metrics: metrics.select("train_loss")).by_rank("train_loss")
    assert [math.isnan(loss) for loss in losses.values()] == [True, True]
    assert job.process.poll() is None


def test_a_job_whose_first_updates_are_all_skipped_has_diverged_and_is_not_stalled(jobs):
    job = jobs["all_skipped"]
    assert verdict(job) == ("not_finite", [0], ["scaled_step"])
    job.until(lambda: "no optimizer step has been taken" in job.log)
    metrics = job.metrics_when(lambda metrics: metrics.value("train_steps_skipped_total"))
    assert (metrics.value("train_steps_total"), metrics.value("train_loss")) == (0, 0)


def test_overflows_that_the_scaler_absorbs_are_counted_and_are_no_incident(jobs):
    job = jobs["absorbed"]
    metrics = job.finish()
    assert (metrics.value("train_steps_skipped_total"), metrics.value("train_steps_total")) == (25, 7)
    assert job.incidents() == []
