"""The job of docs/tutorial.md prints what that page shows, and the page's fix makes it finish."""

import re
import signal
import socket
import subprocess
from pathlib import Path

from tests.support.jobs import BIN

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "hanging_job.py"
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
VERDICT, PAGE, EVIDENCE, REPORT_END, HEALTHY_RUN = re.findall(r"```text\n(.*?)```", TUTORIAL, re.DOTALL)
# What differs between runs, or between versions of Python and torch. The example's own line numbers must match.
VARYING = (
    r"\d+ (s|min)\b|\d+%|pid \d+|127\.0\.0\.1:\d+|\d{4}-\d\d-\d\d [\d:]+|Evidence: .*|The rest: .*"
    r"|\((?![^)]*hanging_job)\S+\.py:\d+\)|\d+ library frames|\d+ steps \(.*\)"
)


def missing_lines(shown, printed):
    def lines(text):
        text = text.replace(f"on {socket.gethostname()}", "on node-1").replace(f"{ROOT}/", "")
        return [re.sub(VARYING, "...", line).strip() for line in text.splitlines()]

    # The watcher announces its address only if rank 0 has attached by the time that it opens its port.
    printed_lines = {*lines(printed), "train-exporter: watching job clips at http://.../", "...", ""}
    return [line for line in lines(shown) if line not in printed_lines]


def train_exporter(*arguments):
    return subprocess.run([BIN / "train-exporter", *arguments], capture_output=True, text=True, timeout=60).stdout


def test_the_hang_is_explained_as_the_tutorial_shows(launch):
    job = launch(EXAMPLE, job="clips", stall_after=8)
    job.until(lambda: "Evidence:" in job.log)
    assert missing_lines(VERDICT, job.log) == [], job.log

    (culprit,) = job.metrics_when(lambda metrics: metrics.select("train_culprit_info")).select("train_culprit_info")
    assert PAGE.startswith("rank {rank} on node-1: {cause} in {where}.".format(**culprit.labels))

    job.until(lambda: not missing_lines(EVIDENCE, train_exporter("diagnose", f"127.0.0.1:{job.port}")), 30)

    job.process.send_signal(signal.SIGINT)
    job.wait()
    job.incident(lambda incident: incident["outcome"] == "ended")
    report = train_exporter("report", *job.folder.glob("train-incidents/clips_*.json"))
    assert missing_lines(EVIDENCE + REPORT_END, report) == [], report


def test_the_tutorials_fix_lets_the_job_finish(launch, tmp_path):
    diff = re.search(r"```diff\n(.*?)```", TUTORIAL, re.DOTALL)[1].splitlines(keepends=True)
    bug, fix = ("".join(line[1:] for line in diff if line[0] == sign) for sign in "-+")
    assert bug in EXAMPLE.read_text()
    fixed = tmp_path / EXAMPLE.name
    fixed.write_text(EXAMPLE.read_text().replace(bug, fix))

    job = launch(fixed, job="clips")
    assert job.wait() == 0, job.log
    *steady, _advice = HEALTHY_RUN.splitlines()  # the advice depends on how fast the machine is
    assert missing_lines("\n".join(steady), job.log) == [], job.log
    assert job.incidents() == []
