"""Each framework's own program and launcher, with default settings. See programs/story.py for what a job does."""

import os
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.jobs import BIN
from tests.support.waiting import free_port

PROGRAMS = Path(__file__).parent / "programs"
STORY_LINES = (PROGRAMS / "story.py").read_text().splitlines()
HANG_LINE = next(number for number, line in enumerate(STORY_LINES, 1) if "# hangs here" in line)
STEPS = 9
SLOW = pytest.mark.slow, pytest.mark.timeout(900)


def by_torchrun(launch, program, env):
    return launch(program, env=env)


def by_itself(launch, program, env):
    return launch(program, ranks=0, env=env)


def by_accelerate(launch, program, env):
    # Only `--multi_gpu` starts several processes without MPI. The program then chooses the CPU.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return launch(BIN / "accelerate", ranks=0, env=env, args=["launch", *options, str(program)])


def by_deepspeed(launch, program, env):
    options = ["--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    env |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2"}
    return launch(BIN / "deepspeed", ranks=0, env=env, args=[*options, str(program)])


def by_mpirun(launch, program, env):
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    mpirun = ["mpirun", *as_root, "--oversubscribe", "--bind-to", "none", "-n", "2"]
    return launch(program, ranks=0, env=env, attach=None, prefix=[BIN / "train-exporter", "run", "--", *mpirun])


def case(name, start, marks=SLOW):
    return pytest.param(name, start, id=name, marks=marks)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        case("trainer", by_torchrun, marks=()),
        case("accelerate", by_accelerate, marks=()),
        case("lightning", by_itself),
        case("deepspeed", by_deepspeed),
        case("fsdp2", by_torchrun),
        case("pipeline", by_torchrun),
        case("compile", by_torchrun),
        case("torchdata", by_torchrun),
        case("mpirun", by_mpirun),
    ],
)
def test_steps_are_exact_pauses_are_quiet_and_a_hang_is_blamed_on_the_users_line(launch, tmp_path, name, start):
    with FileLock(tmp_path / "cache.lock"):
        env = {"HF_HUB_OFFLINE": "1", "STORY_LOCK": str(tmp_path / "cache.lock")}
        job = start(launch, PROGRAMS / f"with_{name}.py", env)
        job.until(lambda: job.process.poll() is not None or job.incidents(), 800)
        assert job.process.poll() is None, job.log
        assert (job.folder / "hang-1.report").exists(), f"a false alarm:\n{job.log}"
        metrics = job.metrics_when(lambda m: any(s.labels["where"] for s in m.select("train_culprit_info")), 30)
        [incident] = job.incidents()
        job.close()

    assert incident["detected_at"] > job.report("hang", rank=1), job.log
    assert (incident["kind"], incident["cause"], incident["culprits"]) == ("stall", "user_code", [1]), job.log
    [culprit] = metrics.select("train_culprit_info")
    assert culprit.labels["where"] == f"forward (story.py:{HANG_LINE})", job.log
    own_steps = {rank: job.report("steps", rank) for rank in (0, 1)}
    assert metrics.by_rank("train_steps_total") == own_steps == {0: STEPS, 1: STEPS}
    assert metrics.value("train_phase_seconds_total", rank=0, phase="checkpoint") > 0
    assert not metrics.value("train_exporter_probe_errors_total"), job.log
