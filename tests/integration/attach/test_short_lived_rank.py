def test_a_rank_that_was_refused_during_the_election_and_fails_at_once_is_still_named(launch):
    source = """
        import torch._dynamo
        from train_exporter.system import sockets
        from train_exporter.rank import housekeeping
        def refuse_once(name, connect=sockets.connect):
            sockets.connect = connect
            raise ConnectionRefusedError
        def train(rank):
            if rank == 1:  # its next try would come too late
                sockets.connect, housekeeping.PERIOD_SECONDS = refuse_once, 3600
            join(rank)
            step = trainer()
            step()
            if rank == 1:
                int("n/a")
            step()
        ranks = [mp.get_context("fork").Process(target=train, args=(rank,)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    """
    job = launch(source, ranks=0)
    job.wait()
    assert job.incident()["culprits"] == [1], job.log
