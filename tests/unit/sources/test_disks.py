import os
import threading
import time

from tests.support.waiting import wait_for
from train_exporter.sources.disks import DiskReader


def read(reader, folder, has_saved=True):
    asked_at = time.monotonic()
    wait_for(lambda: reader.start_reading(str(folder), has_saved))
    return wait_for(lambda: next((each for each in reader.readings.values() if each.at > asked_at), None))


def write(path, size):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(size))
    for each in (path, path.parent):  # the kernel's file times lag its clock by a few milliseconds
        os.utime(each, (time.time(),) * 2)


def test_a_save_needs_room_only_for_the_files_that_it_adds(tmp_path):
    reader = DiskReader()
    write(tmp_path / "last.pt", 100)
    assert read(reader, tmp_path).save_bytes is None
    write(tmp_path / "last.pt", 100)
    assert read(reader, tmp_path).save_bytes == 0
    write(tmp_path / "2.pt", 200)
    write(tmp_path / "step-2/0.distcp", 300)
    assert read(reader, tmp_path).save_bytes == 500


def test_a_folder_that_has_gone_is_read_through_its_parent(tmp_path):
    assert read(DiskReader(), tmp_path / "renamed/since").total_bytes > 0


def test_a_dead_mount_holds_up_one_thread_and_never_the_caller(tmp_path, monkeypatch):
    alive, statvfs, reader = threading.Event(), os.statvfs, DiskReader()
    monkeypatch.setattr(os, "statvfs", lambda path: alive.wait(60) and statvfs(path))
    assert [reader.start_reading(str(tmp_path), False) for _ in range(3)] == [True, False, False]
    assert not reader.readings
    alive.set()
    wait_for(lambda: reader.readings)
