"""Jobs under a real Slurm, found by a real Prometheus through discovery_dir."""

import os
import time
from pathlib import Path

import pytest

from tests.support.jobs import BIN, PROGRAMS
from tests.support.monitoring import SPEEDUP, monitoring
from tests.support.nodes import cluster
from tests.support.slurm import one_node_slurm
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

THE_EXAMPLE = ["--nodes=1", "--gpus-per-node=2", Path(__file__).parents[3] / "examples/slurm/train.sbatch", "train.py"]
A_TASK_FOR_EACH_RANK = ["--ntasks=2", "--wrap=srun train-exporter run -- python train.py"]
# A job that is taken for gone shows after 1 min unseen, 5 min of `for`, an evaluation and 1 min of group_wait.
JOB_DOWN_SECONDS = (60 + 300 + 15 + 60) / SPEEDUP
PROGRAM = """
from kit import *

if "RANK" in os.environ:
    rank = join()
else:
    rank = join(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
train_step, stop = trainer(0.1), torch.zeros(1)
while not stop:
    train_step()
    if rank == 1 and told("crash"):
        raise ValueError("bad batch")
    dist.all_reduce(stop.fill_(told("finish")))
dist.destroy_process_group()
"""


class Site:
    def __init__(self, slurm, stack, folder):
        self.slurm, self.stack, self.folder = slurm, stack, folder

    def submit(self, name, *arguments, port=29500):
        """Returns the job's id. It runs in a folder called `name`."""
        (folder := self.folder / name).mkdir()
        (folder / "train.py").write_text(PROGRAM)
        env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(PROGRAMS),
            "KIT_FOLDER": str(folder),
            "KIT_PORT": str(port),
            "TRAIN_EXPORTER_DISCOVERY_DIR": str(self.folder / "targets"),
            # Short enough for a cancel that is taken for a stall or a death to page within the test.
            "TRAIN_EXPORTER_PAGE_AFTER": "12",
        }
        return self.slurm.submit(f"--job-name={name}", "--output=log", *arguments, env=env, cwd=folder)

    def until(self, condition):
        logs = self.folder.glob("*/log")
        return wait_for(condition, 120, lambda: "\n".join([self.slurm.logs(), *(log.read_text() for log in logs)]))

    def stepping(self, job):
        """The target that serves the job, once both its ranks have stepped for a few scrapes."""
        query = f'count by (instance) (count_over_time(train_steps_total{{train_job="{job}"}}[2m]) >= 3'
        query += f' and train_steps_total{{train_job="{job}"}} > 0) == 2'
        ((labels, _),) = self.until(lambda: self.stack.query(query))
        return labels["instance"]

    def last_seen(self, job):
        query = f'last_over_time(train_watcher_ranks{{train_job="{job}"}}[10m]) > 0'
        return {labels["status"]: count for labels, count in self.stack.query(query)}


@pytest.fixture
def site(tmp_path, request):
    (tmp_path / "targets").mkdir()
    with cluster("gpu-1") as (node,), one_node_slurm(node) as slurm:
        scrape = {
            "file_sd_configs": [{"files": [f"{tmp_path}/targets/*.json"]}],
            "relabel_configs": [  # stands in for DNS
                {"source_labels": ["__address__"], "target_label": "instance"},
                {
                    "source_labels": ["__address__"],
                    "regex": "gpu-1:(.+)",
                    "target_label": "__address__",
                    "replacement": f"{node.address}:$1",
                },
            ],
        }
        with monitoring(tmp_path, [], getattr(request, "param", SPEEDUP), scrape) as stack:
            yield Site(slurm, stack, tmp_path)


@pytest.mark.parametrize("arguments", [THE_EXAMPLE, A_TASK_FOR_EACH_RANK], ids=["example", "tasks"])
def test_of_jobs_that_share_a_node_only_the_one_that_crashed_is_reported(site, arguments):
    ids, jobs = {}, {}
    for port, name in enumerate(("finishes", "cancelled"), 29500):
        ids[name] = site.submit(name, *arguments, port=port)
        jobs[name] = f"{name}-{ids[name]}"
    targets = {site.stepping(job) for job in jobs.values()}
    assert targets == {"gpu-1:10520", "gpu-1:10521"}

    (site.folder / "finishes" / "told-finish").touch()
    site.slurm.call("scancel", ids["cancelled"])
    site.until(lambda: [site.slurm.state(each) for each in ids.values()] == ["COMPLETED", "CANCELLED"])
    ended_at = time.monotonic()
    site.until(lambda: site.last_seen(jobs["finishes"]) == {"finished": 2})
    site.until(lambda: site.last_seen(jobs["cancelled"]) == {"cancelled": 2})
    site.until(lambda: not list((site.folder / "targets").iterdir()))
    assert not list(site.folder.glob("*/train-incidents/*"))

    # This one ends later, so its warning also shows that the time for the other two has passed.
    crashes = f"crashes-{site.submit('crashes', *arguments)}"
    site.stepping(crashes)
    (site.folder / "crashes" / "told-crash").touch()
    (warning,) = site.until(lambda: site.stack.received)
    assert (warning.labels["alertname"], warning.labels["train_job"]) == ("TrainingJobDown", crashes)
    assert warning.description.startswith("rank 1 on gpu-1: exited_early")
    assert time.monotonic() > ended_at + JOB_DOWN_SECONDS - 60 / SPEEDUP


@pytest.mark.parametrize("site", [1], indirect=True, ids=["shipped"])
@pytest.mark.parametrize("arguments", [THE_EXAMPLE, A_TASK_FOR_EACH_RANK], ids=["example", "tasks"])
def test_the_last_state_is_scraped_though_the_job_ends_just_after_a_scrape(site, arguments):
    ids = {
        state: site.submit(state, *arguments, port=port) for port, state in enumerate(("finished", "cancelled"), 29500)
    }
    for state, job_id in ids.items():
        site.stepping(job := f"{state}-{job_id}")
        site.until(lambda job=job: site.stack.query(f'time() - timestamp(train_world_size{{train_job="{job}"}}) < 1'))
        if state == "cancelled":
            site.slurm.call("scancel", job_id)
        else:
            (site.folder / state / "told-finish").touch()
    site.until(lambda: [site.slurm.state(each) for each in ids.values()] == ["COMPLETED", "CANCELLED"])
    site.until(lambda: not list((site.folder / "targets").iterdir()))
    assert [site.last_seen(f"{state}-{job_id}") for state, job_id in ids.items()] == [{state: 2} for state in ids]
