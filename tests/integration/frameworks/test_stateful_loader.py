"""torchdata has its own iterators and worker loop."""

import pytest


@pytest.mark.slow
def test_a_blocked_worker_of_a_stateful_loader_is_named_with_its_line(launch):
    source = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        def train(rank):
            def read_sample(index):
                if index == 21 and rank == 1:
                    time.sleep(3600)
            step = trainer()
            for batch in StatefulDataLoader(Samples(100, read_sample), batch_size=4, num_workers=2):
                step(batch)
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=3)
    metrics = job.metrics_when(lambda m: m.select("train_culprit_info", where="read_sample (train.py:7)"))
    [culprit] = metrics.select("train_culprit_info")
    assert (culprit.labels["rank"], culprit.labels["cause"]) == ("1", "dataloader")
    assert metrics.value("train_samples_total", rank=1) == 20
