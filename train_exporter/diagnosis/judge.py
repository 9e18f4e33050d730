"""What is wrong with this job, and because of whom?

`graph.py` works out who waits for whom. Each family of causes then looks at that graph in turn, the one with the
hardest evidence first, and `explain.py` puts the first finding into words.
"""

from collections.abc import Iterable
from dataclasses import replace

from train_exporter.diagnosis import deadlocks, endings, mismatches, roots
from train_exporter.diagnosis.divergence import divergence, with_bad_losses
from train_exporter.diagnosis.explain import explain
from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.running_out import running_out
from train_exporter.diagnosis.slowdown import slowdown
from train_exporter.diagnosis.slowness import slow_job
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict


def diagnose(snapshot: Snapshot) -> Verdict:
    graph = WaitGraph(snapshot)
    finding = (
        roots.waiting_launcher(graph)
        or mismatches.fatal_sizes(graph)
        or endings.first_failure(graph)
        or endings.missed_rank(graph)
        or roots.overdue_roots(graph)
        or roots.endless_communication(graph)
        or endings.victims_only(graph)
        or deadlocks.deadlock(graph)
        or deadlocks.unexplained_stall(graph)
        or roots.near_timeout(graph)
        or _while_stepping(snapshot)
        or Finding("healthy", "none")
    )
    return explain(graph, with_bad_losses(finding, snapshot))


def _while_stepping(snapshot: Snapshot) -> Finding | None:
    """A job that steps can have several troubles at once. The gravest is the verdict, which mentions the rest."""
    found = [
        divergence(snapshot),
        running_out(snapshot),
        slow_job(snapshot) or slowdown(snapshot),
    ]
    troubles = [each for each in found if each is not None]
    also = [f"Also: {each.lead}: {each.claim}." for each in troubles[1:] if each.lead]
    return replace(troubles[0], notes=[*troubles[0].notes, *also]) if troubles else None


def reconcile(fresh: Verdict, of_watchers: Iterable[Verdict]) -> Verdict:
    """Chooses between the verdict on a merged snapshot and the watchers' own, which remember how the trouble began."""

    def came_first(verdict: Verdict) -> bool:
        before_the_death = fresh.kind == "dead" and verdict.lasted_seconds > fresh.lasted_seconds
        return verdict.conclusive and (verdict.held or (verdict.kind == "stall" and before_the_death))

    return max(filter(came_first, of_watchers), key=lambda verdict: verdict.lasted_seconds, default=fresh)
