"""Measures the CPU time and memory of `diagnose`, `top` and `report`, and how they grow with ten times the input.

    python -m benchmarks.diagnose_nodes [NODES...]

Each made-up node has a loopback port of its own. The answers are made beforehand, so this measures asking, decoding,
merging, judging and printing. Growth compares the first two sizes, less the cost of the smallest possible input, which
is mostly Python's start. Exits with 1 if a verdict is wrong, or if a cost grows over twice as fast as its input.
"""

import asyncio
import gzip
import resource
import sys
from dataclasses import replace

from tests.support import evidence, samples
from tests.support.large_inputs import HEAD, capped, reported
from train_exporter.outputs.codec import dump_document, encode

RANKS_PER_NODE = 8
RANKS_IN_FILES = (64, 640)
REPEATS = 3
CAPS = {"most_bytes": 2 << 30, "most_seconds": 120}


def answer(job, node, stacks):
    ranks = job.ranks[node * RANKS_PER_NODE : (node + 1) * RANKS_PER_NODE]
    if stacks:
        ranks = [replace(evidence.detailed(rank), timeline=()) for rank in ranks]
    host = f"gpu-{node}"
    share = replace(job, ranks=tuple(replace(rank, host=host) for rank in ranks), nodes=(samples.node(host),))
    body = gzip.compress(dump_document({"snapshot": encode(share)}), 3)
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def serve(response):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response)
        writer.close()

    return await asyncio.start_server(respond, "127.0.0.1", 0)


def median_cost(run, status, expected):
    results = sorted((run() for _ in range(REPEATS)), key=lambda result: result.cpu_seconds)
    for result in results:
        if result.status != status or expected not in result.text:
            sys.exit(f"exit status {result.status}: {result.text[:2000]}")
    return results[REPEATS // 2].cpu_seconds, results[REPEATS // 2].megabytes


async def cost_of_asking(command, nodes, stacks):
    ranks = nodes * RANKS_PER_NODE
    job, _ = samples.stalled(world_size=ranks)
    servers = [await serve(answer(job, node, stacks)) for node in range(nodes)]
    targets = [f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    try:
        return await asyncio.to_thread(median_cost, lambda: capped(command, *targets, **CAPS), 1, f": {ranks} ranks on")
    finally:
        for server in servers:
            server.close()


def cost_of_page(ranks):
    data = dump_document(HEAD | encode(evidence.incident(world_size=ranks)))
    return median_cost(lambda: reported(data, "--html", "/dev/null", **CAPS), 0, "Wrote")


def growth(values):
    least, usual, large = values[:3]
    return (large - least) / (usual - least)


def show(name, unit, sizes, cost):
    """Prints a row, and returns whether the cost grew in step. The first size is the smallest possible."""
    costs = [cost(size) for size in sizes]
    cells = [f"{size} {unit}: {seconds:.2f} s, {mb:.0f} MB" for size, (seconds, mb) in zip(sizes, costs, strict=True)]
    in_step = True
    if len(sizes) > 2:
        size, seconds, memory = map(growth, (sizes, *zip(*costs, strict=True)))
        cells.append(f"{size:.1f}x the input takes {seconds:.1f}x the time and {memory:.1f}x the memory")
        in_step = max(seconds, memory) <= 2 * size
    print(f"{name}{'' if in_step else '  FAILED'}", *cells, sep="\n    ", flush=True)
    return in_step


def main(sizes):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"Median CPU time of {REPEATS} runs, and peak resident memory, under `ulimit -v` of 2 GiB.")

    def asking(command, stacks):
        name = f"{command}, {'with' if stacks else 'without'} stacks"
        return show(name, "nodes", [1, *sizes], lambda nodes: asyncio.run(cost_of_asking(command, nodes, stacks)))

    passed = [asking("diagnose", False), asking("diagnose", True), asking("top", False)]
    passed.append(show("report --html", "ranks", [2, *RANKS_IN_FILES], cost_of_page))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main([int(size) for size in sys.argv[1:]] or [128, 1280, 2048]))
