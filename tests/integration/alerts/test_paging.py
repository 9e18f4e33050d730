"""A real job under `run`, scraped by a real Prometheus that pages through a real Alertmanager."""

import socket

import pytest

from tests.support.monitoring import monitoring
from tests.support.waiting import wait_for

PROGRAM = """
import time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from kit import Samples, join, told, trainer

rank = join()

def read_sample(index):
    while rank == 1 and told("block") and not told("resume"):
        time.sleep(0.5)

train_step = trainer(seconds=0.02)
for batch in DataLoader(Samples(read=read_sample), batch_size=4, num_workers=1):
    train_step(batch)
    done = torch.tensor(float(told("finish")))
    dist.all_reduce(done)
    if done:
        break
dist.destroy_process_group()
"""


@pytest.fixture
def job(launch, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    return launch(tmp_path / "train.py", job="paging", stall_after=5, page_after=5)


def scraped_steps(stack):
    return stack.value("min(train_steps_total) and on () count(train_steps_total) == 2") or 0


def test_a_blocked_dataset_is_one_page_that_names_it_and_one_resolution(job, tmp_path):
    with monitoring(tmp_path, [f"{job.host}:{job.port}"]) as stack:
        job.until(lambda: scraped_steps(stack) > 10)
        job.tell("block")
        page = job.until(stack.pages)[0]
        job.tell("resume")
        job.until(lambda: stack.pages("resolved"))

        assert page.description.startswith(f"rank 1 on {socket.gethostname()}: dataloader in read_sample (train.py:")
        assert "1 waiting in all_reduce (rank 0)" in page.description
        assert page.labels == {"alertname": "TrainingStalled", "severity": "critical", "train_job": "paging"}
        assert [each.status for each in stack.received] == ["firing", "resolved"]
        assert stack.rule_errors() == {}


def test_a_clean_finish_sends_nothing(job, tmp_path):
    with monitoring(tmp_path, [f"{job.host}:{job.port}"]) as stack:
        job.until(lambda: scraped_steps(stack) > 10)
        job.tell("finish")
        assert job.wait() == 0, job.log
        job.close()  # as Slurm or a container would, so that only the scrape which `run` waited for saw the end

        # By now a job that had merely vanished would have TrainingJobDown pending.
        gone = (
            "count_over_time(train_job:world_size:last[3s]) >= 2 unless last_over_time(train_job:world_size:recent[3s])"
        )
        wait_for(lambda: stack.query(gone))
        assert stack.query("ALERTS") == []
        assert stack.value('train_job:ended_ranks:last{status="finished"}') == 2
        assert stack.received == []
