"""A group's members as ranges, which stay small however large the job."""

from collections.abc import Sequence


def as_runs(ranks: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """Packs ascending ranks into the (start, stop, step) ranges of `Group.members`."""
    runs = []
    start = 0
    while start < len(ranks):
        end = start + 1
        step = ranks[end] - ranks[start] if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        runs.append((ranks[start], ranks[end - 1] + 1, step))
        start = end
    return tuple(runs)
