"""A real job for each cause of a stall or a death. The limit is short; nothing else differs from the defaults."""

import os
import textwrap

import pytest

from tests.support.jobs import PROGRAMS

JOB = """
{definitions}
def train(rank):
    step = trainer(0.01)
    loader = DataLoader(Samples(read={read}), num_workers={workers}, multiprocessing_context={context})
    for number, batch in enumerate(loader):
        if number == {at} and rank == 1:
            report("fault", os.getpid())
            fault()
        step(batch)

fork_ranks(train, {ranks})
"""

# By name: the code of `fault`, which rank 1 calls, and the kind, cause, culprits and function to report.
FAULTS = {
    "sleeping": ("def fault(): time.sleep(3600)", "stall", "user_code", [1], "fault"),
    "checkpoint": (
        """
        class DeadMount:
            def write(self, data): threading.Event().wait()
            def flush(self): pass
        def fault(): torch.save({}, DeadMount())
        """,
        *("stall", "checkpoint", [1], "write"),
    ),
    "gil": ("import ctypes\ndef fault(): ctypes.PyDLL(None).sleep(3600)", "stall", "frozen", [1], "fault"),
    "suspended": ("def fault(): os.kill(os.getpid(), signal.SIGSTOP)", "stall", "frozen", [1], "fault"),
    "stray_barrier": ("def fault(): dist.barrier()", "stall", "collective_mismatch", [1], "fault"),
    "stray_recv": ("def fault(): dist.recv(torch.zeros(1), 0)", "stall", "collective_mismatch", [1], "fault"),
    "early_irecv": (
        "def fault():\n    posted = dist.irecv(torch.zeros(1), 0)\n    time.sleep(3600)",
        *("stall", "user_code", [1], "fault"),
    ),
    "raises": ("def fault(): int('n/a')", "dead", "exited_early", [1], "fault"),
    "returns": ("def fault(): sys.exit(0)", "dead", "exited_early", [1], None),
    "exits_with_an_error": ("def fault(): sys.exit(3)", "dead", "exited_early", [1], "fault"),
    "exits_at_once": ("def fault(): os._exit(0)", "dead", "exited_early", [1], None),
    "killed": ("def fault(): os.kill(os.getpid(), signal.SIGKILL)", "dead", "dead", [1], None),
}


def faulty_job(definitions, at=5, ranks=3, read=None, workers=0):
    context = '"fork"' if workers else None
    return JOB.format(
        definitions=textwrap.dedent(definitions), at=at, ranks=ranks, read=read, workers=workers, context=context
    )


