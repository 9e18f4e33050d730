"""Where is everybody else? A verdict gives the line of each side, above all when it blames nobody."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.story import activity
from train_exporter.diagnosis.where import trail, training_thread
from train_exporter.model.causes import STILL_STEPPING
from train_exporter.model.snapshot import Rank
from train_exporter.model.verdict import Waiters
from train_exporter.model.wording import capitalised, duration, name_ranks

_MOST_OPS, _MOST_LINES = 3, 2
_MOST_STACKS_READ = 256  # for each op, so that the time for a verdict does not grow with a large job's stacks


def other_sides(graph: WaitGraph, finding: Finding, waiters: Sequence[Waiters], shown: Rank | None) -> list[str]:
    """`shown` is the culprit whose story has been told."""
    if finding.kind in STILL_STEPPING:
        return []
    return [*_outside_ops(graph, finding, shown), *_in_ops(graph, finding, waiters)]


def _trail(graph: WaitGraph, rank: Rank) -> str:
    wait, thread = graph.waits.get(rank.rank), training_thread(rank)
    return trail(wait.frames if wait else ()) or trail(thread.frames if thread else ())


def _outside_ops(graph: WaitGraph, finding: Finding, shown: Rank | None) -> Iterator[str]:
    """Culprits at other lines than the one shown, and ranks that are as quiet but wait in no op."""
    if finding.kind == "dead":
        return
    culprits, told = set(finding.culprits), shown and _trail(graph, shown)
    sides = defaultdict(list)
    for rank in graph.snapshot.ranks:
        is_quiet = rank.rank in culprits or rank.overdue_seconds > -rank.limit_seconds / 2
        if rank.live and rank.process and rank.launching is None and is_quiet and rank.rank not in graph.waits:
            line = _trail(graph, rank)
            if line and not (rank.rank in culprits and line == told):
                sides[rank.rank not in culprits, activity(rank.process, training_thread(rank)), line].append(rank.rank)
    for (_, doing, line), ranks in sorted(sides.items(), key=lambda side: (side[0][0], -len(side[1])))[:_MOST_LINES]:
        yield f"{capitalised(name_ranks(ranks))} {'is' if len(ranks) == 1 else 'are'} {doing} in {line}."


def _in_ops(graph: WaitGraph, finding: Finding, waiters: Sequence[Waiters]) -> Iterator[str]:
    # With a culprit, the ops with the most ranks show what it costs. Without one, those with the fewest are suspect.
    whom = ""
    if finding.culprits and not finding.claim:
        waiters = waiters[::-1]
        whom = " for it" if len(finding.culprits) == 1 else " for them"
    for each in waiters[:_MOST_OPS]:
        op = "a collective" if each.op == "unknown" else each.op
        op += f" #{each.position}" if each.group and each.position else ""
        op += f" of group {each.group}" if each.group not in ("", "0") else ""
        if each.timeout_seconds:
            op += (
                f", which times out in {duration(each.seconds_left)}" if each.seconds_left > 0 else ", past its timeout"
            )
        who = f"{capitalised(name_ranks(each.ranks))} wait{'s' * (len(each.ranks) == 1)}"
        yield f"{who}{whom} in {op}{_lines_of(graph, each.ranks)}."
    if rest := sum(len(each.ranks) for each in waiters[_MOST_OPS:]):
        yield f"{rest} more ranks wait in other ops."


def _lines_of(graph: WaitGraph, numbers: Iterable[int]) -> str:
    """Ranks may have come to one op from different lines."""
    by_line = defaultdict(list)
    for number in islice(numbers, _MOST_STACKS_READ):
        if line := _trail(graph, graph.ranks[number]):
            by_line[line].append(number)
    if len(by_line) <= 1:
        return "".join(f": {line}" for line in by_line)
    by_size = sorted(by_line, key=lambda line: len(by_line[line]))
    return ": " + "; ".join(f"{name_ranks(by_line[line])} in {line}" for line in (by_size[0], by_size[-1]))
