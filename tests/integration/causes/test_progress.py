"""What counts as the loop's progress, and what as work, in real jobs."""

import time

import psutil
import pytest

from tests.integration.causes.test_stalls import verdict_of
from tests.support.waiting import free_port

STEPS = """
    step = trainer(0.01)
    def steps(count=30):
        for _ in range(count): step()
    def hang(): threading.Event().wait()
"""


def test_forward_passes_peers_that_wait_outside_collectives_and_an_idle_rank_are_no_stall(launch):
    source = """
        def sample(model, seconds):
            end = time.monotonic() + seconds
            with torch.no_grad():
                while time.monotonic() < end:
                    model(torch.ones(2000, 8))
                    time.sleep(0.02)
        def train(rank):
            step = trainer()
            store = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]), 4, rank == 0)
            step(), step()
            if rank == 0:
                sample(step.model.module, 10)
                store.set("done", "1"), (FOLDER / "done").touch()
            elif rank == 1:
                store.wait(["done"])
            elif rank == 2:
                while not (FOLDER / "done").exists():
                    time.sleep(1)
            dist.barrier()
            if rank == 3:
                time.sleep(6)
            else:
                sample(step.model.module, 6)
            step()
        fork_ranks(train, 4)
    """
    job = launch(source, ranks=0, stall_after=4, env={"STORE_PORT": str(free_port())})
    assert job.finish().value("train_steps_total") == 12
    assert not job.incidents(), job.log


def test_no_side_thread_hides_a_stall_and_neither_does_a_loop_inside_one_forward_pass(launch):
    source = """
        import train_exporter
        class Spins(torch.nn.Module):
            def forward(self):
                while True:
                    time.sleep(0.001)
        def beside():
            model = torch.nn.Linear(8, 1)
            for batch in DataLoader(Samples()):
                with train_exporter.phase("monitor"), torch.no_grad():
                    model(batch), time.sleep(0.05)
        def estimate_loss(): return [Spins()() for _ in range(2)]
        step = trainer()
        step(), step()
        threading.Thread(target=beside, daemon=True).start()
        estimate_loss()
    """
    job = launch(source, ranks=0, stall_after=3)
    assert verdict_of(job, "forward") == ("stall", "user_code", [0])
    job.until(lambda: "called from estimate_loss (train.py:" in job.log)


def test_a_monitors_reads_do_not_pass_for_a_hung_checkpoints_bytes(launch):
    source = f"""{STEPS}
    import psutil
    def monitor():
        while True: psutil.Process().memory_maps(), time.sleep(0.5)
    def save(): torch.save(torch.ones(1 << 20), open(os.pipe()[1], "wb"))
    threading.Thread(target=monitor, daemon=True).start()
    steps(), save()
    """
    assert verdict_of(launch(source, ranks=0, stall_after=3), "save") == ("stall", "checkpoint", [0])


@pytest.mark.parametrize("batches", ["DataLoader(Samples(200))", "prefetched(DataLoader(Samples(200)))"])
def test_a_job_with_no_optimizer_is_running_and_its_hang_names_the_file(launch, batches):
    source = f"""
        import queue
        def prefetched(loader):
            ready = queue.Queue(2)
            threading.Thread(target=lambda: [ready.put(batch) for batch in loader], daemon=True).start()
            while True: yield ready.get()
        class Slow(torch.nn.Module):
            def forward(self, batch): time.sleep(0.03)
        def write(): open(FOLDER / "predictions", "w")
        os.mkfifo(FOLDER / "predictions")
        model = Slow()
        for number, batch in enumerate({batches}):
            model(batch)
            if number == 100: write()
    """
    job = launch(source, ranks=0, stall_after=3)
    assert verdict_of(job, "write") == ("stall", "user_code", [0])
    job.until(lambda: f"Blocked on: {job.folder}/predictions" in job.log)
    assert job.metrics().value("train_rank_state", state="running") == 1


def test_a_loop_that_only_communicates_is_a_stall_after_grace(launch):
    source = """
        def poll():
            while True: dist.all_reduce(torch.zeros(1))
        def train(rank):
            step = trainer()
            step(), step(), poll()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=2, grace=8)
    incident = job.incident(lambda incident: "only communicates" in incident["verdict"]["headline"])
    assert (incident["kind"], incident["culprits"], incident["ranks"][0]["where"]["function"]) == (
        "stall",
        [0, 1],
        "poll",
    )
    assert min(rank["progress_age_seconds"] for rank in incident["snapshot"]["ranks"]) > 8


def test_a_long_first_step_teaches_the_limit(launch):
    source = "import train_exporter\nwait_until_told('go')\ntrain_exporter.step()\ntime.sleep(3600)"
    job = launch(source, ranks=0)
    job.until(lambda: time.time() - psutil.Process(job.process.pid).create_time() > 10)
    job.tell("go")
    job.metrics_when(lambda metrics: (metrics.value("train_stall_limit_seconds") or 0) >= 24, 30)


def test_a_pause_raises_the_limit_at_its_own_line_and_nowhere_else(launch):
    source = f"""{STEPS}
    def upload(name): wait_until_told(name)
    steps(), upload("first"), steps(200), report("between"), upload("second"), steps(200), report("hung"), hang()
    """
    job = launch(source, ranks=0)
    job.incident()
    job.tell("first")
    job.report("between")
    job.metrics_when(lambda metrics: metrics.value("train_progress_age_seconds") > 17)
    assert job.metrics().value("train_stall_limit_seconds") > 22
    job.tell("second")
    job.report("hung")
    assert job.metrics().value("train_stall_limit_seconds") == 15
    assert len(job.incidents()) == 1
