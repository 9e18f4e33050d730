"""A script that does not look for us cannot tell that we are there."""

import re
import subprocess

import pytest

from tests.support.jobs import PROGRAMS, Job

pytestmark = pytest.mark.xdist_group("ordinary")

PROGRAM = PROGRAMS / "ordinary_cases.py"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = [Job(tmp_path_factory.mktemp("ordinary"), PROGRAM, ranks=0, attach=attach) for attach in (None, "run")]
    yield jobs
    for job in jobs:
        job.close()


@pytest.mark.parametrize("case", re.findall(r"^def (case_\w+)", PROGRAM.read_text(), re.MULTILINE))
def test_on_is_the_same_as_off(jobs, case):
    without, watched = (job.report("cases")[case] for job in jobs)
    assert without[0] == "returned"
    assert watched == without


def test_those_cases_were_watched(jobs):
    metrics = jobs[1].finish()
    assert metrics.value("train_batches_total") > 200  # an interrupted hook must not stop the count
    assert metrics.value("train_phase_seconds_total", phase="checkpoint") > 0
    assert not metrics.select("train_exporter_probe_errors_total")


@pytest.mark.parametrize("moment", ["_convert_installed", "replace_everywhere"])  # before and after it has its relay
def test_a_handler_that_raises_while_we_attach_leaves_us_whole(launch, moment):
    source = f"""
        import train_exporter
        def time_out(*_): raise TimeoutError
        def is_interrupted(action, function):
            def alarm(frame, event, _):
                if event == "call" and frame.f_code.co_name == function:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGALRM)
            sys.setprofile(alarm)
            try:
                action()
            except TimeoutError:
                return True
        signal.signal(signal.SIGALRM, time_out)
        first_batch = lambda: list(DataLoader(Samples(1)))
        in_start = is_interrupted(train_exporter.start, "{moment}")
        report("raised", [in_start, is_interrupted(first_batch, "identify")])
        step = trainer()
        for batch in DataLoader(Samples(5)):
            step(batch)
    """
    job = launch(source, ranks=0, attach=None)
    assert job.report("raised") == [True, True]
    metrics = job.finish()
    assert (metrics.value("train_steps_total"), metrics.value("train_batches_total")) == (5, 5)


def test_a_mistake_in_our_bookkeeping_never_reaches_a_wait(launch):
    source = """
        from unittest.mock import patch
        from train_exporter.rank.probes.collectives.tracker import Tracker
        rank, sums = join(), []
        for method in ("show_blocked", "show_unblocked", "finish"):
            work = dist.all_reduce(total := torch.ones(1), async_op=True)
            with patch.object(Tracker, method, side_effect=KeyError("ours")):
                sums.append([work.wait(), total.item()])
        report("sums", sums)
        dist.destroy_process_group()
    """
    job = launch(source)
    assert job.report("sums") == [[True, 2.0]] * 3
    assert job.finish().value("train_exporter_probe_errors_total", probe="collectives") >= 1


def test_step_still_counts_in_compiled_code_that_allows_a_graph_break(launch):
    source = """
        import train_exporter
        @torch.compile(backend="eager")
        def step(tensor):
            train_exporter.step(samples=4)
            return tensor.sin()
        for _ in range(3):
            step(torch.ones(1))
    """
    metrics = launch(source, ranks=0).finish()
    assert (metrics.value("train_steps_total"), metrics.value("train_samples_total")) == (3, 12)


def test_near_its_limit_of_address_space_a_rank_is_left_alone(launch):
    source = """
        import mmap, resource
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
        list(DataLoader(Samples(4)))
        mmap.mmap(-1, 180 << 20)
    """
    job = launch(source, ranks=0)
    assert job.wait() == 0, job.log
    assert job.log.count("address space, so the exporter stays off") == 1


def test_python_dash_i_is_watched_until_its_prompt_appears(launch):
    source = """
        step = trainer()
        for _ in range(5):
            step()
        wait_until_told("go on")
    """
    interactive = ["sh", "-c", 'python=$1; shift; exec "$python" -i "$@"', "sh"]
    options = {"attach": "variable", "prefix": interactive, "popen": {"stdin": subprocess.PIPE}, "stall_after": 2}
    job = launch(source, ranks=0, **options)
    assert job.incident()["cause"] == "user_code"
    job.tell("go on")
    job.incident(lambda incident: incident["resolved_at"])
    job.process.stdin.close()
