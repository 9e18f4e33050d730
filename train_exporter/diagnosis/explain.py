"""Puts a finding into words: who, where, who waits for them, and what to do next."""

from __future__ import annotations

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from train_exporter.diagnosis.advice import advice_for
from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.slowness import advice_for_healthy
from train_exporter.diagnosis.where import awaited_worker, main_thread, training_thread, where_stopped, worker_frame
from train_exporter.model.snapshot import Failure, Frame, Node, Process, Rank, Snapshot, Thread
from train_exporter.model.verdict import Suspect, Verdict, Waiters
from train_exporter.model.wording import BLOCKERS, capitalised, duration, name_hosts, name_ranks, place

RAISED = "Raised"  # opens the one line of a verdict that quotes an exception
_MOST_WAITER_LINES = 3
_DEVICE_ERROR = re.compile(r"\b(CUDA( driver)?|NCCL|HIP) error\b")


def explain(graph: WaitGraph, finding: Finding) -> Verdict:
    snapshot, waiters = graph.snapshot, _waiters(graph)
    if finding.kind == "healthy":
        text = _healthy_text(snapshot)
        return Verdict(waiters=waiters, summary=text, headline=f"Healthy: {text}.", advice=advice_for_healthy(snapshot))
    culprits = [graph.ranks[number] for number in sorted(finding.culprits) if number in graph.ranks]
    places = {
        rank.rank: finding.places.get(rank.rank, None if finding.places else where_stopped(rank)) for rank in culprits
    }
    suspects = tuple(
        Suspect(number, graph.ranks[number].host if number in places else "", places.get(number))
        for number in sorted(finding.culprits)
    )
    shown = next((rank for rank in culprits if places[rank.rank]), culprits[0] if culprits else None)
    where = places[shown.rank] if shown else None
    hosts = name_hosts([suspect.host for suspect in suspects if suspect.host] or snapshot.silent_hosts)
    who = f"{name_ranks(finding.culprits)} on {hosts}".removesuffix(" on ") if suspects else "no single rank"
    moves = finding.kind == "stall" and finding.cause in (
        "dataloader",
        "checkpoint",
        "user_code",
        "frozen",
        "rendezvous",
    )
    working = moves and bool(culprits) and all(_is_working(rank) and rank.rank not in graph.waits for rank in culprits)
    urgent = min((w for w in waiters if w.timeout_seconds), key=_seconds_left, default=None)
    blamed = set(finding.culprits)
    victims = [w for w in waiters if not blamed.issuperset(w.ranks)] if finding.kind != "slow" else []
    summary = f"{who}: {finding.cause}" + (f" in {place(where)}" if where else "")
    for side in victims[-1:] if suspects else victims[:2]:
        summary += f"; {name_ranks(side.ranks)} wait{'s' * (len(side.ranks) == 1)} in {side.op}"
    claim = finding.claim or f"{who} {_doing(finding, culprits)}"
    details = [
        *([f"The odd one out is {who}."] if finding.claim and culprits and len(culprits) < len(graph.waits) else []),
        *(_evidence(shown, where, finding, _node(snapshot, shown)) if shown else ()),
        *finding.notes,
        *(_waiter_lines(waiters, finding) if finding.kind != "slow" else ()),
    ]
    return Verdict(
        finding.kind,
        finding.cause,
        suspects,
        waiters,
        timeout_seconds=urgent.timeout_seconds if urgent and finding.kind != "slow" else None,
        lasted_seconds=finding.lasted_seconds,
        page_after_seconds=_page_after(snapshot, finding, culprits, working),
        working=working,
        conclusive=finding.conclusive,
        cost_ratio=finding.cost_ratio,
        summary=summary,
        headline=f"{_lead(snapshot, finding, culprits, urgent)}: {claim}.",
        details=tuple(details),
        advice=advice_for(finding, shown, working),
    )


def _page_after(snapshot: Snapshot, finding: Finding, culprits: Sequence[Rank], working: bool) -> float:
    if finding.kind == "near_timeout":
        return 0.0  # half of the timeout has been the wait
    if working:
        return max(snapshot.page_after_seconds, snapshot.grace_seconds - culprits[0].limit_seconds)
    return snapshot.page_after_seconds


