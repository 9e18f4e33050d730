"""How much of the host's memory, a GPU's memory or a disk is in use, and how that grows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Growth:
    """A stretch of time in all parts of which the low points have risen."""

    seconds: float = 0.0
    bytes_per_second: float = 0.0
    peak_bytes: int = 0  # how high usage now gets: its low point, and the swing above that

    @property
    def bytes(self) -> float:
        return self.seconds * self.bytes_per_second


@dataclass(frozen=True, slots=True)
class Usage:
    used_bytes: int = 0
    limit_bytes: int | None = None  # None for a process, which shares its node's limit
    earlier_bytes: int | None = None  # the low point of the last few seconds, which tells a sudden rise
    growth: Growth | None = None  # left out while it is too small to matter
    remaining_seconds: float | None = None  # until the limit, if the growth goes on
    near_seconds: float | None = None  # how long the limit has been near enough for a warning, if it is

    @property
    def free_bytes(self) -> int:
        return max((self.limit_bytes or 0) - self.used_bytes, 0)


@dataclass(frozen=True, slots=True)
class Memory:
    """A rank's memory. Once the rank has failed, these stay as they were just before."""

    own: Usage | None = None  # anonymous, shared and swapped pages, but no mapped files
    workers: Usage | None = None  # what its loader workers have added to the pages that they were forked with
    node: Usage | None = None  # only once it has failed; until then, see `Node.memory`
    device: Usage | None = None  # allocated by torch on its GPU, against what torch may take there
    device_reserved_bytes: int | None = None
    after_oom_kill: bool = False  # it failed just after the kernel had killed some process for memory


@dataclass(frozen=True, slots=True)
class Disk:
    """A file system that checkpoints go to."""

    usage: Usage = Usage()
    folder: str = ""  # of the latest save; as private as a stack
    save_bytes: int | None = None  # of the files that the latest save has added, and not written over
