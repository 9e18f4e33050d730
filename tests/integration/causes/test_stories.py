"""Real jobs whose verdict must tell what happened just before the hang, and what each side waits on."""

import re

import pytest

from tests.integration.causes.test_stalls import faulty_job, verdict_of
from tests.support.waiting import free_port


def assert_says(job, *patterns):
    def text():
        verdict = job.incidents()[0]["verdict"]
        return "\n".join((verdict["headline"], *verdict.get("details", ()), verdict["advice"]))

    job.until(lambda: all(re.search(pattern, text()) for pattern in patterns), 30)
    assert len(text().splitlines()) <= 11
    return text()


# By name: the code of `fault`, which rank 1 of 3 calls; the kind, cause and function; and what the verdict says.
FAULTS = {
    "an exception behind finally": (
        """
        def expand(): raise MemoryError("no room")
        def fault():
            try: expand()
            finally: dist.barrier()
        """,
        ("stall", "exited_early", "expand"),
        ["MemoryError: no room", r"hangs in fault \(", r"Ranks 0, 2 wait for it .*: train_step \("],
    ),
    "a hang while handling an exception": (
        """
        def fault():
            try: {}["cached"]
            except KeyError:
                with threading.Lock(): time.sleep(3600)
            print("built")
        """,
        ("stall", "user_code", "fault"),
        ["not yet dealt with.*KeyError"],
    ),
    "a child that raised": (
        """
        def simulate(): 1 / 0
        def fault():
            replies = mp.Queue()
            mp.get_context("fork").Process(target=simulate).start()
            replies.get()
        """,
        ("stall", "user_code", "fault"),
        [r"its child \(pid \d+\) in simulate \(.*ZeroDivisionError"],
    ),
    "a thread that raised": (
        """
        import queue
        def decode(): raise ValueError("bad header")
        def fault(): threading.Thread(target=decode).start(), queue.Queue().get()
        """,
        ("stall", "user_code", "fault"),
        [r"thread that has died, in decode \(.*ValueError"],
    ),
    "a checkpoint's file that does not open": (
        "def fault(): os.mkfifo(FOLDER / 'model.pt'), torch.save({}, FOLDER / 'model.pt')",
        ("stall", "checkpoint", "fault"),
        ["Blocked on: /.*/model.pt"],
    ),
    "a child that is blocked on a lock held by another": (
        """
        import fcntl
        def simulate(): fcntl.flock(os.open(FOLDER / "lock", 0), fcntl.LOCK_EX)
        def fault():
            fcntl.flock(held := open(FOLDER / "lock", "w"), fcntl.LOCK_EX)
            (child := mp.get_context("fork").Process(target=simulate)).start()
            child.join()
        """,
        ("stall", "user_code", "fault"),
        [r"child .* blocked on a file lock in simulate \(", "Blocked on: /.*/lock"],
    ),
    "a queue that cannot be flushed": (
        """
        def fault():
            results = mp.Queue()
            (child := mp.get_context("fork").Process(target=results.put, args=[bytes(1 << 20)])).start()
            child.join()
        """,
        ("stall", "user_code", "fault"),
        ["child .* flush a multiprocessing queue", "cancel_join_thread"],
    ),
    "a second thread on the group": (
        """
        def fault():
            threading.Thread(target=dist.broadcast, args=(torch.zeros(1), 0)).start()
            time.sleep(0.5), dist.barrier()
        """,
        ("stall", "collective_mismatch", "fault"),
        ["On rank 1, a second thread", "group of its own"],
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_happened_just_before_is_told(launch, name):
    definitions, (kind, cause, function), patterns = FAULTS[name]
    job = launch(faulty_job(definitions), ranks=0, stall_after=3)
    assert verdict_of(job, function) == (kind, cause, [1])
    assert_says(job, *patterns)


def test_ranks_that_wait_in_a_store_or_poll_for_a_file_are_victims(launch):
    source = """
        def score(): threading.Event().wait()
        def fetch(store): store.get("score")
        def poll():
            while not os.path.exists("score"): time.sleep(0.5)
        def train(rank):
            store, step = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]), 3, rank == 0), trainer()
            step(), step()
            [lambda: fetch(store), poll, score][rank]()
        fork_ranks(train, 3)
    """
    job = launch(source, ranks=0, stall_after=3, env={"STORE_PORT": str(free_port())})
    assert verdict_of(job, "score") == ("stall", "user_code", [2])
    assert_says(job, r"Rank 0 is waiting in a store in fetch \(", r"Rank 1 is polling for a file in poll \(")


def test_unused_parameters_break_the_tie_between_two_ranks(launch):
    source = """
        class Branches(torch.nn.ModuleList):
            def forward(self, batch, count): return sum(branch(batch) for branch in list(self)[:count])
        def log(): dist.barrier()
        def train(rank):
            model = DDP(Branches(torch.nn.Linear(8, 1) for _ in range(2)))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for number in itertools.count():
                model(torch.ones(8), 1 if (number, rank) == (5, 1) else 2).sum().backward()
                log(), optimizer.step()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=3)
    assert verdict_of(job, "log") == ("stall", "collective_mismatch", [1])
    assert_says(job, "unused parameters", "find_unused_parameters")


@pytest.mark.parametrize("seconds_before_wait", [0, 5])
def test_sizes_that_differ_are_blamed_and_not_the_rank_that_gloo_aborts(launch, seconds_before_wait):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def gather(size):
            work = dist.all_gather([torch.empty(size) for _ in range(3)], torch.zeros(size), async_op=True)
            time.sleep({seconds_before_wait} * (dist.get_rank() == 0))
            work.wait()
        def train(rank):
            step = trainer()
            step(), step(), gather(96 if rank == 2 else 64), step()
        fork_ranks(train, 3)
    """
    job = launch(source, ranks=0)
    assert verdict_of(job, "gather") == ("dead", "collective_mismatch", [2])
    assert_says(job, "384 bytes on rank 2", "256 bytes on ranks 0-1")


def test_a_loader_that_keeps_ending_with_no_batch_is_named(launch):
    source = """
        def cycle(loader):
            while True: yield from loader
        step = trainer()
        step(), next(cycle(DataLoader(Samples(3), batch_size=4, drop_last=True)))
    """
    job = launch(source, ranks=0, stall_after=3)
    assert verdict_of(job, "cycle") == ("stall", "dataloader", [0])
    assert_says(job, "without a batch", "drop_last")
    assert not job.incidents()[0]["verdict"]["working"]


def test_a_workers_death_is_not_put_down_to_the_line_that_the_rank_was_on(launch):
    source = """
        def read(index):
            if index == 9: os.kill(os.getpid(), signal.SIGKILL)
        step = trainer(0.05)
        for batch in DataLoader(Samples(read=read), num_workers=1, multiprocessing_context="fork"): step(batch)
    """
    job = launch(source, ranks=0)
    assert verdict_of(job, None) == ("dead", "exited_early", [0])
    assert "Raised" not in assert_says(job, r"worker \(pid \d+\) was killed by signal: Killed")
    assert job.incidents()[0]["ranks"][0]["where"] is None