def _is_working(rank: Rank) -> bool:
    awaited = awaited_worker(rank)
    helpers = [awaited[1]] if awaited else rank.workers if rank.phase == "input" else ()
    return not rank.suspended and any(process.working for process in (rank.process, *helpers) if process)


def _node(snapshot: Snapshot, rank: Rank) -> Node | None:
    return next((node for node in snapshot.nodes if node.host == rank.host), None)


def _waiters(graph: WaitGraph) -> tuple[Waiters, ...]:
    """The smallest side first."""
    sides = defaultdict(list)
    for rank, wait in graph.waits.items():
        sides[wait.op, wait.group.name, None if wait.transfers else wait.position].append(rank)
    waiters = []
    for (op, group, position), ranks in sides.items():
        longest = max((graph.waits[rank] for rank in ranks), key=lambda wait: wait.age_seconds)
        waiters.append(Waiters(op, group, tuple(ranks), position, longest.age_seconds, longest.timeout_seconds))
    return tuple(sorted(waiters, key=lambda side: (len(side.ranks), side.ranks[0])))


def _seconds_left(side: Waiters) -> float:
    return (side.timeout_seconds or 0.0) - side.waited_seconds


def _healthy_text(snapshot: Snapshot) -> str:
    states = Counter(rank.state for rank in snapshot.ranks)
    text = ", ".join(f"{count} rank{'s' * (count > 1)} {state}" for state, count in states.most_common())
    return f"{text}, at step {max(rank.steps for rank in snapshot.ranks)}" if text else "no rank has attached"


def _lead(snapshot: Snapshot, finding: Finding, culprits: Sequence[Rank], urgent: Waiters | None) -> str:
    if finding.kind == "slow":
        return f"Slow, at a cost of {finding.cost_ratio or 0:.0%} of step time"
    if finding.kind == "near_timeout":
        return f"Timeout in {duration(_seconds_left(urgent) if urgent else 0)}"
    if finding.kind == "dead":
        return "Failed"
    idle = [rank.progress_age_seconds for rank in culprits or snapshot.ranks if rank.live]
    return f"Stalled for {duration(min(idle, default=finding.lasted_seconds))}"


def _doing(finding: Finding, culprits: Sequence[Rank]) -> str:
    first = culprits[0]
    is_, has, its = ("is", "has", "its") if len(culprits) == 1 else ("are", "have", "their")
    if finding.cause == "gpu" and finding.kind != "slow" and not first.gpu_failed:
        return f"{has} a GPU kernel that does not end"
    if finding.cause == "gpu":
        return f"{has} a {'slowed' if finding.kind == 'slow' else 'failed'} GPU"
    if finding.cause == "exited_early" and first.failure is not None:
        return f"raised {first.failure.type}" + (f", and {has} not exited" if first.live else "")
    if finding.cause == "exited_early":
        status = first.exit.status if first.exit else None
        return f"exited with status {status}" if status else f"left while {its} peers were still training"
    if finding.cause == "dead":
        return _death(first)
    if finding.cause == "frozen":
        return f"{is_} suspended" if first.suspended else f"{is_} frozen in a call that holds the GIL"
    if finding.cause == "user_code":
        doing = "busy" if finding.kind == "near_timeout" or _is_working(first) else "stuck"
        phase = {"startup": "while starting", "finishing": "while finishing", "compile": "in torch.compile"}
        named = f"in phase {first.declared_phase}" if first.declared_phase else f"in {its} own code"
        return f"{is_} {doing} {phase.get(first.phase, named)}"
    return {
        "dataloader": f"{is_} waiting for {its} DataLoader",
        "checkpoint": f"{is_} in a checkpoint",
        "rendezvous": f"{has} not come to init_process_group",
        "cpu_affinity": f"{is_} short of CPU cores",
    }.get(finding.cause, f"{is_} holding the other ranks back")


def _death(rank: Rank) -> str:
    status = rank.exit.status if rank.exit else None
    if rank.exit is not None and rank.exit.oom_killed:
        return "was killed for lack of memory"
    if status is not None and -status in signal.valid_signals() and -status < signal.SIGRTMIN:
        return f"was killed by {signal.Signals(-status).name}"
    return "ended without a word"


