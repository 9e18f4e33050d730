"""Stalls in which every rank at the root waits: a mismatch, a stuck collective or a failed rendezvous."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from train_exporter.diagnosis.advice import WITHIN_ONE_HOST
from train_exporter.diagnosis.cycles import fewest_strays
from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import Side, WaitGraph
from train_exporter.diagnosis.roots import stall_of
from train_exporter.diagnosis.waits import Wait, blocked_elsewhere
from train_exporter.diagnosis.where import user_frame, where_stopped
from train_exporter.model.wording import name_hosts, name_ranks

_SETTLED_SECONDS = 2.0  # a rank that has only just arrived may be about to complete the op
_MOST_LINK_NOTES = 2
_EQUAL_SIZED = ("all_reduce", "broadcast", "reduce")


def deadlock(graph: WaitGraph) -> Finding | None:
    findings = [finding for knot in graph.knots() if (finding := _judge_knot(graph, knot))]
    if not findings:
        return None
    # Replicas of a model often deadlock in the same way at once.
    first = max(findings, key=lambda finding: (finding.conclusive, len(finding.culprits) > 0))
    culprits = sorted({rank for finding in findings if finding.cause == first.cause for rank in finding.culprits})
    places = {
        rank: user_frame(graph.waits[rank].frames) or where_stopped(graph.ranks[rank])
        for rank in culprits
        if rank in graph.waits
    }
    return replace(first, culprits=culprits, places=places)


def _judge_knot(graph: WaitGraph, knot: Sequence[Side]) -> Finding | None:
    members = [rank for side in knot for rank in side.ranks]
    lasted = min(graph.ranks[rank].overdue_seconds for rank in members)
    if lasted <= 0 or any(graph.waits[rank].age_seconds < _SETTLED_SECONDS for rank in members):
        return None
    if any(rank not in graph.waits for side in knot for rank in side.awaited):
        return None  # it waits for a rank that is within its limit, or that we cannot read
    if knot[0].wait.address is not None and len(knot) == 1:
        return _judge_rendezvous(graph, knot[0], lasted)
    if len(knot) > 1:
        awaited = {rank for side in knot for rank in side.awaited}
        elsewhere = [graph.ranks[rank] for rank in sorted(awaited) if not graph.waits[rank].firm]
        # On a crowded node, every rank that spins on its device passes for working.
        if elsewhere and (len(elsewhere) < len(awaited) or all(map(blocked_elsewhere, elsewhere))):
            return stall_of(graph, elsewhere)
    if any(side.unseen for side in knot):
        return None
    finding = _judge_cycle(graph, knot, lasted) if len(knot) > 1 else _judge_one_op(graph, knot[0], lasted)
    evident = len(knot) == 1 and finding.cause == "collective_mismatch"
    return finding if evident or not any(map(graph.is_doubtful, knot)) else None


def _split(graph: WaitGraph, ranks: Sequence[int], trait: Callable[[Wait], Hashable]) -> dict[Hashable, list[int]]:
    """Ranks by a trait of their waits, fewest first, without those for which it is not known."""
    parts = defaultdict(list)
    for rank in ranks:
        if value := trait(graph.waits[rank]):
            parts[value].append(rank)
    return dict(sorted(parts.items(), key=lambda part: len(part[1])))


def _minority(parts: Sequence[Sequence[int]]) -> list[int]:
    *smaller, largest = sorted(parts, key=len)
    return sorted(rank for part in smaller for rank in part) if len(largest) > len(smaller[-1]) else []


def _judge_one_op(graph: WaitGraph, side: Side, lasted: float) -> Finding:
    wait = side.wait
    by_op = _split(graph, side.ranks, lambda each: each.op if each.op != "unknown" else None)
    if len(by_op) > 1:
        claim = f"ranks called different collectives as #{wait.position} of group {wait.group.name}"
        return Finding("stall", "collective_mismatch", _minority(list(by_op.values())), lasted, claim)
    by_size = _split(graph, side.ranks, lambda each: each.bytes if each.op in _EQUAL_SIZED else None)
    if len(by_size) > 1:
        sizes = "; ".join(f"{size} bytes on {name_ranks(ranks)}" for size, ranks in list(by_size.items())[:3])
        claim = f"ranks passed different sizes to {wait.op} #{wait.position} of group {wait.group.name}"
        return Finding("stall", "collective_mismatch", _minority(list(by_size.values())), lasted, claim, [f"{sizes}."])
    involved = [*side.ranks, *(op.peer for op in wait.transfers if op.peer is not None)]
    hosts = {graph.ranks[rank].host for rank in involved}
    claim = f"every rank has entered {next(iter(by_op), 'the same op')} #{wait.position} of group {wait.group.name}"
    if len(hosts) == 1:
        note = f"All are on {name_hosts(hosts)}, so the fault is within that host."
        return Finding("stall", "collective_stuck", (), lasted, claim, [note], advice=WITHIN_ONE_HOST)
    notes = [f"It does not complete between {name_hosts(hosts)}.", *_link_notes(graph, hosts)]
    return Finding("stall", "collective_stuck", (), lasted, claim, notes)


def _link_notes(graph: WaitGraph, hosts: set[str]) -> Iterator[str]:
    read = [node for node in graph.snapshot.nodes if node.host in hosts and node.link_faults is not None]
    faulty = [node for node in read if node.link_faults]
    for node in faulty[:_MOST_LINK_NOTES]:
        yield f"On {node.host}, {'; '.join(node.link_faults or ())}."
    if read and not faulty:
        yield f"The InfiniBand ports of {name_hosts(node.host for node in read)} are active, and show no errors."


def _judge_cycle(graph: WaitGraph, knot: Sequence[Side], lasted: float) -> Finding:
    if all(side.wait.transfers for side in knot):
        claim = "sends and receives wait for one another in a cycle"
        return Finding("stall", "collective_mismatch", sorted(side.ranks[0] for side in knot), lasted, claim)
    claim = "ranks wait for one another in different ops"
    culprits = fewest_strays(graph, knot)
    if not culprits and len(knot) == 2 and any(side.wait.transfers for side in knot):
        culprits = _minority([side.ranks for side in knot])  # its peer is where the rest of the group is
    return Finding("stall", "collective_mismatch", culprits, lasted, claim)


def _judge_rendezvous(graph: WaitGraph, side: Side, lasted: float) -> Finding | None:
    by_port = _split(graph, side.ranks, lambda wait: (wait.address or "").rpartition(":")[2])
    by_address = _split(graph, side.ranks, lambda wait: wait.address)
    addresses = [f"{name_ranks(ranks).capitalize()} at {address}." for address, ranks in list(by_address.items())[:3]]
    if absent := [rank for rank in graph.snapshot.absent_ranks if rank not in graph.ranks]:
        return Finding("stall", "rendezvous", absent, lasted, f"{name_ranks(absent)} never came to {side.wait.op}")
    # One host may go by several names, so names count only when nothing else explains the wait.
    parts = by_port if len(by_port) > 1 or side.unseen else by_address
    if len(parts) > 1:
        claim = f"ranks called {side.wait.op} with different addresses"
        return Finding("stall", "rendezvous", _minority(list(parts.values())), lasted, claim, addresses)
    if side.unseen:
        return None
    return Finding(
        "stall", "rendezvous", (), lasted, f"every rank is in {side.wait.op}, which does not return", addresses
    )


def unexplained_stall(graph: WaitGraph) -> Finding | None:
    """All ranks are overdue, and the evidence does not say because of whom."""
    snapshot = graph.snapshot
    live = [rank for rank in snapshot.ranks if rank.live]
    lasted = min((rank.overdue_seconds for rank in live), default=0.0)
    if lasted <= 0 or any(wait.age_seconds < _SETTLED_SECONDS for wait in graph.waits.values()):
        return None
    if snapshot.complete:
        claim = "no rank makes progress, and the evidence does not say because of which"
        unread = f"Whether {name_ranks(sorted(graph.unsure))} wait in a collective cannot be read."
        return Finding("stall", "unknown", (), lasted, claim, [unread] if graph.unsure else [])
    missing = [rank for rank in range(snapshot.world_size) if rank not in graph.ranks]
    if snapshot.silent_hosts and any(side.unseen for side in graph.sides):
        claim = f"the rest wait for {name_ranks(missing)}, and {name_hosts(snapshot.silent_hosts)} does not answer"
        return Finding("stall", "dead", missing, lasted, claim)
    claim = f"the ranks seen here make no progress, and may be waiting for {name_ranks(missing)} elsewhere"
    return Finding("stall", "unknown", (), lasted, claim, conclusive=False)
