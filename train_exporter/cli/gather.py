"""What `diagnose` and `top` share: find one job's nodes, ask them, and judge the whole."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from train_exporter.cli.asking import Answer, Client
from train_exporter.cli.main import CommandError
from train_exporter.cli.prometheus import Instance, find_instances
from train_exporter.cli.targets import Target, parse_targets
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.verdict import Verdict
from train_exporter.diagnosis.wording import name_hosts, name_ranks
from train_exporter.outputs.server import WITHHELD, SecurityError
from train_exporter.settings import SettingError, flag, parse_setting, unquoted, variable
from train_exporter.snapshot import Rank, Snapshot

_START_SPREAD_SECONDS = 15.0
_DEADLINE_SECONDS = 5.0
_TARGETS_PER_SECOND = 100  # the deadline grows with the answers that one core has to take in


@dataclass(frozen=True)
class Finding:
    snapshot: Snapshot
    verdict: Verdict
    unanswered: tuple[Answer, ...] = ()
    withheld: bool = False

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.snapshot.world_size)) - {rank.rank for rank in self.snapshot.ranks})

    @property
    def status(self) -> Literal["healthy", "incident", "unknown"]:
        if self.verdict.conclusive and self.verdict.is_incident:
            return "incident"
        return "healthy" if self.verdict.conclusive and self.snapshot.ranks and self.snapshot.complete else "unknown"

    @property
    def shown_verdict(self) -> Verdict:
        """Never leads with good news of a job that we see only part of."""
        if self.status != "unknown":
            return self.verdict
        missing = self.missing_ranks
        reason = f"nothing is known of {name_ranks(missing)}" if missing else "the evidence does not decide"
        seen = (self.verdict.headline, *self.verdict.details) if self.verdict.is_incident else ()
        if self.snapshot.ranks and not self.verdict.is_incident:
            seen = (f"Nothing is wrong with {name_ranks([rank.rank for rank in self.snapshot.ranks])}.",)
        advice = "name every node of the job, or give --prometheus URL. A job that is starting may need a moment."
        return replace(
            self.verdict,
            headline=f"Could not tell: {reason}.",
            details=seen,
            advice=self.verdict.advice if self.verdict.is_incident else advice,
        )

    @property
    def notes(self) -> list[str]:
        return _problems(self.unanswered) + [WITHHELD] * (self.withheld and self.verdict.is_incident)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="HOST:PORT",
        help="nodes, or a Slurm node list such as 'gpu-[01-16]' (default: your jobs on this machine)",
    )
    parser.add_argument("--prometheus", metavar="URL", help="find the job's nodes in this Prometheus")
    parser.add_argument("--job", metavar="NAME", help="which job, when there are several")
    parser.add_argument("--token-file", metavar="FILE", help="the token that the nodes ask for")
    parser.add_argument("--tls-cert", metavar="FILE", help="the nodes' certificate, or its CA; turns on HTTPS")


class Survey:
    """Stays with the first job that it finds."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._named = parse_targets(arguments.targets) if arguments.targets else []
        self._prometheus: str | None = arguments.prometheus
        self._job: str | None = unquoted(arguments.job or "") or None
        try:
            self._client = Client(_setting(arguments, "token_file"), _setting(arguments, "tls_cert"))
        except (SecurityError, SettingError) as error:
            raise CommandError(str(error)) from None

    def take(self) -> Finding:
        """Raises CommandError if there is no one job to judge."""
        instances = self._instances()
        targets = list(
            {str(target): target for target in [*(each.target for each in instances), *self._named]}.values()
        )
        targets = targets or _local_targets()
        answers = self._client.ask(targets, _DEADLINE_SECONDS + len(targets) / _TARGETS_PER_SECOND)
        jobs = {answer.snapshot.job for answer in answers if answer.snapshot}
        if not jobs:
            raise CommandError("\n".join(["no node gave a snapshot", *_problems(answers)]))
        self._job = _one_job(jobs, self._job)
        ours = [answer for answer in answers if answer.snapshot and answer.snapshot.job == self._job]
        snapshot = merge([answer.snapshot for answer in ours if answer.snapshot])

        # A node whose ranks have all answered from elsewhere was replaced in a restart.
        missing = set(range(snapshot.world_size)) - {rank.rank for rank in snapshot.ranks}
        replaced = {each.target for each in instances if not each.ranks & missing}
        hosts = {each.target: each.host for each in instances}
        unanswered = [
            answer
            for answer in answers
            if not answer.snapshot and answer.target not in replaced and (missing or not answer.target.discovered)
        ]
        silent = {
            hosts.get(answer.target) or answer.target.host
            for answer in unanswered
            if answer.silent and not answer.target.discovered
        }
        snapshot = replace(snapshot, silent_hosts=tuple(sorted(silent)) if missing else ())
        return Finding(snapshot, diagnose(snapshot), tuple(unanswered), any(answer.withheld for answer in ours))

    def _instances(self) -> list[Instance]:
        if self._prometheus is None:
            return []
        instances = find_instances(self._prometheus, self._job)
        running = {each.job for each in instances if each.current}
        self._job = _one_job(running or {each.job for each in instances}, self._job)
        return [each for each in instances if each.job == self._job]


