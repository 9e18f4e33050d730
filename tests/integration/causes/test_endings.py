"""Real jobs that end in ways that are easy to misread. tests/unit/watcher has many more, on simulated processes."""


def test_sigterm_to_one_rank_under_torchrun_is_its_death(launch):
    source = """
        rank, step = join(), trainer(0.01)
        for number in itertools.count():
            if (number, rank) == (30, 1):
                wait_until_told("watched")
                os.kill(os.getpid(), signal.SIGTERM)
            step()
    """
    job = launch(source)
    job.steps_reach(30)
    job.tell("watched")
    assert job.wait() == 1
    assert (job.incident()["cause"], job.incident()["culprits"]) == ("dead", [1])
    assert "was killed by SIGTERM" in job.log


def test_a_rank_that_freezes_between_two_process_groups_has_not_left(launch):
    source = """
        import ctypes
        def free_model(): ctypes.PyDLL(None).sleep(3600)
        def train(rank):
            trainer()()
            dist.destroy_process_group()
            if rank == 1:
                free_model()
            dist.init_process_group("gloo", init_method=f"file://{FOLDER}/second", rank=rank, world_size=2)
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=2, grace=6)
    incident = job.incident(lambda incident: all(rank["where"] for rank in incident["ranks"]))
    assert (incident["cause"], incident["culprits"]) == ("frozen", [1])
    assert incident["ranks"][0]["where"]["function"] == "free_model"
    assert len(job.incidents()) == 1
