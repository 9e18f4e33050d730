def test_the_job_is_announced_once_when_rank_0_comes_late(launch):
    source = """
        def train(rank):
            if rank == 0:
                wait_until_told("join")
            join(rank)
            trainer()()
        import torch._dynamo
        for rank in range(2):
            mp.get_context("fork").Process(target=train, args=(rank,)).start()
    """
    job = launch(source, ranks=0)
    job.metrics_when(lambda metrics: metrics.by_rank("train_rank_up") == {1: 1})
    job.tell("join")
    job.finish()
    assert job.log.count("watching job") == 1
