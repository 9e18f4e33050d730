"""The commands on a real 2-rank job, found on this machine with no target."""

import json

from tests.support import evidence
from train_exporter.cli.main import main

PROGRAM = """
def read_sample(index):
    if rank == 1 and told("block"):
        wait_until_told("resume")

rank = join()
train_step = trainer(0.02)
for batch in DataLoader(Samples(read=read_sample), batch_size=4, num_workers=1):
    train_step(batch)
"""


def test_a_protected_local_job_is_diagnosed_with_no_flags_and_reported_afterwards(launch, tmp_path, capsys):
    name, (files, _) = f"protected-{tmp_path.parent.name}", evidence.security_files(tmp_path, "elsewhere.example")
    job = launch(PROGRAM, job=name, stall_after=3, **files)

    def run(*arguments):
        return main(list(arguments)), capsys.readouterr().out

    def verdict():
        return json.loads(run("diagnose", "--job", name, "--json")[1])

    job.until(lambda: "2 ranks running" in verdict().get("summary", ""))
    job.tell("block")
    job.incident(lambda incident: incident["cause"] == "dataloader" and incident["ranks"][0]["where"])
    status, text = run("diagnose", "--job", name)
    assert status == 1
    assert "Worker 0 of rank 1" in text
    assert "read_sample (" in text
    assert "withheld" not in text

    job.tell("resume")
    job.incident(lambda incident: incident["cause"] == "dataloader" and incident["resolved_at"])
    reports = [run("report", str(path))[1] for path in (job.folder / "train-incidents").glob("*.json")]
    assert any("read_sample (" in text and "training resumed" in text for text in reports)
