"""Jobs that look stalled, or broken, and are not."""

import signal
import subprocess


def test_pauses_that_are_no_stall_raise_nothing(launch):
    source = """
        import train_exporter
        class SlowStorage:
            def __init__(self): self.file = open(FOLDER / "checkpoint", "wb", buffering=0)
            def flush(self): pass
            def write(self, data):
                time.sleep(len(data) / 500_000)
                return self.file.write(data)
        def train(rank):
            step = trainer()
            step(), step()
            if rank == 0:
                with train_exporter.phase("prepare", limit_seconds=60):
                    time.sleep(6)
            step()
            if rank == 0:
                torch.save([torch.zeros(12_500) for _ in range(60)], SlowStorage())
            step()
            if rank == 1:
                for batch in DataLoader(Samples(60)):
                    time.sleep(0.1)
            step()
            dist.destroy_process_group()
            time.sleep(6 * rank)
            os._exit(0)
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=4)
    assert job.finish().value("train_rank_state", state="finished") == 2
    assert not job.incidents(), job.log


def test_a_cancelled_job_is_no_incident(launch):
    job = launch("join(); step = trainer(0.01)\nwhile True: step()", attach="variable")
    job.steps_reach(3)
    job.process.send_signal(signal.SIGTERM)
    job.metrics_when(lambda metrics: metrics.value("train_rank_state", state="cancelled") == 2)
    job.wait()
    assert not job.incidents(), job.log


def test_ranks_that_handle_a_cancellation_a_step_apart_are_no_incident(launch):
    source = """
        def train(rank):
            stopping, step = [], trainer(0.01)
            signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
            for number in itertools.count():
                if number == 5:
                    signal.raise_signal(signal.SIGTERM)
                if stopping and number >= 5 + rank:
                    break
                step()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=3)
    job.wait()
    job.metrics_when(lambda metrics: metrics.value("train_rank_state", state="cancelled") == 2)
    assert not job.incidents(), job.log


def test_the_limit_learns_from_silence_but_not_from_waiting_for_a_busy_peer(launch):
    source = """
        def train(rank):
            step = trainer()
            for _ in range(5):
                step()
            time.sleep(1.5)
            for batch in DataLoader(Samples(90 * rank)):
                time.sleep(0.1)
            for _ in range(25):
                step(), time.sleep(0.1)
            report("evaluated")
            wait_until_told("pause")
            time.sleep(8)
            while True:
                step()
        fork_ranks(train)
    """
    job = launch(source, ranks=0)
    job.report("evaluated")
    assert job.metrics().by_rank("train_stall_limit_seconds") == {0: 15, 1: 15}
    job.tell("pause")
    job.metrics_when(lambda metrics: metrics.value("train_stall_limit_seconds", rank=0) >= 24)


def test_a_prompt_that_waits_for_its_user_is_no_stall(launch):
    job = launch(
        "os.execv(sys.executable, [sys.executable, '-i'])", ranks=0, stall_after=1, popen={"stdin": subprocess.PIPE}
    )
    job.process.stdin.write(b"from kit import *\nstep = trainer()\nstep(); step()\n1 / 0\n")
    job.process.stdin.flush()
    began = sum(job.steps_reach(2, ranks=1).by_rank("train_phase_seconds_total").values())
    job.metrics_when(lambda metrics: metrics.value("train_phase_seconds_total") > began + 5)
    job.process.stdin.write(b"step()\n")
    job.process.stdin.close()
    assert job.finish().value("train_steps_total") == 3
    assert not job.incidents(), job.log
