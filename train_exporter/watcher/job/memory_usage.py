"""Follows the memory of the node, of each rank and its loader workers, and of torch's allocator on each rank's GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from train_exporter.diagnosis.running_out import is_explained
from train_exporter.model.snapshot import Gpu, Node
from train_exporter.model.usage import Growth, Memory, Usage
from train_exporter.sources.process.memory import held_bytes
from train_exporter.tracking.forecast import SHORTEST_SECONDS, Forecast, least_growth
from train_exporter.tracking.trend import Trend
from train_exporter.watcher.job.member import Member

_PERIOD_SECONDS = 0.9  # ticks come faster while something looks wrong
_JUST_BEFORE_SECONDS = 6.0
_LEAST_BYTES = 16 << 20  # of a growth that is worth telling of after a death
_MOST_WORKERS = 256
_GPU_FRESH_SECONDS = 60.0


class _Host:
    """The memory of a process, of several together, or of the node."""

    def __init__(self) -> None:
        self.trend = Trend()
        self.used_bytes: int | None = None

    def add(self, now: float, used_bytes: int, trains: bool) -> None:
        self.used_bytes = used_bytes
        if trains:  # everything grows during start-up
            self.trend.add(now, used_bytes)

    def usage(self, least_bytes: float) -> Usage | None:
        if self.used_bytes is None:
            return None
        return Usage(self.used_bytes, growth=self.trend.growth(least_bytes, SHORTEST_SECONDS))

    def in_hindsight(self, usage: Usage | None, at: float) -> Usage | None:
        since = at - _JUST_BEFORE_SECONDS
        earlier, growth = self.trend.low_since(since), self.trend.last_growth(_LEAST_BYTES, since)
        return usage and replace(usage, earlier_bytes=None if earlier is None else int(earlier), growth=growth)


class _RankMemory:
    def __init__(self) -> None:
        self.memory, self.read_at = Memory(), 0.0
        self.last: Memory | None = None  # once it has failed
        self.node: Usage | None = None  # when the rank was last seen whole
        self.gpu: Gpu | None = None
        self.own, self.workers, self.device = _Host(), _Host(), _Host()
        self._forked_with: dict[int, int] = {}  # by worker
        self._forecast = Forecast()
        self._device_at = 0.0

    def read(self, member: Member, least_bytes: float, thorough: bool, now: float) -> bool:
        """False if the process is dying."""
        if (held := held_bytes(member.pid)) is None:
            return False
        self.read_at, self.last, trains = now, None, _trains(member)
        self.own.add(now, held, trains)
        if thorough and (member.board.worker_pids or self._forked_with):
            self.workers.add(now, self._added_by_workers(member.board.worker_pids), trains)
        device, reserved = self._of_device(member)
        self.memory = Memory(self.own.usage(least_bytes), self.workers.usage(least_bytes), None, device, reserved)
        return True

    def _added_by_workers(self, pids: Sequence[int]) -> int:
        """A worker begins with its rank's pages. Those of a loader that is not in use count too, while they live."""
        sizes = {pid: held_bytes(pid) for pid in [*dict.fromkeys((*pids, *self._forked_with))][:_MOST_WORKERS]}
        living = {pid: size for pid, size in sizes.items() if size is not None}
        self._forked_with = {pid: min(self._forked_with.get(pid, size), size) for pid, size in living.items()}
        return sum(living.values()) - sum(self._forked_with.values())

    def _of_device(self, member: Member) -> tuple[Usage | None, int | None]:
        at, allocated, peak, reserved, limit = member.board.device_memory
        if not at:
            return None, None
        if at == self._device_at:
            return self.memory.device, self.memory.device_reserved_bytes
        self.device.trend.add(at, allocated, peak)
        self._device_at, gpu = at, self.gpu
        if gpu and gpu.memory_total_bytes and gpu.memory_used_bytes and gpu.sample_age_seconds < _GPU_FRESH_SECONDS:
            limit = min(limit, reserved + max(gpu.memory_total_bytes - gpu.memory_used_bytes, 0))
        growth = self.device.trend.growth(least_growth(allocated, limit), SHORTEST_SECONDS)
        return self._forecast.of(at, int(allocated), int(limit), growth), int(reserved)


