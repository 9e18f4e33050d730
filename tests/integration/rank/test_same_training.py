"""The first law: training is the same with us as without us."""

import signal
import subprocess

from tests.support.waiting import wait_for

FIFTY_STEPS = """
    import hashlib, random
    def train(rank):
        torch.manual_seed(rank), random.seed(rank)
        layers = [torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), torch.nn.Linear(16, 1)]
        model = DDP(torch.nn.Sequential(*layers))
        optimizer = torch.optim.AdamW(model.parameters())
        samples = torch.randn(200, 8)
        for batch in DataLoader(samples, 4, shuffle=True, num_workers=1, multiprocessing_context="fork"):
            optimizer.zero_grad()
            (model(batch).square().mean() * random.random()).backward()
            optimizer.step()
        weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
        report("weights", hashlib.sha256(weights).hexdigest())
    fork_ranks(train)
"""

COMPILED = """
    from torch._dynamo.utils import counters
    def train(rank):
        model = DDP(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)))
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend="aot_eager")
        def step(batches):
            loss = model(next(batches)).square().mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach(), async_op=True).wait()
        whole = torch.compile(lambda x: (dist.all_reduce(x), x + 1)[1], backend="aot_eager", fullgraph=True)
        batches = iter(DataLoader(Samples(), batch_size=4))
        for _ in range(40):
            step(batches)
            whole(torch.ones(2))
        breaks = sum(counters["graph_break"].values())
        report("compiles", [counters["frames"]["total"], breaks, counters["stats"]["unique_graphs"]])
    fork_ranks(train)
"""


def test_weights_after_fifty_ddp_steps_are_bit_identical(launch):
    without, watched = (launch(FIFTY_STEPS, ranks=0, attach=attach) for attach in (None, "run"))
    assert watched.finish().by_rank("train_steps_total") == {0: 50, 1: 50}
    assert without.wait() == 0
    assert [watched.report("weights", rank) for rank in (0, 1)] == [without.report("weights", rank) for rank in (0, 1)]


def test_we_add_no_compiled_frame_graph_break_or_graph(launch):
    without, watched = (launch(COMPILED, ranks=0, attach=attach) for attach in (None, "run"))
    assert watched.finish().by_rank("train_steps_total") == {0: 40, 1: 40}
    (frames, breaks, graphs), (usual_frames, usual_breaks, usual_graphs) = (
        job.report("compiles") for job in (watched, without)
    )
    assert (frames <= usual_frames, breaks <= usual_breaks, graphs) == (True, True, usual_graphs)


def test_errors_and_ops_that_nobody_waits_for_are_as_without_us(launch):
    source = """
        rank, errors = join(), []
        class Broken(Samples):
            def __getitem__(self, index): raise KeyError("broken")
        for mistake in (
            lambda: dist.all_reduce(torch.ones(2, dtype=torch.uint16)),
            lambda: dist.group.WORLD.allreduce("no tensor"),
            lambda: next(iter(DataLoader(Broken()))),
            lambda: torch.ones(2).sum().backward(),
            lambda: torch.load("missing"),
        ):
            try:
                mistake()
            except Exception as error:
                errors.append([type(error).__name__, str(error)[:40]])
        report("errors", errors)
        for work in [dist.all_reduce(torch.ones(1000), async_op=True) for _ in range(6)][:1]:
            work.wait()
        dist.barrier()
        dist.destroy_process_group()
    """
    without, watched = (launch(source, attach=attach) for attach in (None, "run"))
    assert (without.wait(), watched.wait()) == (0, 0)
    assert len(without.report("errors")) == 5
    assert watched.report("errors") == without.report("errors")


def test_a_signals_exception_is_never_lost_in_our_hooks_nor_breaks_a_reduction(launch):
    source = """
        import gc
        class Preempted(Exception): pass
        def preempt(*_): raise Preempted
        def interrupted(work, seconds):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                work()
                time.sleep(5)
            except Preempted:
                return True
        def train(rank):
            assert signal.signal(signal.SIGALRM, preempt) == signal.SIG_DFL
            assert signal.getsignal(signal.SIGALRM) is preempt
            model = DDP(torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(3))), bucket_cap_mb=1)
            heap = [[] for _ in range(300_000)]
            for _ in range(2):
                model(torch.randn(2, 1000)).sum().backward()
            caught = [interrupted(gc.collect, 0.002), interrupted(model(torch.randn(2000, 1000)).sum().backward, 0.01)]
            model(torch.randn(2, 1000)).sum().backward()
            del heap
            for number in range(300):
                next(batches := iter(DataLoader(Samples())))
                caught.append(interrupted(lambda: [next(batches) for _ in range(50)], 0.0001 + number * 1e-6))
            report("caught", all(caught))
        fork_ranks(train, 1)
    """
    job = launch(source, ranks=0)
    assert job.wait() == 0, job.log
    assert job.report("caught")
    assert "not affected" not in job.log


def test_ctrl_c_ends_a_piped_job_at_once_and_nothing_of_ours_is_left(launch):
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    job = launch("step = trainer(0.01)\nwhile True: step()", ranks=0, popen=pipe)
    job.steps_reach(3, ranks=1)
    watcher = job.watcher()
    job.process.send_signal(signal.SIGINT)
    output = job.process.stdout.read()  # as `| tee` does, which ends when all writers have gone
    assert watcher.is_running(), "the pipe must close while the watcher still serves how the job ended"
    assert (job.wait(), b"KeyboardInterrupt" in output) == (-signal.SIGINT, True)
    assert job.metrics().value("train_rank_state", state="cancelled") == 1
    wait_for(lambda: not job.processes(), 60)
    assert {path.name for path in job.folder.iterdir()} == {"log", "train.py"}