def merge(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Of one job. Only its newest attempt counts, and of two claims to a rank, the one that lives."""
    newest = max(snapshots, key=lambda part: (any(rank.live for rank in part.ranks), part.attempt))
    parts = [part for part in snapshots if part.attempt == newest.attempt or _started_together(part, newest)]
    claims = (rank for part in parts for rank in part.ranks)
    ranks = {rank.rank: rank for rank in sorted(claims, key=lambda rank: (rank.live, -_age_seconds(rank)))}
    return replace(
        newest,
        taken_at=max(part.taken_at for part in parts),
        world_size=max(part.world_size for part in parts),
        ranks=tuple(ranks[number] for number in sorted(ranks)),
        nodes=tuple({node.host: node for part in parts for node in part.nodes}.values()),
    )


def _started_together(one: Snapshot, other: Snapshot) -> bool:
    """torchrun counts a restart only on the node whose rank failed, so nodes of one attempt can disagree."""
    if not (one.ranks and other.ranks) or one.world_size != other.world_size:
        return False
    return abs(_age_seconds(one.ranks[0]) - _age_seconds(other.ranks[0])) < _START_SPREAD_SECONDS


def _age_seconds(rank: Rank) -> float:
    return sum(rank.phase_seconds.values()) + (rank.exit.age_seconds if rank.exit else 0.0)


def _setting(arguments: argparse.Namespace, name: str) -> str | None:
    given = getattr(arguments, name)
    spelt, value = (variable(name), os.environ.get(variable(name))) if given is None else (flag(name), given)
    path: str | None = parse_setting(name, value, spelt)
    return path


def _local_targets() -> list[Target]:
    from train_exporter.watcher.ports import local_endpoints

    wildcards = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
    if found := {Target(wildcards.get(host, host), port, discovered=True) for host, port in local_endpoints()}:
        return sorted(found, key=str)
    raise CommandError(
        "no job of yours runs under train-exporter on this machine\n"
        "name its nodes as HOST:PORT, give --prometheus URL, or see a past incident with `train-exporter report FILE`"
    )


def _one_job(jobs: Collection[str], wanted: str | None) -> str:
    names = ", ".join(map(repr, sorted(jobs)[:20])) + (f" and {len(jobs) - 20} more" if len(jobs) > 20 else "")
    if wanted is None and len(jobs) > 1:
        raise CommandError(f"there are {len(jobs)} jobs: {names}; choose one with --job")
    if wanted is not None and wanted not in jobs:
        raise CommandError(f"no node that answered runs the job {wanted!r}; they run {names}")
    return wanted or next(iter(jobs))


def _problems(answers: Sequence[Answer]) -> list[str]:
    """One line for each kind of trouble, however many nodes have it."""
    targets: dict[str, list[str]] = {}
    for answer in answers:
        targets.setdefault(answer.problem, []).append(str(answer.target))
    lines = [f"{name_hosts(names)}: {problem}" for problem, names in targets.items()]
    return lines if len(lines) <= 5 else [*lines[:4], f"... and {len(lines) - 4} other problems"]
