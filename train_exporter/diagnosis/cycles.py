"""Who is to blame when ranks wait for one another in a cycle? The fewest ranks whose wrong call would explain it all.

Counting the ranks that wait in each op does not tell. When one rank skips an op of a small group, the few peers that it
leaves there are outnumbered by the whole job in the next op, and yet they are innocent.
"""

from collections.abc import Mapping, Sequence

from train_exporter.diagnosis.graph import WaitGraph, WaitPoint

_MOST_TRIALS = 8  # each takes time linear in the ranks


def fewest_to_blame(graph: WaitGraph, component: Sequence[WaitPoint]) -> list[int]:
    """Every cycle passes through the culprits, so they wait at, or are missing from, a point that is on all cycles.

    Each such point offers two explanations. The one with the fewest ranks wins, and a tie blames nobody.
    """
    successors = {point: graph.successors(point) for point in component}
    awaited = {rank for point in component for rank in point.awaited}
    explanations: set[frozenset[int]] = set()
    candidates = _find_cycle(successors, without=None)
    for _ in range(_MOST_TRIALS):
        if not candidates:
            break
        point = candidates.pop()
        if other_cycle := set(_find_cycle(successors, without=point)):
            candidates = [candidate for candidate in candidates if candidate in other_cycle]
        else:
            needed_elsewhere = awaited.intersection(point.ranks)
            explanations.update(frozenset(ranks) for ranks in (needed_elsewhere, point.awaited) if ranks)
    if candidates or not explanations:
        return []
    best, *rest = sorted(explanations, key=len)
    return [] if rest and len(rest[0]) == len(best) else sorted(best)


def _find_cycle(successors: Mapping[WaitPoint, Sequence[WaitPoint]], without: WaitPoint | None) -> list[WaitPoint]:
    """A depth-first search for any cycle that avoids the point `without`."""
    done = {without}
    for start in successors:
        path = {} if start in done else {start: iter(successors[start])}
        while path:
            last = next(reversed(path))
            point = next((point for point in path[last] if point not in done), None)
            if point is None:
                done.add(path.popitem()[0])
            elif point in path:
                points = list(path)
                return points[points.index(point) :]
            else:
                path[point] = iter(successors[point])
    return []
