"""Follows the file systems that the job's checkpoints go to."""

from collections.abc import Sequence

from train_exporter.model.usage import Disk
from train_exporter.sources.disks import DiskReader, DiskReading
from train_exporter.tracking.forecast import SHORTEST_SECONDS, Forecast, least_growth
from train_exporter.tracking.trend import Trend
from train_exporter.watcher.job.member import Member

_PERIOD_SECONDS = 0.9
_QUIET_PERIOD_SECONDS = 5.0  # once no save has ended for `_FRESH_SECONDS`; on a network, each reading is a request
_FRESH_SECONDS = 30.0
_SHORTEST_DELETION_SECONDS, _LONGEST_DELETION_SECONDS = 3.0, 300.0


class FollowedDisk:
    def __init__(self) -> None:
        self.disk, self.reading = Disk(), DiskReading(0.0, "", 0, 0)
        self._trend, self._forecast = Trend(), Forecast()
        self._next_save_fits = True
        self._makes_room = False  # the job deletes before it saves, so a save need not fit in what is free

    def add(self, reading: DiskReading, saved_at: Sequence[float], is_saving: bool, is_measured: bool = True) -> None:
        """`saved_at` has the times at which the last saves ended. `is_measured` says that the reading has the last."""
        self._makes_room |= reading.saves > self.reading.saves and not self._next_save_fits
        self.reading, now = reading, reading.at
        used, total = reading.total_bytes - reading.free_bytes, reading.total_bytes
        if not is_saving:  # one long save would pass for steady growth
            self._trend.add(now, used)
        needed, due_seconds = None if self._makes_room else reading.save_bytes, None
        if len(saved_at) > 1:
            period = saved_at[-1] - saved_at[-2]
            if is_measured and not is_saving:  # a save that is being written has taken part of the room that it needs
                # A rotation gets some time to delete its oldest checkpoint.
                patience = min(max(period / 4, _SHORTEST_DELETION_SECONDS), _LONGEST_DELETION_SECONDS)
                self._next_save_fits = total - (self._trend.low_since(now - patience) or 0) >= (needed or 0)
            due_seconds = None if self._next_save_fits else max(saved_at[-1] + period - now, 0.0)
        growth = self._trend.growth(least_growth(used, total), SHORTEST_SECONDS)
        self.disk = Disk(self._forecast.of(now, used, total, growth, due_seconds=due_seconds), reading.folder, needed)


class DiskUsage:
    def __init__(self) -> None:
        self.disks: tuple[Disk, ...] = ()  # the one that was saved to last comes last
        self._reader = DiskReader()
        self._followed: dict[int, FollowedDisk] = {}
        self._asked_at = self._measured_save_at = 0.0

    def observe(self, members: Sequence[Member], now: float) -> None:
        savers = [member.board for member in members if member.board.checkpoint_folder]
        if not savers:
            return
        board = max(savers, key=lambda board: board.saved_at[-1:])
        saved_at, is_saving = board.saved_at, any(each.running_saves for each in savers)
        latest = saved_at[-1] if saved_at else 0.0
        is_unmeasured = latest > self._measured_save_at

        readings = self._reader.readings
        self._followed = {device: self._followed.get(device) or FollowedDisk() for device in readings}
        for device, followed in self._followed.items():
            if readings[device].at > followed.reading.at:
                followed.add(readings[device], saved_at, is_saving, not is_unmeasured)
        self.disks = tuple(each.disk for each in self._followed.values() if now - each.reading.at < _FRESH_SECONDS)

        period = _PERIOD_SECONDS if is_saving or now - latest < _FRESH_SECONDS else _QUIET_PERIOD_SECONDS
        has_saved = is_unmeasured and not is_saving
        if now - self._asked_at >= period and self._reader.start_reading(board.checkpoint_folder or "", has_saved):
            self._asked_at = now
            self._measured_save_at = latest if has_saved else self._measured_save_at
