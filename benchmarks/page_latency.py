"""How long after `page_after` runs out the page arrives, with the shipped defaults throughout.

    python -m benchmarks.page_latency [loader|mismatch|killed|cut-off]

Breaks a real 4-rank job on two network namespaces, under a real Prometheus and Alertmanager. It takes 4 minutes, and
root or a user namespace. Exits 1 if the page is late.
"""

import argparse
import itertools
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.integration.cluster.job import start_job, targets
from tests.support.jobs import Job
from tests.support.monitoring import monitoring
from tests.support.nodes import cluster
from tests.support.waiting import wait_for
from train_exporter.settings import Settings

PROMISED_SECONDS = 45
TOLD = {"loader": "block", "mismatch": "diverge", "killed": "die", "cut-off": None}


def rose_at(stack, selector):
    """For each series, the time of the first scrape or evaluation that had it above zero."""
    series = stack.api("query", query=f"{selector}[10m]")["result"]
    return [times[0] for row in series if (times := [at for at, text in row["values"] if float(text)])]


def measure(fault, folder):
    with ExitStack() as started:
        nodes = started.enter_context(cluster("near", "far"))
        stack = started.enter_context(monitoring(folder, targets(nodes), speedup=1))
        numbers = itertools.count()

        def launch(source, **options):
            return started.enter_context(closing(Job(folder / f"node-{next(numbers)}", source, **options)))

        parts = start_job(launch, nodes, stack)
        broken_at = time.time()
        parts[1].tell(TOLD[fault]) if TOLD[fault] else nodes[1].unplug()
        # The watcher that holds the culprit pages by itself. Otherwise every watcher that can be reached must agree.
        by_culprit, witness = fault in ("loader", "killed"), parts[1 if TOLD[fault] else 0]
        witness.incident(lambda incident: incident["kind"] in ("stall", "dead"))
        metrics, now = witness.metrics(), time.time()
        ages = metrics.by_rank("train_progress_age_seconds")
        overdue = max(age - metrics.value("train_stall_limit_seconds", rank=rank) for rank, age in ages.items())
        began_at = broken_at if fault == "killed" else now - overdue  # a death has no limit to run out
        page = wait_for(stack.pages, 300)[0]
        selector = "train_incident_page_due" if by_culprit else 'train_watcher_ranks{status="stalled"}'
        scraped_at = max(rose_at(stack, selector))
        (fired_at,) = rose_at(stack, 'ALERTS{alertname="TrainingStalled",alertstate="firing"}')
    return page, [broken_at, began_at, began_at + Settings.page_after, scraped_at, fired_at, page.received_at]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("fault", nargs="?", choices=TOLD, default="loader")
    with tempfile.TemporaryDirectory() as folder:
        page, moments = measure(parser.parse_args().fault, Path(folder))
    print(page.description)
    parts = ("stall limit", "page_after", "until the next scrape", "until the next evaluation", "Alertmanager")
    for part, (before, after) in zip(parts, itertools.pairwise(moments), strict=True):
        print(f"{after - before:6.1f} s  {part}")
    late = moments[-1] - moments[2]
    print(f"{late:6.1f} s  from the end of page_after to the page; at most {PROMISED_SECONDS} s is promised")
    return int(late > PROMISED_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