def verdict_of(job, function):
    """The first incident, once it has the expected function or long enough has passed."""
    job.incident()
    if function:
        job.until(
            lambda: function in [(rank["where"] or {}).get("function") for rank in job.incidents()[0]["ranks"]], 30
        )
    incident = job.incidents()[0]
    return incident["kind"], incident["cause"], incident["culprits"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_culprit_its_cause_and_its_function_are_named(launch, name):
    definitions, kind, cause, culprits, function = FAULTS[name]
    job = launch(faulty_job(definitions), ranks=0, stall_after=3)
    assert verdict_of(job, function) == (kind, cause, culprits)
    job.metrics_when(lambda metrics: metrics.value("train_culprit_info", rank=1, cause=cause))
    job.until(lambda: "rank 1 on " in job.log)


def test_a_mismatch_is_named_in_steps_so_fast_that_ddp_goes_untimed(launch):
    source = faulty_job("def fault(): dist.barrier()", at=200).replace("trainer(0.01)", "trainer()")
    job = launch(source, ranks=0, stall_after=3)
    assert verdict_of(job, "fault") == ("stall", "collective_mismatch", [1])
    assert "wait in all_reduce" in job.incidents()[0]["summary"]


def test_a_blocked_loader_worker_is_named_with_its_line_and_recovery_is_noted(launch):
    definitions = """
        def read_sample(index):
            if index == 9 and os.getppid() == RANK_1.value:
                wait_until_told("resume")
        RANK_1 = mp.Value("i", 0)
        def fault(): RANK_1.value = os.getpid()
    """
    job = launch(faulty_job(definitions, at=0, ranks=2, read="read_sample", workers=2), ranks=0, stall_after=3)
    assert verdict_of(job, "wait_until_told") == ("stall", "dataloader", [1])
    job.until(lambda: "Worker 1 (pid" in job.log and "Rank 0 waits for it in all_reduce #" in job.log)
    assert job.incidents()[0]["timeout_seconds"] == 1800
    job.tell("resume")
    assert job.incident(lambda incident: incident["resolved_at"])["cause"] == "dataloader"
    job.metrics_when(lambda metrics: not metrics.select("train_culprit_info"))
    job.until(lambda: "Recovered" in job.log)


@pytest.mark.parametrize(
    ("fault", "loop", "verdict"),
    [
        ("int('n/a')", "for batch in loader: step(batch)", ("dead", "exited_early", [0])),
        ("time.sleep(3600)", "while True: step(prefetched.get())", ("stall", "dataloader", [0])),
    ],
    ids=["raises", "blocks behind a prefetching thread"],
)
def test_a_workers_own_line_is_named(launch, fault, loop, verdict):
    source = f"""
        import queue
        def read_sample(index):
            if index == 9:
                {fault}
        loader = DataLoader(Samples(read=read_sample), num_workers=2, multiprocessing_context="fork")
        step, prefetched = trainer(), queue.Queue(2)
        if "prefetched" in {loop!r}:
            threading.Thread(target=lambda: [prefetched.put(batch) for batch in loader]).start()
        {loop}
    """
    assert verdict_of(launch(source, ranks=0, stall_after=3), "read_sample") == verdict


def test_ranks_started_by_hand_are_one_job_even_with_collectives_on_a_helper_thread(launch):
    source = """
        import subprocess
        from concurrent.futures import ThreadPoolExecutor
        def fault(): time.sleep(3600)
        if len(sys.argv) == 1:
            other = subprocess.Popen([sys.executable, __file__, "1"])
        rank, step, pool = join(len(sys.argv) - 1), trainer(), ThreadPoolExecutor(1)
        step()
        if rank == 1:
            fault()
        pool.submit(dist.all_reduce, torch.ones(1)).result()
    """
    assert verdict_of(launch(source, ranks=0, stall_after=3), "fault") == ("stall", "user_code", [1])


def test_a_collective_that_all_have_entered_blames_nobody(launch):
    source = """
        import ctypes, socket, struct
        def train(rank):
            step = trainer()
            step()
            dist.barrier()
            drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
            report("idle", rank=rank)
            while not (FOLDER / f"idle-{1 - rank}.report").exists():
                time.sleep(0.01)
            for fd in map(int, os.listdir("/proc/self/fd")):
                if "socket:" in os.path.realpath(f"/proc/self/fd/{fd}"):
                    link = socket.socket(fileno=fd)
                    if link.family != socket.AF_UNIX:
                        link.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all)))
                    link.detach()
            while True:
                step()
        fork_ranks(train)
    """
    assert verdict_of(launch(source, ranks=0, stall_after=3), None) == ("stall", "collective_stuck", [])


def test_a_rank_that_never_starts_is_named_by_the_rendezvous(launch):
    source = """
        ranks = [mp.get_context("fork").Process(target=join, args=(rank, 3)) for rank in (0, 2)]
        for process in ranks:
            process.start()
    """
    assert verdict_of(launch(source, ranks=0, stall_after=3, grace=4), None) == ("stall", "rendezvous", [1])


def test_half_of_a_subgroups_own_timeout_is_reported_before_the_first_step(launch):
    source = """
        import datetime
        def tokenise(): time.sleep(3600)
        def train(rank):
            group = dist.new_group(timeout=datetime.timedelta(seconds=16))
            tokenise() if rank == 0 else dist.barrier(group)
        fork_ranks(train, timeout=datetime.timedelta(hours=2))
    """
    job = launch(source, ranks=0)
    assert verdict_of(job, "tokenise") == ("near_timeout", "user_code", [0])
    assert job.incidents()[0]["timeout_seconds"] == 16


def test_a_crash_behind_a_finally_names_the_rank_that_raised(launch):
    source = """
        rank, step = join(), trainer(0.01)
        def parse_label(): return int("n/a")
        try:
            for number in itertools.count():
                if (number, rank) == (5, 1):
                    parse_label()
                step()
        finally:
            dist.destroy_process_group()
            time.sleep(rank)  # the victim's error is then the first to be printed
    """
    job = launch(source)
    assert verdict_of(job, "parse_label") == ("dead", "exited_early", [1])
    assert job.wait() == 1
    assert len(job.incidents()) == 1


def test_a_crash_before_the_watcher_is_up_is_one_attempt_with_both_ranks(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "while 'train-exporter-watcher' in sys.orig_argv and not os.path.exists(__file__ + '.go'): time.sleep(0.05)"
    )
    source = """
        def train(rank):
            step = trainer()
            for number in range(5):
                fault() if (number, rank) == (2, 1) else step()
        def fault(): raise ValueError("n/a")
        fork_ranks(train)
    """
    job = launch(source, ranks=0, attach="variable", env={"PYTHONPATH": f"{tmp_path}:{PROGRAMS}"})
    assert job.wait() == 1
    (tmp_path / "sitecustomize.py.go").touch()
    assert verdict_of(job, "fault") == ("dead", "exited_early", [1])
    assert job.metrics_when(lambda metrics: metrics.value("train_culprit_info")).by_rank("train_rank_up") == {
        0: 0,
        1: 0,
    }
    assert len(job.incidents()) == 1


def test_without_ptrace_the_rank_takes_its_own_stacks_and_says_so(launch):
    definitions = "import ctypes\ndef fault():\n    ctypes.CDLL(None).prctl(4, 0)  # not dumpable\n    time.sleep(3600)"
    prefix = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    job = launch(faulty_job(definitions, ranks=2), ranks=0, stall_after=3, prefix=prefix)
    assert verdict_of(job, "fault") == ("stall", "user_code", [1])
    job.until(lambda: "the rank took its own" in job.log)


def test_a_refused_collective_that_the_script_caught_is_no_wait(launch):
    job = launch(
        """
        def recover():
            threading.Event().wait()

        rank, step = join(), trainer(seconds=0.02)
        for number, batch in enumerate(DataLoader(Samples(), batch_size=4)):
            if rank == 1 and number == 30:
                try:
                    dist.all_gather([torch.ones(4)], torch.ones(4))  # one output is too few
                except (RuntimeError, ValueError):
                    recover()
            step(batch)
        """,
        stall_after=5,
    )
    incident = job.incident()
    assert (incident["cause"], incident["culprits"]) == ("user_code", [1])


def test_a_side_threads_collectives_do_not_hide_a_stall_in_the_backward_pass(launch):
    job = launch(
        """
        def beat(group):
            while True:
                dist.all_reduce(torch.ones(1), group=group)
                time.sleep(0.3)

        rank, model = join(), DDP(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        threading.Thread(target=beat, args=(dist.new_group(),), daemon=True).start()
        for number in itertools.count():
            loss = model(torch.ones(4)).sum()
            if rank == 1 and number == 30:
                loss.register_hook(lambda _: threading.Event().wait())
            loss.backward()
            optimizer.step()
        """,
        stall_after=4,
    )
    incident = job.incident()
    assert (incident["cause"], incident["culprits"]) == ("user_code", [1])
