"""Jobs that stop before a process has become a rank, or before their first step."""

import subprocess

from tests.integration.causes.test_stalls import verdict_of
from tests.integration.causes.test_stories import assert_says


def script(tmp_path, source):
    """A script that does not import torch."""
    (path := tmp_path / "prepare.py").write_text(source)
    return path


def test_a_script_that_blocks_first_gets_a_verdict_and_metrics_and_then_its_own_watcher(launch):
    source = """
        def fetch(): (FOLDER / "data").read_text()
        os.mkfifo(FOLDER / "data"), fetch()
        step = trainer(0.01)
        while True: step()
    """
    job = launch(source, ranks=0, stall_after=3, grace=6)
    assert verdict_of(job, "fetch") == ("stall", "user_code", [0])
    assert_says(job, "while starting", f"Blocked on: {job.folder}/data")
    metrics = job.metrics_when(lambda metrics: metrics.value("train_culprit_info", rank=0))
    assert not metrics.select("train_watcher_world_size")  # the alert rules would miss that job once it is renamed
    (job.folder / "data").write_text("here")
    job.steps_reach(3, ranks=1)
    assert job.incident(lambda incident: incident["resolved_at"])["outcome"] == "resumed"


def test_a_prompt_does_not_sit_out_grace(launch, tmp_path):
    job = launch(
        script(tmp_path, "def ask(): input()\nask()"), ranks=0, stall_after=3, popen={"stdin": subprocess.PIPE}
    )
    assert verdict_of(job, "ask") == ("stall", "user_code", [0])
    assert_says(job, "typed input")
    job.process.stdin.close()


def test_a_start_up_that_works_for_longer_than_grace_is_no_stall(launch, tmp_path):
    source = "import time\ntime.sleep(4)\nend = time.time() + 8\nwhile time.time() < end: sum(range(10000))"
    job = launch(script(tmp_path, source), ranks=0, stall_after=3, grace=7)
    assert job.wait() == 0
    assert not job.incidents(), job.log


def test_a_launcher_that_waits_for_another_node_is_named_with_its_address(launch):
    job = launch("", launcher=["--nnodes", "2"], stall_after=3, grace=6)
    assert verdict_of(job, None) == ("stall", "rendezvous", [])
    assert_says(job, rf"for 2 nodes at 127\.0\.0\.1:{job.env['KIT_PORT']}", "cannot reach that address")
    job.metrics_when(lambda metrics: metrics.select("train_incident_seconds", cause="rendezvous"))


def test_a_rank_that_never_comes_to_the_rendezvous_has_its_line_named(launch):
    source = """
        def log_in(): input()
        if os.environ["RANK"] == "1": log_in()
        join()
    """
    job = launch(source, stall_after=3, popen={"stdin": subprocess.PIPE})
    assert verdict_of(job, "log_in")[::2] == ("stall", [1])
    job.process.stdin.close()
