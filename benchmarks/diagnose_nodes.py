"""Times `train-exporter diagnose` over many made-up nodes, each on a loopback port of its own.

    python -m benchmarks.diagnose_nodes [NODES]

The nodes' answers are made beforehand, so this measures asking, decoding, merging and judging.
"""

import asyncio
import gzip
import resource
import sys
import time
from dataclasses import replace

from tests.support import samples
from train_exporter.outputs.codec import dump_document, encode

RANKS_PER_NODE = 8


def answer(job, node):
    ranks = job.ranks[node * RANKS_PER_NODE : (node + 1) * RANKS_PER_NODE]
    share = replace(job, ranks=tuple(replace(rank, host=f"gpu-{node}") for rank in ranks))
    body = gzip.compress(dump_document({"snapshot": encode(share)}), 3)
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def serve(response):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response)
        writer.close()

    return await asyncio.start_server(respond, "127.0.0.1", 0)


async def main(nodes):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    job, _ = samples.stalled(world_size=nodes * RANKS_PER_NODE)
    servers = [await serve(answer(job, node)) for node in range(nodes)]
    targets = [f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    began = time.monotonic()
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "train_exporter", "diagnose", *targets)
    status = await process.wait()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"\n{nodes} nodes: exit {status} after {time.monotonic() - began:.1f} s, "
        f"{used.ru_utime + used.ru_stime:.1f} CPU-seconds, {used.ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 2048))
