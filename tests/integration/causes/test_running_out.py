"""Real leaks, and a real file system that fills up. The jobs of a test run side by side.

The tests with a memory limit need a cgroup that they may divide, which a container seldom has, so they are marked
as slow.
"""

import os
import re
import signal
import time
from contextlib import ExitStack

import pytest

from tests.support.limits import memory_cgroup, share_left, small_disk
from train_exporter.sources.process.node import NodeReader

START = """
    from limits_kit import *
    step, kept = trainer(0.05), []
    step()
"""
LEAK = f"""{START}
    limit_memory(400 * MIB)
    for _ in paced(step, per_second=10):
        kept.append(torch.ones(MIB // 4))
"""
FILLS_DISK = f"""{START}
    for number in paced(step, per_second=0.5):
        torch.save(torch.ones(MIB // 4), f"disk/{{number}}.pt")
"""
ROTATES = f"""{START}
    for number in paced(step, per_second=0.5):
        torch.save(torch.ones(MIB // 4), f"disk/{{number}}.pt")
        Path(f"disk/{{number - 3}}.pt").unlink(missing_ok=True)
        if number == 15:
            break
"""
# At this rate the machine's memory would last for 6 minutes. The test ends the job after a seventh of that.
LEAK_WITHOUT_LIMIT = f"""{START}
    for _ in paced(step, per_second=10):
        kept.append(torch.ones(int(sys.argv[1]) // 3600 // 4))
"""
# It fills a cache, and reads and maps more files than fit in its memory.
LOOK_ALIKES = f"""{START}
    import mmap
    limit_memory(400 * MIB)
    for number in paced(step, per_second=10):
        if number < 130:
            kept.append(torch.ones(MIB // 4))
        with open(f"shard-{{number}}", "w+b") as file:
            file.truncate(2 * MIB)
            kept.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            kept[-1][::4096]
        if number == 300:
            break
"""
ONE_REQUEST = f"""{START}
    limit_memory(400 * MIB)
    for _ in paced(step, per_second=10):
        if told("ask"):
            torch.ones(600 * MIB // 4)
"""
WORKER_LEAKS = f"""{START}
    limit_memory(250 * MIB)
    for batch in DataLoader(Samples(read=lambda _: kept.append(torch.ones(MIB // 4))), num_workers=1):
        step(batch)
"""


@pytest.fixture
def limited(launch):
    """Starts a job of one rank that has a cgroup to move to."""
    with ExitStack() as stack:

        def start(source, **options):
            job = launch(source, ranks=0, env=stack.enter_context(memory_cgroup()), **options)
            stack.callback(job.close)
            return job

        yield start


def text_of(incident):
    verdict = incident["verdict"]
    return "\n".join([verdict["headline"], *verdict["details"], verdict["advice"]])


def warning_and_death(job):
    death = job.incident(lambda incident: incident["kind"] == "dead")
    warning = job.incidents()[0]
    assert warning["kind"] == "near_limit", job.log
    share = share_left(warning, job.report("began"), death["detected_at"])
    print(f"{share:.0%} of the time was left\n{text_of(warning)}\n{text_of(death)}")
    assert share >= 1 / 3
    return warning, death


def test_a_filling_disk_is_announced_with_a_third_of_the_time_left_and_a_rotation_is_not(launch):
    fills = launch(FILLS_DISK, ranks=0, prefix=small_disk(20))
    rotates = launch(ROTATES, ranks=0, prefix=small_disk(5))
    warning, death = warning_and_death(fills)
    assert (warning["cause"], warning["culprits"]) == ("disk", [])
    assert f"Checkpoints go to: {fills.folder / 'disk'}" in text_of(warning)
    assert "The disk of the checkpoints is full" in text_of(death)
    assert (rotates.wait(), rotates.incidents()) == (0, [])


def test_a_leak_is_announced_and_explains_a_later_kill(launch):
    job = launch(LEAK_WITHOUT_LIMIT, ranks=0, args=[str(NodeReader("").read().memory_available_bytes)])
    warning = job.incident()
    assert (warning["kind"], warning["cause"], warning["culprits"]) == ("near_limit", "memory", [0])
    assert warning["verdict"]["remaining_seconds"] == pytest.approx(310, rel=0.5)
    os.kill(warning["snapshot"]["ranks"][0]["process"]["pid"], signal.SIGKILL)
    assert "It looks like a leak" in text_of(job.incident(lambda incident: incident["kind"] == "dead"))


@pytest.mark.slow
def test_a_leak_under_a_limit_is_announced_with_a_third_of_the_time_left_and_a_cache_is_not(limited):
    leaks, healthy = limited(LEAK), limited(LOOK_ALIKES)
    leaks.metrics_when(lambda m: 0 < (m.value("train_incident_remaining_seconds", cause="memory") or 0) < 40)
    warning, death = warning_and_death(leaks)
    assert (warning["cause"], warning["culprits"], death["culprits"]) == ("memory", [0], [0])
    assert re.match(r"Out of memory in about \d+ s: rank 0 on \S+ grows by \d+ MiB a minute", text_of(warning))
    assert re.search(r"killed for lack of memory.* of 400 MiB were in use.*It was a leak", text_of(death), re.DOTALL)
    assert (healthy.wait(), healthy.incidents()) == (0, [])


@pytest.mark.slow
def test_an_oom_kill_is_put_down_to_one_request_or_to_a_loader_worker(limited):
    asks, loads = limited(ONE_REQUEST), limited(WORKER_LEAKS)
    began = asks.report("began")
    asks.metrics_when(lambda m: m.value("train_node_memory_available_bytes") < 400 << 20 and time.time() > began + 5)
    asks.tell("ask")
    text = text_of(asks.incident())
    assert "one large request" in text
    assert "Find that request" in text

    text = text_of(loads.incident(lambda incident: incident["kind"] == "dead"))
    print(text)
    assert "It was a leak: the memory of the DataLoader workers of rank 0 had grown" in text
