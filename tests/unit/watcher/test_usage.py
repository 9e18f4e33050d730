"""Who is found to grow, and whether the next checkpoint fits, from simulated readings."""

from types import SimpleNamespace

import pytest

from train_exporter.model.snapshot import Gpu, Node
from train_exporter.sources.disks import DiskReading
from train_exporter.watcher.job import memory_usage
from train_exporter.watcher.job.disk_usage import FollowedDisk

GIB = 1 << 30


class Member:
    pid, live = 1, True

    def __init__(self):
        self.board = SimpleNamespace(steps=1, returned_at=0, has_raised=False, worker_pids=[], device_memory=[0] * 5)


@pytest.fixture
def follow(monkeypatch):
    """`sizes_at` gives the GiB in use on the node, and those of each process by its pid. The rank's pid is 1."""

    def run(sizes_at, seconds=100):
        usage, member = memory_usage.MemoryUsage(lambda: False), Member()
        for now in range(1, seconds):
            used, sizes = sizes_at(now)
            monkeypatch.setattr(memory_usage, "held_bytes", {pid: int(n * GIB) for pid, n in sizes.items()}.get)
            member.board.worker_pids = list(sizes)[1:]
            usage.observe([member], Node("", 1, int((64 - used) * GIB), 64 * GIB), True, now)
        return usage, member

    return run


def test_a_rank_that_maps_more_and_more_of_a_dataset_in_shared_memory_is_no_leak(follow):
    usage, _ = follow(lambda now: (50, {1: now / 4}))
    assert usage.node.near_seconds is None


def test_a_leak_is_found_though_other_programs_make_the_nodes_line_ragged(follow):
    usage, _ = follow(lambda now: (now / 4 + 12 * (20 < now < 60 or now > 93), {1: now / 4}))
    assert usage.node.near_seconds is not None


def test_another_program_that_loads_a_model_is_not_carried_on_to_the_limit(follow):
    usage, _ = follow(lambda now: (4 + now / 3, {1: 1}), seconds=60)
    assert usage.node.remaining_seconds == pytest.approx(121)
    assert usage.node.near_seconds is None


def test_another_program_that_leaks_is_announced_with_a_third_of_the_time_left(follow):
    usage, _ = follow(lambda now: (4 + now / 3, {1: 1}), seconds=120)
    assert usage.node.near_seconds is not None


def test_workers_that_are_forked_from_a_leaking_rank_do_not_grow(follow):
    usage, member = follow(lambda now: (now / 4, {1: now / 4, 2 + now // 10: now // 10 * 2.5}))
    memory = usage.of_rank(member)
    assert memory.own.growth is not None
    assert memory.workers.growth is None


def test_a_dead_ranks_figures_are_those_from_before_its_death(follow):
    usage, member = follow(lambda now: (now / 4, {1: now / 4}) if now < 97 else (0, {}))
    member.live = False
    memory = usage.of_rank(member)
    assert memory.own.used_bytes == memory.node.used_bytes == 24 * GIB
    assert memory.own.growth.seconds == pytest.approx(95)


def test_what_others_hold_on_the_gpu_lowers_its_limit(follow):
    usage, member = follow(lambda _: (1, {1: 1}), seconds=2)
    usage.note_gpu(member, Gpu("", memory_used_bytes=50 * GIB, memory_total_bytes=80 * GIB))
    member.board.device_memory = [2.0, 10 * GIB, 20 * GIB, 20 * GIB, 80 * GIB]
    usage.observe([member], Node(""), True, 3.0)
    assert usage.of_rank(member).device.limit_bytes == 50 * GIB


def warned_at(free_at):
    """The times of a warning, on a disk of 100 GiB that gets a checkpoint of 10 GiB every 100 s."""
    disk, times = FollowedDisk(), []
    for now in range(100, 1000):
        saved_at = [100 * number for number in range(1, now // 100 + 1)]
        reading = DiskReading(now, "/run", free_at(now) * GIB, 100 * GIB, len(saved_at), 10 * GIB)
        disk.add(reading, saved_at, is_saving=False)
        times += [now] * (disk.disk.usage.near_seconds is not None)
    return times


def test_a_disk_that_someone_else_has_filled_is_announced_before_the_next_save():
    assert 520 < warned_at(lambda now: 50 if now < 520 else 5)[0] < 550


def test_a_rotation_that_saves_and_then_deletes_gets_time_for_that():
    assert not warned_at(lambda now: 5 if now % 100 < 10 and now > 200 else 15)


def test_a_rotation_that_deletes_first_is_not_warned_of_again_once_that_has_worked():
    assert max(warned_at(lambda _: 5)) < 300


def test_one_long_save_is_no_steady_growth():
    disk = FollowedDisk()
    for now in range(1, 200):
        written = min(now, 70) * 5 * GIB
        disk.add(DiskReading(now, "/run", 600 * GIB - written, 1000 * GIB), [70][: now > 70], is_saving=now <= 70)
        assert disk.disk.usage.near_seconds is None
