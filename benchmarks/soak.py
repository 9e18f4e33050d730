"""Two long jobs under default settings. Exits 1 on a false alarm, or if memory, descriptors or series grow.

    python -m benchmarks.soak [--steps 1000000] [--minutes 20]

One job takes many tiny DDP steps and restarts its loader worker a thousand times. The other has two ranks and the
uneven rhythm of real training. Each is the other's busy machine.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import Job

MANY_STEPS = """
    def train(rank):
        step, batch = trainer(), torch.randn(4, 8)
        for epoch in range(1000):
            for loaded in DataLoader(Samples(2), num_workers=1, multiprocessing_context="fork"):
                step(loaded)
            for _ in range(int(sys.argv[1]) // 1000 - 2):
                step(batch)
        import train_exporter
        with train_exporter.phase("done", limit_seconds=600):
            wait_until_told("end")
    fork_ranks(train, 1)
"""

UNEVEN = """
    import random
    class SlowStorage:
        name = FOLDER / "checkpoint"
        def __init__(self): self.file = open(self.name, "wb", buffering=0)
        def flush(self): pass
        def write(self, data):
            time.sleep(len(data) / 200_000)
            return self.file.write(data)
    def train(rank):
        step, shared, own = trainer(), random.Random(0), random.Random(rank + 1)
        end, over = time.monotonic() + 60 * float(sys.argv[1]), torch.zeros(1)
        while not over:
            for batch in DataLoader(Samples(200), num_workers=2, multiprocessing_context="fork"):
                time.sleep(shared.choice([0.02] * 40 + [0.3] * 9 + [4]) * own.uniform(0.8, 1.2))
                step(batch)
            for batch in DataLoader(Samples(shared.randrange(50, 300) * (rank == 0))):  # rank 0 evaluates alone
                time.sleep(0.1)
            shards = [torch.zeros(12_500) for _ in range(shared.randrange(20, 100))]
            if rank == 0:
                torch.save(shards, SlowStorage())
            over += time.monotonic() > end
            dist.broadcast(over, 0)
        report("done")
        import train_exporter
        with train_exporter.phase("done", limit_seconds=600):
            wait_until_told("end")
    fork_ranks(train)
"""


def reading(job):
    """Megabytes and descriptors of the watcher and of the oldest rank, and the series served."""
    launcher = next(child for child in psutil.Process(job.process.pid).children() if child.children())
    rank = min(launcher.children(), key=psutil.Process.create_time)
    figures = {"series": len(job.metrics().samples)}
    for name, process in (("watcher", job.watcher()), ("rank", rank)):
        figures |= {f"{name} MB": process.memory_info().rss / 1e6, f"{name} descriptors": process.num_fds()}
    return figures


def grew(name, readings):
    """Compares the least of the second quarter, when all has warmed up, with the least of the last."""
    quarter, found = len(readings) // 4, False
    for figure in readings[0]:
        early, late = (min(r[figure] for r in part) for part in (readings[quarter : 2 * quarter], readings[-quarter:]))
        found |= late > early * 1.03 + 1
        print(f"{name:12} {figure:20} {early:8.1f} -> {late:8.1f}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        many = Job(Path(folder, "many"), MANY_STEPS, ranks=0, args=[str(arguments.steps)])
        uneven = Job(Path(folder, "uneven"), UNEVEN, ranks=0, args=[str(arguments.minutes)])
        over = {
            many: lambda: many.metrics().value("train_steps_total") >= arguments.steps // 1000 * 1000,
            uneven: (uneven.folder / "done-0.report").exists,
        }
        readings, steps = {many: [], uneven: []}, {}
        try:
            many.steps_reach(1, ranks=1), uneven.steps_reach(1)
            while over:
                for job, is_over in list(over.items()):
                    readings[job].append(reading(job))
                    if is_over():
                        job.tell("end")
                        steps[job] = job.finish().by_rank("train_steps_total")
                        del over[job]
                time.sleep(5)
            failed = False
            for name, job in (("many steps", many), ("uneven", uneven)):
                alarms = [incident["summary"] for incident in job.incidents()]
                failed |= grew(name, readings[job]) or bool(alarms)
                print(f"{name:12} steps {steps[job]}, alarms {alarms}")
        finally:
            many.close(), uneven.close()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
