"""What is said of a limit that is near, and of a death at the limit."""

from dataclasses import replace

import pytest

from tests.support import samples
from tests.support.samples import GIB
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted, redacted_verdict
from train_exporter.model.snapshot import Exit, Failure
from train_exporter.model.usage import Disk, Growth, Memory, Usage

LEAK = Growth(600, GIB / 60, 52 * GIB)
NEAR = Usage(52 * GIB, 64 * GIB, growth=LEAK, remaining_seconds=720, near_seconds=5)
GROWS, FLAT = Usage(12 * GIB, growth=LEAK), Usage(12 * GIB)
FULL_DISK = Disk(Usage(63 * GIB, 64 * GIB, remaining_seconds=60, near_seconds=5), "/secret/run", 2 * GIB)


def job(second=None, **node):
    ranks = [samples.rank(0, world_size=2, memory=Memory(FLAT)), second or samples.rank(1, world_size=2)]
    return samples.snapshot(ranks, nodes=(samples.node(**node),))


def text_of(verdict):
    return "\n".join([verdict.headline, *verdict.details, verdict.advice])


@pytest.mark.parametrize(
    ("memory", "culprits", "claim"),
    [
        (Memory(GROWS), (1,), "memory in about 12 min: rank 1 on gpu-7 grows by 1.0 GiB a minute."),
        (Memory(FLAT, GROWS), (1,), "the DataLoader workers of rank 1 on gpu-7 grow by 1.0 GiB a minute."),
        (Memory(FLAT), (), "memory on gpu-7 fills by 1.0 GiB a minute, mostly outside ranks 0-1."),
        (Memory(Usage(growth=Growth(600, GIB / 600))), (), "mostly outside ranks 0-1."),
    ],
)
def test_the_process_that_grows_is_named(memory, culprits, claim):
    verdict = diagnose(job(samples.rank(1, world_size=2, memory=memory), memory=NEAR))
    assert (verdict.kind, verdict.cause, verdict.culprits) == ("near_limit", "memory", culprits)
    assert verdict.headline.endswith(claim)
    assert (verdict.remaining_seconds, verdict.page_due) == (720, False)


def test_growth_that_is_far_from_the_limit_or_in_a_job_that_has_ended_is_nothing():
    assert not diagnose(job(memory=replace(NEAR, near_seconds=None))).is_incident
    whole = job(memory=NEAR, disks=(FULL_DISK,))
    assert not diagnose(replace(whole, ranks=tuple(map(samples.ended, whole.ranks)))).is_incident


def test_the_nearest_limit_leads_and_pages_at_once():
    verdict = diagnose(job(samples.rank(1, world_size=2, memory=Memory(device=NEAR)), disks=(FULL_DISK,)))
    assert verdict.headline == "Out of disk space in about 60 s: the next checkpoint on gpu-7 will not fit."
    assert "Also: Out of GPU memory in about 12 min: the tensors of rank 1" in text_of(verdict)
    assert verdict.page_due


def test_the_checkpoints_folder_is_as_private_as_a_stack():
    snapshot = job(disks=(FULL_DISK,))
    verdict = diagnose(snapshot)
    assert "/secret" in text_of(verdict)
    assert "/secret" not in repr((redacted(snapshot), redacted_verdict(verdict, snapshot)))


def death(memory, failure=None, oom_killed=False, **node):
    rank = samples.ended(samples.rank(1, world_size=2), "failed", memory=memory, failure=failure)
    return text_of(diagnose(job(rank if failure else replace(rank, exit=Exit(1.0, -9, oom_killed)), **node)))


def host(used, earlier, growth=None):
    return Usage(used * GIB, 32 * GIB, earlier and earlier * GIB, growth)


@pytest.mark.parametrize(
    ("memory", "reason"),
    [
        (Memory(GROWS, node=host(31, 31)), "It was a leak: the memory of rank 1 had grown steadily for 10 min"),
        (Memory(FLAT, GROWS, host(31, 31)), "It was a leak: the memory of the DataLoader workers of rank 1"),
        (Memory(FLAT, node=host(31, 24)), "one large request"),
        (Memory(FLAT, node=host(31, 31, LEAK)), "Something other than the ranks had grown"),
        (Memory(Usage(GIB), node=host(31, 31)), "Other processes, or files in memory, held 18.0 GiB"),
        (Memory(FLAT, node=host(31, 31)), "needs about as much as it may have"),
        (Memory(FLAT, node=host(31, None)), "had not begun to train"),
    ],
)
def test_an_oom_kill_gets_its_reason(memory, reason):
    text = death(memory, oom_killed=True)
    assert "31.0 GiB of 32.0 GiB were in use" in text
    assert reason in text
    assert "dmesg" not in text


def test_another_sigkill_is_put_down_to_memory_only_after_steady_growth():
    assert "It looks like a leak" in death(Memory(GROWS))
    assert "GiB" not in death(Memory(FLAT, node=host(31, 24)))


def gpu_error(asked, free, allocated, cached):
    message = (
        f"CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total capacity of 80.00 GiB of which "
        f"{free:.2f} GiB is free. Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, and "
        f"{cached:.2f} GiB is reserved by PyTorch but unallocated."
    )
    return Failure("OutOfMemoryError", message, age_seconds=1.0)


@pytest.mark.parametrize(
    ("error", "growth", "reason"),
    [
        (gpu_error(1, 0.5, 78, 0), Growth(600, GIB / 20), "It was a leak"),
        (gpu_error(60, 29, 50, 0), Growth(600, GIB / 50), "one large request"),
        (gpu_error(1, 0.5, 40, 0), None, "Another process, or a library other than torch, held 39.5 GiB"),
        (gpu_error(4, 1, 60, 18), None, "It was fragmentation"),
        (gpu_error(1, 0.5, 78, 0.2), None, "a step needs more than that GPU has"),
    ],
)
def test_a_gpus_oom_gets_its_reason(error, growth, reason):
    assert reason in death(Memory(device=Usage(growth=growth)), error)


def test_an_oom_message_without_figures_is_only_quoted():
    assert "It " not in death(Memory(FLAT), Failure("RuntimeError", "out of memory. Tried to allocate lots"))


def test_a_failed_write_is_put_down_to_the_disk_only_if_that_is_full():
    failure = Failure("OSError", "[Errno 28] No space left on device")
    assert "The disk of the checkpoints is full" in death(None, failure, disks=(FULL_DISK,))
    assert "checkpoints is full" not in death(None, failure, disks=(Disk(Usage(GIB, 64 * GIB)),))