def _activity(process: Process, thread: Thread | None) -> str:
    if process.state == "gone":
        return "gone"
    if process.state in ("stopped", "tracing-stop"):
        return "suspended"
    if process.working:
        return "working"
    return (
        BLOCKERS[thread.blocked_on]
        if thread and thread.blocked_on
        else "running"
        if process.state == "running"
        else "idle"
    )


def _evidence(rank: Rank, where: Frame | None, finding: Finding, node: Node | None) -> Iterator[str]:
    at = f" in {place(where)}" if where else ""
    if rank.gpu is not None and rank.gpu.fault:
        yield f"GPU {rank.gpu.uuid}: {rank.gpu.fault}{', which training outlived' if rank.gpu.outlived else ''}."
    if finding.cause == "gpu" and rank.device_stuck and (op := next((op for op in rank.pending if op.queued), None)):
        yield f"Its CPU has issued {op.op} #{op.position}, but its GPU has not reached it."
    if finding.kind == "slow":
        yield from [f"The extra time goes to {place(where)}."] if where else []
    elif rank.failure is not None:
        message = quoted_line(rank.failure)
        yield f"{RAISED}{at}: {rank.failure.type}" + (f": {message}" if message else "")
    elif rank.live and rank.process is not None:
        awaited = awaited_worker(rank) if finding.cause == "dataloader" else None
        if awaited is not None:
            number, worker = awaited
            frame, thread = worker_frame(worker, libraries=True), main_thread(worker)
            name = f"Worker {number} (pid {worker.pid})"
            if frame or not thread:
                yield f"{name} is {_activity(worker, thread)}" + (f" in {place(frame)}." if frame else ".")
            else:
                yield f"{name} is in none of your code, and its batch has not arrived. The rank waits{at}."
        elif where or rank.process.threads:
            activity = "waiting" if finding.claim else _activity(rank.process, training_thread(rank))
            yield f"Rank {rank.rank} (pid {rank.process.pid}) is {activity}{at}."
        if missing := (awaited[1] if awaited else rank.process).stacks_missing:
            yield f"Stacks are missing: {missing}."
    yield from _shortages(node) if node else ()


def quoted_line(failure: Failure) -> str:
    """A CUDA error is followed by general hints. A loader worker's error comes after its traceback."""
    lines = failure.message.strip().splitlines() or [""]
    return next((line for line in lines if _DEVICE_ERROR.search(line)), lines[-1])[:200]


def _shortages(node: Node) -> Iterator[str]:
    for name, free, total in (
        ("/dev/shm", node.shm_free_bytes, node.shm_total_bytes),
        ("Memory", node.memory_available_bytes, node.memory_total_bytes),
    ):
        if free is not None and total and (free < 0.05 * total or free < 70 << 20):
            yield f"{name} on {node.host} is short: {free >> 20} of {total >> 20} MiB are free."


def _waiter_lines(waiters: Sequence[Waiters], finding: Finding) -> Iterator[str]:
    # With a culprit, the largest sides show what it costs. Without one, the smallest are the ones to look at.
    led = bool(finding.culprits) and not finding.claim
    ordered = list(reversed(waiters)) if led else list(waiters)
    for side in ordered[:_MOST_WAITER_LINES]:
        whom = (" for it" if len(finding.culprits) == 1 else " for them") if led else ""
        op = "a collective" if side.op == "unknown" else side.op
        op += f" #{side.position}" if side.group and side.position else ""
        op += f" of group {side.group}" if side.group not in ("", "0") else ""
        left = _seconds_left(side)
        end = f", which times out in {duration(left)}" if left > 0 else ", past its timeout"
        verb = f"wait{'s' * (len(side.ranks) == 1)}"
        yield f"{capitalised(name_ranks(side.ranks))} {verb}{whom} in {op}{end if side.timeout_seconds else ''}."
    if rest := sum(len(side.ranks) for side in ordered[_MOST_WAITER_LINES:]):
        yield f"{rest} more ranks wait in other ops."
