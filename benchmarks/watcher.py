"""The watcher's CPU, memory and scrape time, with a scrape every 5 s.

    python -m benchmarks.watcher [--seconds 60]

First for 8 real DDP ranks with 4 loader workers each. Then, to see how it grows, for 8 and 80 boards of ranks that only
report steps.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.jobs import Job

REAL_RANKS = """
    def train(rank):
        step = trainer(0.5)
        for batch in DataLoader(Samples(), num_workers=4, multiprocessing_context="fork"):
            step(batch)
    fork_ranks(train, int(sys.argv[1]))
"""

BARE_RANKS = """
    import train_exporter
    def train():
        while True:
            time.sleep(0.5)
            train_exporter.step()
    for _ in range(int(sys.argv[1])):
        mp.get_context("fork").Process(target=train).start()
"""


def measure(name, source, ranks, seconds):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), source, ranks=0, args=[str(ranks)])
        try:
            job.steps_reach(5, ranks)
            watcher, scrapes = job.watcher(), []
            cpu_before, began = sum(watcher.cpu_times()[:4]), time.monotonic()
            while time.monotonic() - began < seconds:
                asked = time.monotonic()
                job.get("/metrics")
                scrapes.append(time.monotonic() - asked)
                time.sleep(5 - scrapes[-1] % 5)
            share = (sum(watcher.cpu_times()[:4]) - cpu_before) / (time.monotonic() - began)
            print(
                f"{ranks:3} {name:11} {share:6.2%} of a core  {watcher.memory_info().rss / 1e6:5.1f} MB  "
                f"scrape {statistics.median(scrapes) * 1e3:5.1f} ms (slowest {max(scrapes) * 1e3:.1f})"
            )
        finally:
            job.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    measure("real ranks", REAL_RANKS, 8, seconds)
    for ranks in (8, 80):
        measure("bare boards", BARE_RANKS, ranks, seconds)


if __name__ == "__main__":
    main()
