"""Seconds from a fault to its full verdict in an incident file, under torchrun with default settings.

python -m benchmarks.time_to_verdict
"""

import tempfile
import time
from pathlib import Path

from tests.support.jobs import Job

SOURCE = """
    def fault():
        report("fault", time.time(), rank=1)
        {fault}
    rank = join()
    def read_sample(index):
        if (rank, index) == (1, 200) and {in_worker}:
            fault()
    step = trainer(0.02)
    loader = DataLoader(Samples(read=read_sample), num_workers=1, multiprocessing_context="fork")
    for number, batch in enumerate(loader):
        if (rank, number) == (1, 200):
            fault()
        step(batch)
"""
FAULTS = {
    "blocked loader worker": ("threading.Event().wait()", True, "dataloader"),
    "killed rank": ("os.kill(os.getpid(), signal.SIGKILL)", False, "dead"),
}


def main():
    for name, (fault, in_worker, cause) in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            job = Job(Path(folder), SOURCE.format(fault=fault, in_worker=in_worker))
            try:
                incident = job.incident(lambda found: found["cause"] == "dead" or found["ranks"][0]["where"])
                seconds = time.time() - job.report("fault", 1)
            finally:
                job.close()
        assert (incident["cause"], incident["culprits"]) == (cause, [1]), incident["summary"]
        print(f"{name:22} {seconds:4.1f} s  {incident['summary']}")


if __name__ == "__main__":
    main()
