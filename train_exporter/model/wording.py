"""Ranks, durations and places as people say them."""

import signal
from collections.abc import Iterable, Sequence

from train_exporter.model.snapshot import Frame

BLOCKERS: dict[str, str] = {
    "lock": "blocked on a lock or queue",
    "futex": "blocked in native code",
    "pipe": "blocked on a pipe",
    "socket": "blocked on a socket",
    "disk": "blocked on storage",
    "file_lock": "blocked on a file lock",
    "sleep": "sleeping",
    "child": "waiting for a child process",
    "terminal": "blocked on the terminal, as for typed input",
    "poll": "waiting for an event",
    "store": "waiting in a store",
}


def rank_ranges(ranks: Iterable[int], most: int = 6) -> str:
    """The ranks in the form "0, 2-7", cut short after `most` ranges."""
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and rank == ranges[-1][1] + 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:most])
    rest = sum(last - first + 1 for first, last in ranges[most:])
    return f"{text} and {rest} more" if rest else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {rank_ranges(ranks)}"


def name_hosts(hosts: Iterable[str], most: int = 3) -> str:
    names = sorted(set(hosts))
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more hosts" if rest > 0 else "")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """A number of bytes, as in "800 MiB" or "2.5 GiB"."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20)):
        if count >= scale:
            return f"{count / scale:.{1 if count < 10 * scale or unit != 'MiB' else 0}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def step_time(seconds: float) -> str:
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if 1 <= seconds < 100 else duration(seconds)


def place(frame: Frame) -> str:
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"


def ending(status: int) -> str:
    """How a process ended, given its exit code or minus its signal."""
    if status >= 0:
        return f"exited with status {status}"
    named = -status in signal.valid_signals() and -status < signal.SIGRTMIN
    return f"was killed by {signal.Signals(-status).name if named else f'signal {-status}'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
