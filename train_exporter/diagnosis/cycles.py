"""Who is at fault in a cycle: the fewest ranks that, by going astray, would account for all of it.

How many ranks wait on each side does not tell. When one rank skips an op of a small group, it is the few peers that it
leaves there who are outnumbered, by the whole job in the next op.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from train_exporter.diagnosis.graph import Side, WaitGraph

_MOST_TRIALS = 8  # each takes time linear in the ranks


def fewest_strays(graph: WaitGraph, knot: Sequence[Side]) -> list[int]:
    """Nobody on a tie. Every cycle must pass through the strays, so they are in, or missing from, a side on all."""
    successors = {side: list(graph.successors(side)) for side in knot}
    missed: dict[Side, set[int]] = {side: set() for side in knot}  # its ranks that another side waits for
    for side in knot:
        for rank in side.awaited:
            missed[graph.side_of[rank]].add(rank)
    accounts: set[frozenset[int]] = set()
    candidates = _a_cycle(successors, without=None)
    for _ in range(_MOST_TRIALS):
        if not candidates:
            break
        side = candidates.pop()
        if other := set(_a_cycle(successors, without=side)):
            candidates = [candidate for candidate in candidates if candidate in other]
        else:
            accounts.update(frozenset(ranks) for ranks in (missed[side], side.awaited) if ranks)
    if candidates or not accounts:
        return []
    best, *rest = sorted(accounts, key=len)
    return [] if rest and len(rest[0]) == len(best) else sorted(best)


def _a_cycle(successors: Mapping[Side, Sequence[Side]], without: Side | None) -> list[Side]:
    done = {without}
    for start in successors:
        path = {} if start in done else {start: iter(successors[start])}
        while path:
            last = next(reversed(path))
            side = next((side for side in path[last] if side not in done), None)
            if side is None:
                done.add(path.popitem()[0])
            elif side in path:
                sides = list(path)
                return sides[sides.index(side) :]
            else:
                path[side] = iter(successors[side])
    return []