class MemoryUsage:
    """For one attempt of the job: the next starts afresh, or its leak would pass for the second tooth of a saw."""

    def __init__(self, has_new_oom_kill: Callable[[], bool]) -> None:
        self.node: Usage | None = None
        self._has_new_oom_kill = has_new_oom_kill
        self._node, self._forecast = _Host(), Forecast()
        self._ranks: dict[Member, _RankMemory] = {}
        self._observed_at, self._is_node_fresh = 0.0, False

    def observe(self, members: Sequence[Member], node: Node, is_node_fresh: bool, now: float) -> None:
        self._is_node_fresh |= is_node_fresh
        if now - self._observed_at < _PERIOD_SECONDS:
            return
        self._observed_at, thorough, self._is_node_fresh = now, self._is_node_fresh, False
        self._ranks = {member: self._ranks.get(member) or _RankMemory() for member in members}
        limit, free = node.memory_total_bytes or 0, node.memory_available_bytes or 0
        least = least_growth(limit - free, limit)
        whole = [member for member in members if _is_whole(member)]
        whole = [member for member in whole if self._ranks[member].read(member, least / len(members), thorough, now)]
        if whole and limit and node.memory_available_bytes is not None:
            if thorough or self.node is None:
                self._node.add(now, limit - free, all(map(_trains, whole)))
            self.node = self._of_node([self._ranks[member].memory for member in whole], limit - free, limit, now)
        for member in whole:
            self._ranks[member].node = self.node

    def _of_node(self, ranks: Sequence[Memory], used: int, limit: int, now: float) -> Usage:
        trend, least = self._node.trend, least_growth(used, limit)
        growth = trend.growth(least, SHORTEST_SECONDS)
        parts = [each.growth for rank in ranks for each in (rank.own, rank.workers) if each and each.growth]
        if parts and (rate := sum(part.bytes_per_second for part in parts)):
            # Other programs can make the node's line too ragged. It must still rise: a process also grows by mapping
            # shared memory that was there before.
            seconds = sum(part.bytes for part in parts) / rate
            risen = used - (trend.low_since(now - seconds) or used)
            of_job = Growth(seconds, min(rate, risen / seconds), used)
            growth = of_job if of_job.bytes > (growth.bytes if growth else least) else growth
        # Other programs on a shared machine start up and grow all the time, so only the job's growth warns early.
        return self._forecast.of(now, used, limit, growth, warns_early=bool(growth and is_explained(growth, parts)))

    def note_gpu(self, member: Member, gpu: Gpu | None) -> None:
        if member in self._ranks:
            self._ranks[member].gpu = gpu

    def of_rank(self, member: Member) -> Memory | None:
        rank = self._ranks.get(member)
        if rank is None or not rank.read_at:
            return None
        if _is_whole(member):
            return rank.memory
        if rank.last is None:
            memory, at = rank.memory, rank.read_at
            rank.last = replace(
                memory,
                own=rank.own.in_hindsight(memory.own, at),
                workers=rank.workers.in_hindsight(memory.workers, at),
                node=self._node.in_hindsight(rank.node, at),
                device=rank.device.in_hindsight(memory.device, at),
                after_oom_kill=self._has_new_oom_kill(),
            )
        return rank.last


def _trains(member: Member) -> bool:
    return bool(member.board.steps or member.board.runs_without_optimizer)


def _is_whole(member: Member) -> bool:
    """A rank that has raised or returned frees its memory, which would wipe out the figures that explain its end."""
    return member.live and not member.board.returned_at and not member.board.has_raised
