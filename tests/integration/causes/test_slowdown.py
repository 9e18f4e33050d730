"""Real jobs that become slower than they were. The delays dwarf what a busy machine adds."""

import re

SETTINGS = {"ranks": 0, "stall_after": 3}


def test_all_ranks_slowing_down_is_no_ranks_fault_and_the_profile_finds_the_function(launch):
    source = """
        def audit(gradient): time.sleep(0.5)
        def train(rank):
            step = trainer(0.05)
            for number in itertools.count():
                if number == 150:
                    step.model.module.weight.register_hook(audit)
                    torch.save(step.model.state_dict(), FOLDER / f"{rank}.pt")
                step()
        fork_ranks(train)
    """
    job = launch(source, on_stall="abort", page_after=0, **SETTINGS)
    incident = job.incident()
    assert (incident["kind"], incident["cause"], incident["culprits"]) == ("slow", "slowdown", [])
    job.until(lambda: re.search(r"A short profile of rank 0 finds \d+% in audit \(train.py:3\)", job.log))
    assert "since the checkpoint at step 150." in job.log
    metrics = job.metrics_when(lambda m: (m.value("train_goodput_seconds_total", category="slowdown") or 0) > 3)
    assert metrics.value("train_incident_cost_ratio", cause="slowdown") > 0.5
    assert metrics.value("train_rank_up") == 2


def test_the_function_that_is_compiled_again_and_again_is_named(launch):
    source = """
        def slow_backend(graph, inputs):
            time.sleep(0.4)
            return graph
        def blend(rows): return rows * 2
        torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 10_000
        step, blend = trainer(0.05), torch.compile(blend, backend=slow_backend, dynamic=False)
        for number in itertools.count():
            step(blend(torch.randn(max(number - 150, 2), 8)))
    """
    job = launch(source, **SETTINGS)
    assert job.incident()["cause"] == "slowdown"
    job.until(lambda: "torch.compile recompiles blend (train.py:6)" in job.log)
    assert "What grew: compiling" in job.log


def test_a_batch_that_grows_with_the_step_time_is_no_slowdown(launch):
    source = """
        step = trainer()
        for size, steps in ((2, 140), (10, 60)):
            for batch in DataLoader(Samples(size * steps), batch_size=size):
                time.sleep(0.025 * size)
                step(batch)
    """
    job = launch(source, **SETTINGS)
    assert job.finish().value("train_goodput_seconds_total", category="slowdown") is None
    assert job.incidents() == []
