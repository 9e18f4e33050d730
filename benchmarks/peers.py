"""The same tiny 2-rank DDP job with no tool, with us, with TraceML and with NVIDIA's heartbeats, in one run.

    pip install traceml-ai nvidia-resiliency-ext
    python -m benchmarks.peers [--launches 8] [--rounds 16] [--steps 300]

All four jobs are started, each by its own launcher, and take turns at blocks of steps. A block's cost is the CPU time
of all the rank's threads. Each tool's figure is the median of its difference from the bare job's block in that round.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from benchmarks.overhead import median_with_error, tiny_job
from tests.support.waiting import free_port

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("none", "train-exporter", "TraceML", "heartbeats")


def command_for(tool):
    ranks = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    torchrun = [BIN / "torchrun", *ranks, __file__]
    aggregator = ["--aggregator-host", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    return {
        "none": torchrun,
        "train-exporter": [BIN / "train-exporter", "run", "--listen", str(free_port()), "--", *torchrun],
        "TraceML": [BIN / "traceml", "run", *ranks, *aggregator, "--aggregator-port", str(free_port()), __file__],
        "heartbeats": [
            BIN / "ft_launcher",
            "--nproc-per-node",
            "2",
            *rendezvous,
            "--ignore-missing-fault-tol-cfg",
            __file__,
        ],
    }[tool]


def serve_turns(tool):
    """In each rank: takes a block of steps whenever asked, and answers with the CPU time of each."""

    def around_step(model):
        return nullcontext()

    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around_step = traceml_ai.trace_step
    dist.init_process_group("gloo")
    if tool == "heartbeats":
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        (client := RankMonitorClient()).init_workload_monitoring()

        def around_step(model):
            client.send_heartbeat()
            return nullcontext()

    train = tiny_job(around_step)
    with socket.create_connection(("127.0.0.1", int(os.environ["PEERS_PORT"]))) as link:
        for line in link.makefile():
            train(20)
            began = time.process_time()
            train(int(line))
            link.sendall(f"{(time.process_time() - began) / int(line) * 1e6}\n".encode())


def start(tool, folder, cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(300)
    env = os.environ | {"PEERS_TOOL": tool, "PEERS_PORT": str(listener.getsockname()[1]), "PYTHONPATH": str(ROOT)}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    with Path(folder, f"{tool}.log").open("w") as log:
        job = subprocess.Popen(command_for(tool), cwd=folder, env=env, stdout=log, stderr=log)
    cleanup.callback(end, job)
    try:
        return [cleanup.enter_context(listener.accept()[0]).makefile("rw") for _ in range(2)]
    except TimeoutError:
        sys.exit(f"{tool} did not start:\n{Path(log.name).read_text()[-3000:]}")


def end(job):
    with suppress(psutil.Error):
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    job.wait()


def block(ranks, steps):
    for rank in ranks:
        print(steps, file=rank, flush=True)
    return statistics.fmean(float(rank.readline()) for rank in ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    rounds = []
    for _ in range(arguments.launches):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            jobs = {tool: start(tool, folder, cleanup) for tool in TOOLS}
            for number in range(arguments.rounds):
                order = TOOLS[number % 4 :] + TOOLS[: number % 4]
                rounds.append({tool: block(jobs[tool], arguments.steps) for tool in order})
    print(f"no tool: {statistics.median(costs['none'] for costs in rounds):.0f} us of CPU for each rank and step")
    for tool in TOOLS[1:]:
        cost, error = median_with_error([costs[tool] - costs["none"] for costs in rounds])
        print(f"{tool:15} {cost:+5.0f} us (standard error {error:.0f})")


if __name__ == "__main__":
    serve_turns(os.environ["PEERS_TOOL"]) if "PEERS_TOOL" in os.environ else main()
