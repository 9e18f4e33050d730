"""The same tiny 2-rank DDP job with no tool, with us, with TraceML and with NVIDIA's heartbeats, in one run.

    pip install traceml-ai nvidia-resiliency-ext
    python -m benchmarks.peers [--launches 4] [--rounds 25] [--steps 100] [--tools train-exporter TraceML]

Each job has its own launcher. They take turns at short blocks of steps, in random order, so that the machine's drift
falls on all alike. A block's cost is the CPU time of the rank's Python threads, the tool's own included. Gloo's threads
are left out: they spin for up to 2 ms a step, by the scheduler's whim.

Two launches of one program differ by more than our whole cost. So each job is also compared with itself: its tool is
on in one block and off in the next. We are stopped altogether. The others only skip their call for each step, so what
their patches and threads cost at rest is left out, in their favour. The job with no tool should come out as 0.
"""

import argparse
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import psutil
import torch.distributed as dist

import train_exporter
from benchmarks.hooks import our_thread_seconds
from benchmarks.overhead import tiny_job
from tests.support.waiting import free_port

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("train-exporter", "TraceML", "heartbeats")
WARM_UP_STEPS = 100  # after a start or a stop, the watcher is busy and Python specialises torch's bytecode anew


def command_for(tool):
    ranks = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    torchrun = [BIN / "torchrun", *ranks, __file__]
    aggregator = ["--aggregator-host", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    return {
        "none": torchrun,
        "train-exporter": torchrun,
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


def python_cpu_seconds():
    threads = (thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-"))
    listed = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)
    return listed + our_thread_seconds()


def serve_turns(tool):
    """In each rank: takes a block of steps whenever asked, and answers with the CPU time of each."""

    def around_step(model):
        return nullcontext()

    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around_step = traceml_ai.trace_step
    # With a core each, the ranks are not moved about by the scheduler.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])
    dist.init_process_group("gloo")
    if tool == "heartbeats":
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        (client := RankMonitorClient()).init_workload_monitoring()

        def around_step(model):
            client.send_heartbeat()
            return nullcontext()

    train = tiny_job(lambda model: around_step(model) if on else nullcontext())
    with socket.create_connection(("127.0.0.1", int(os.environ["PEERS_PORT"]))) as link:
        for line in link.makefile():
            on, steps = map(int, line.split())
            if tool == "train-exporter":
                train_exporter.start() if on else train_exporter.stop()
            train(WARM_UP_STEPS)
            began = python_cpu_seconds()
            train(steps)
            link.sendall(f"{(python_cpu_seconds() - began) / steps * 1e6}\n".encode())


def start(tool, folder, cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(300)
    env = os.environ | {"PEERS_TOOL": tool, "PEERS_PORT": str(listener.getsockname()[1]), "PYTHONPATH": str(ROOT)}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "TRAIN_EXPORTER_LISTEN": f"127.0.0.1:{free_port()}"}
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


def block(ranks, on, steps):
    for rank in ranks:
        print(int(on), steps, file=rank, flush=True)
    return statistics.fmean(float(rank.readline()) for rank in ranks)


def launch(tools, rounds, steps):
    """For each round, the cost of a step by tool and by whether the tool was on."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        jobs = {tool: start(tool, folder, cleanup) for tool in tools}
        for ranks in jobs.values():
            block(ranks, True, 300)
        return [
            {
                (tool, on): block(jobs[tool], on, steps)
                for tool in random.sample(tools, len(tools))
                for on in random.sample((False, True), 2)
            }
            for _ in range(rounds)
        ]


def difference(rounds, first, second):
    """A trimmed mean. A median would hide a cost that comes only in some blocks, such as that of a tool's thread."""
    values, cut = sorted(costs[first] - costs[second] for costs in rounds), len(rounds) // 10
    return statistics.fmean(values[cut : len(values) - cut])


def describe(figures):
    return (
        f"{statistics.fmean(figures):+5.0f} us (standard error {statistics.stdev(figures) / len(figures) ** 0.5:.0f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    arguments = parser.parse_args()
    if arguments.launches < 2:
        parser.error("the standard error is taken over launches, so it needs at least 2")
    tools = ["none", *arguments.tools]
    launches = [launch(tools, arguments.rounds, arguments.steps) for _ in range(arguments.launches)]
    step = statistics.median(costs["none", False] for rounds in launches for costs in rounds)
    print(f"With no tool, a step takes {step:.0f} us of CPU in each rank.")
    print(f"{'':15} {'Against itself, switched off':32} Against the job with no tool")
    for tool in tools:
        own, bare = (
            describe([difference(rounds, (tool, True), (other, False)) for rounds in launches])
            for other in (tool, "none")
        )
        print(f"{tool:15} {own:32} {bare if tool != 'none' else ''}")


if __name__ == "__main__":
    serve_turns(os.environ["PEERS_TOOL"]) if "PEERS_TOOL" in os.environ else main()
