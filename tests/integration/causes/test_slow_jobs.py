"""A real job for each cause of slowness. The delays dwarf what a busy machine adds."""

import os

import pytest


def slow_verdict(job, function):
    incident = job.incident(
        lambda found: any((rank["where"] or {}).get("function") == function for rank in found["ranks"])
    )
    return incident["kind"], incident["cause"], incident["culprits"]


def test_a_straggler_is_named_with_where_its_time_goes_and_what_it_costs(launch):
    source = """
        def rebuild_index(): time.sleep(0.3)
        def train(rank):
            step = trainer(0.1)
            while True:
                step()
                if rank == 1:
                    rebuild_index()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=3)
    assert slow_verdict(job, "rebuild_index") == ("slow", "straggler", [1])
    cost = job.metrics_when(lambda metrics: metrics.value("train_incident_cost_ratio")).value(
        "train_incident_cost_ratio"
    )
    assert cost == pytest.approx(0.75, abs=0.2)


def test_one_ranks_slow_input_is_put_down_to_its_loader(launch):
    source = """
        def fetch(index): time.sleep(0.3)
        def train(rank):
            step = trainer(0.02)
            samples = Samples(read=fetch if rank == 0 else None)
            for batch in DataLoader(samples, num_workers=1, multiprocessing_context="fork"):
                step(batch)
        fork_ranks(train)
    """
    assert slow_verdict(launch(source, ranks=0, stall_after=3), "fetch") == ("slow", "dataloader", [0])


def test_workers_pinned_to_one_core_are_named(launch):
    assert os.cpu_count() > 1, "pinning cannot be told from a small machine"
    source = """
        def decode(index):
            done = time.thread_time() + 0.04
            while time.thread_time() < done:
                sum(range(2000))
        def pin(worker): os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        step = trainer(0.005)
        samples = Samples(read=decode)
        for batch in DataLoader(samples, num_workers=3, worker_init_fn=pin, multiprocessing_context="fork"):
            step(batch)
    """
    job = launch(source, ranks=0, stall_after=3)
    assert slow_verdict(job, "decode") == ("slow", "cpu_affinity", [0])
    job.until(lambda: "3 loader workers may use only 1 of" in job.log)


def test_an_evenly_input_bound_job_gets_advice_and_no_incident(launch):
    source = """
        step = trainer()
        for batch in DataLoader(Samples(read=lambda index: time.sleep(0.2))):
            step(batch)
    """
    job = launch(source, ranks=0, stall_after=3)
    job.until(lambda: "of its time waiting for batches" in job.log)
    assert not job.incidents()
