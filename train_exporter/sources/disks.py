"""Reads the room on the file systems that checkpoints go to, and the size of each save.

A dead mount blocks these calls for good. So they run on a thread that nobody waits for, and only one at a time.
"""

import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from train_exporter.system.threads import UnlistedThread

_MOST_DISKS = 4
_MOST_FILES = 4096  # that are looked at after a save
_LISTINGS_KEPT = 4


class DiskReading(NamedTuple):
    at: float
    folder: str
    free_bytes: int
    total_bytes: int
    saves: int = 0  # how many have been measured
    save_bytes: int | None = None  # of the files that the latest one has added


class DiskReader:
    def __init__(self) -> None:
        self.readings: Mapping[int, DiskReading] = {}  # by device; replaced whole, since another thread writes it
        self._thread: UnlistedThread | None = None
        self._listings: deque[set[str]] = deque(maxlen=_LISTINGS_KEPT)
        self._listed_at = 0.0

    def start_reading(self, folder: str, has_saved: bool) -> bool:
        """`has_saved` means that a save to `folder` has ended since the last reading. False while that one runs."""
        if self._thread is not None and self._thread.is_alive():
            return False
        self._thread = UnlistedThread(self._read, folder, has_saved)
        return True

    def _read(self, folder: str, has_saved: bool) -> None:
        readings = dict(self.readings)
        with suppress(OSError, ValueError):
            device = os.stat(_nearest_existing(folder)).st_dev
            known = readings.pop(device, DiskReading(0.0, folder, 0, 0))
            readings[device] = known._replace(folder=folder)
            if has_saved:
                readings[device] = readings[device]._replace(saves=known.saves + 1, save_bytes=self._added(folder))
        fresh = {}
        for device, known in list(readings.items())[-_MOST_DISKS:]:
            with suppress(OSError, ValueError):
                disk = os.statvfs(_nearest_existing(known.folder))
                if disk.f_blocks:  # a file system with no size of its own reports no blocks
                    free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
                    fresh[device] = known._replace(at=time.monotonic(), free_bytes=free, total_bytes=total)
        self.readings = fresh

    def _added(self, folder: str) -> int | None:
        """Files that are written over need no more room. After the first save, it is unknown whether they will be."""
        since, self._listed_at = self._listed_at, time.time()
        listing, added, folders = set[str](), 0, [folder]
        for each in folders:  # grows while it is walked, by the new folders of a distributed checkpoint
            with suppress(OSError), os.scandir(each) as entries:
                for entry in islice(entries, _MOST_FILES - len(listing)):
                    listing.add(entry.path)
                    if not since or any(entry.path in earlier for earlier in self._listings):
                        continue
                    if (stat := entry.stat(follow_symlinks=False)).st_mtime < since:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        added += stat.st_size
        self._listings.append(listing)
        return added if since else None


def _nearest_existing(folder: str) -> str:
    """A save may make its folder, and a rotation may rename or delete it."""
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder
