"""What the watcher does about a stall, beyond naming it."""

import json
import subprocess
from http.server import BaseHTTPRequestHandler

import psutil
import pytest

from tests.support.jobs import BIN
from tests.support.monitoring import serving
from tests.support.waiting import free_port


@pytest.fixture
def receiver():
    messages = []

    class Recorder(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with serving(Recorder) as address:
        yield f"http://{address}/hook", messages


def test_abort_lets_torchrun_restart_a_hung_job_which_then_finishes(launch, receiver):
    source = """
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store-{attempt}", rank=rank, world_size=2)
        step = trainer()
        for number in range(10):
            if (attempt, rank, number) == ("0", 1, 5):
                os.kill(os.getpid(), signal.SIGSTOP)
            step()
        dist.destroy_process_group()
    """
    url, messages = receiver
    bystander = subprocess.Popen(["sleep", "600"])
    try:
        job = launch(
            source, launcher=["--max-restarts", "1"], stall_after=3, page_after=1, on_stall="abort", notify=url
        )
        metrics = job.finish()
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    (incident,) = job.incidents()
    assert (incident["cause"], incident["culprits"]) == ("frozen", [1])
    assert incident["resolved_at"] > incident["detected_at"]
    assert metrics.by_rank("train_steps_total") == {0: 10, 1: 10}
    assert {sample.labels["train_job"] for sample in metrics.samples} == {incident["job"]}
    assert metrics.value("train_watcher_attempt") == 1
    assert [message["status"] for message in messages] == ["firing", "resolved"]


def test_a_culprit_that_is_visibly_working_is_neither_paged_nor_aborted(launch, receiver):
    source = """
        import zlib
        def preprocess():
            while True:
                zlib.compress(os.urandom(100_000))
        step = trainer()
        step()
        preprocess()
    """
    url, messages = receiver
    job = launch(source, ranks=0, stall_after=6, page_after=1, on_stall="abort", notify=url)
    metrics = job.metrics_when(lambda metrics: (metrics.value("train_incident_seconds") or 0) > 4)
    assert metrics.value("train_incident_page_due") == 0
    assert (job.process.poll(), messages) == (None, [])
    assert "train_exporter.phase(" in job.log


def test_an_unwritable_incident_folder_loses_no_verdict(launch):
    job = launch(
        "trainer()()\ntime.sleep(3600)", ranks=0, stall_after=2, incident_dir="/proc/nowhere", job='a"b<c>$(x)'
    )
    metrics = job.metrics_when(
        lambda m: m.value("train_culprit_info") and m.value("train_exporter_collector_errors_total")
    )
    assert metrics.select("train_culprit_info")[0].labels["train_job"] == 'a"b<c>$(x)'
    job.until(lambda: "Stalled for" in job.log and "cannot" in job.log)


def test_the_demo_shows_its_verdict_and_leaves_no_rank_behind(tmp_path):
    env = {"PATH": str(BIN), "KIT_FOLDER": str(tmp_path), "TRAIN_EXPORTER_LISTEN": str(free_port())}
    demo = subprocess.run([BIN / "train-exporter", "demo"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "rank 1 on " in demo.stdout
    assert "in read_sample (train.py:" in demo.stdout
    assert "still working" not in demo.stdout
    left = [
        p
        for p in psutil.process_iter(["environ", "cmdline"])
        if (p.info["environ"] or {}).get("KIT_FOLDER") == str(tmp_path)
    ]
    for process in left:
        process.kill()
    assert all("train-exporter-watcher" in process.info["cmdline"] for process in left)
    assert not list(tmp_path.iterdir())
