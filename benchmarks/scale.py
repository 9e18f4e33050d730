"""What a large job costs one Prometheus, and whether the page still names the right rank.

    python -m benchmarks.scale [RANKS...] [--compact auto|on|off]

Simulated ranks, 8 to a target, are rendered by the real exposition code on every scrape. Prometheus and Alertmanager
are real and use the shipped rules, routing and intervals. Each size takes about 2 minutes. Exits 1 if the page is
wrong or an evaluation of all rules takes 2 s.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import psutil

from tests.support import samples
from tests.support.monitoring import monitoring, serving
from tests.support.waiting import wait_for
from train_exporter.outputs.metrics.exposition import render

RANKS_PER_NODE = 8
INTERVAL = 15
EVALUATION_BUDGET_SECONDS = 2.0
STALL_LIMIT, PAGE_AFTER = 15.0, 120.0


class Job:
    """Steps twice a second until `stalled_at`; from then on one rank is blocked in its dataset and the others wait."""

    def __init__(self, world_size):
        self.world_size = world_size
        self.nodes = world_size // RANKS_PER_NODE
        self.culprit = world_size * 2 // 3
        self.started_at = time.time() - 3600
        self.stalled_at = None

    def ranks(self, node):
        return range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE)

    def view(self, node):
        now, stalled_at = time.time(), self.stalled_at
        steps = int(2 * ((stalled_at or now) - self.started_at))
        ranks = [samples.rank(number, f"gpu-{node}", self.world_size, steps) for number in self.ranks(node)]
        if stalled_at is None:  # real ages differ from scrape to scrape, and so compress badly
            ranks = [replace(samples.blocked(rank, now % 0.5), heartbeat_age_seconds=now % 0.25) for rank in ranks]
        else:
            ranks = [
                (samples.blocked if r.rank == self.culprit else samples.waiting)(r, now - stalled_at) for r in ranks
            ]
        snapshot = samples.snapshot(ranks, world_size=self.world_size)
        if stalled_at is None:
            return snapshot, samples.verdict(snapshot)
        if self.culprit in self.ranks(node):
            return snapshot, samples.verdict(snapshot, "stall", "dataloader", [self.culprit], samples.READ_SAMPLE)
        return snapshot, samples.verdict(snapshot, "stall", "unknown", conclusive=False)


def endpoint(job, compact):
    class Watchers(BaseHTTPRequestHandler):
        def do_GET(self):
            body, content_type = render(*job.view(int(self.path[1:])), compact, self.headers["Accept"])
            with suppress(ConnectionError):  # a scrape that timed out shows in the checks
                self.send_response(200)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(body)

    return Watchers


def backfill(job, folder):
    """An hour of the two series of each watcher that the rules read far back, so that a short run pays for them."""
    times = range(int(time.time()) - 3600, int(time.time()) - INTERVAL, INTERVAL)
    with (folder / "history.txt").open("w") as history:
        for node in range(job.nodes):
            ranks = job.ranks(node)
            labels = f'train_job="{samples.JOB}",host="gpu-{node}",instance="gpu-{node}:10520"'
            seen = f'train_watcher:seen:timestamp{{{labels},ranks="{ranks[0]}-{ranks[-1]}"}}'
            history.writelines(f"{seen} {at} {at}\n" for at in times)
            history.writelines(f'train_watcher_attempt{{{labels},job="train-exporter"}} 0 {at}\n' for at in times)
        history.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.txt", "prometheus-data"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def evaluation_seconds(stack, rounds):
    """The slowest evaluation of each group over some rounds, added up."""
    slowest = {}
    for _ in range(rounds * 3):
        time.sleep(INTERVAL / 3)
        for group in stack.api("rules")["groups"]:
            slowest[group["name"]] = max(slowest.get(group["name"], 0), group["evaluationTime"])
    return sum(slowest.values())


def measure(world_size, compact, folder):
    job = Job(world_size)
    backfill(job, folder)
    with serving(endpoint(job, compact)) as address:
        targets = [
            {"targets": [address], "labels": {"__metrics_path__": f"/{node}", "instance": f"gpu-{node}:10520"}}
            for node in range(job.nodes)
        ]
        with monitoring(folder, [], speedup=1, scrape={"static_configs": targets}) as stack:
            wait_for(lambda: stack.query("train_job:whole:info"), 180, "Prometheus to see every rank")
            server = psutil.Process(stack.pid)
            began, cpu_before = time.monotonic(), sum(server.cpu_times()[:2])
            healthy = evaluation_seconds(stack, rounds=2)
            series = stack.value("sum(scrape_samples_scraped)")

            page_due_at = time.time() + INTERVAL  # all but the end of the wait for page_after is skipped
            job.stalled_at = page_due_at - STALL_LIMIT - PAGE_AFTER
            page = wait_for(stack.pages, 180, "the page")[0]
            stalled = evaluation_seconds(stack, rounds=3)
            cores = (sum(server.cpu_times()[:2]) - cpu_before) / (time.monotonic() - began)

            print(
                f"| {world_size:,} | {compact} | {series / world_size:.1f} | {series:,.0f} "
                f"| {server.memory_info().rss / 1e6:,.0f} MB | {cores:.2f} | {healthy:.2f} s | {stalled:.2f} s "
                f"| {page.received_at - page_due_at:.0f} s |\n  {page.description}",
                flush=True,
            )
            named = (
                f"rank {job.culprit} on gpu-{job.culprit // RANKS_PER_NODE}: dataloader in read_sample (data.py:41)."
            )
            checks = {
                "the page names the planted rank": page.description.startswith(named),
                "there is one page and nothing else": len(stack.received) == 1,
                "every scrape succeeds": stack.value("min(min_over_time(up[1m]))") == 1,
                "no rule fails": not stack.rule_errors(),
                "an evaluation takes under 2 s": max(healthy, stalled) < EVALUATION_BUDGET_SECONDS,
            }
            return [f"{world_size} ranks: not so that {claim}" for claim, holds in checks.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", metavar="RANKS", type=int, nargs="*", default=[1024, 4096, 16384])
    parser.add_argument("--compact", choices=["auto", "on", "off"], default="auto")
    arguments = parser.parse_args()
    if any(size <= 0 or size % RANKS_PER_NODE for size in arguments.sizes):
        parser.error(f"RANKS must be a positive multiple of {RANKS_PER_NODE}")
    print(
        "| Ranks | Compact | Series a rank | Series | Memory | Cores | Rules, healthy | Rules, stalled | Page after |"
    )
    problems = []
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            problems += measure(size, arguments.compact, Path(folder))
    print(f"Load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
