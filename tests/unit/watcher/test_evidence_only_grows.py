"""Ends troubled jobs in every order of signals, timeouts and exits, and reads their incident files after each tick."""

import random
import signal
from itertools import permutations

import pytest

from tests.support.simulated_node import LOOP, WORKER_LOOP, SimulatedNode
from train_exporter.board import layout
from train_exporter.diagnosis.judge import diagnose, reconcile
from train_exporter.diagnosis.redaction import redacted, redacted_verdict
from train_exporter.model.snapshot import Frame
from train_exporter.model.vocabulary import INPUT

FAULT = Frame("fault", "/src/train.py", 41)


def worker_blocks(node, culprit):
    culprit.slots[layout.PHASE], culprit.slots[layout.AWAITED_WORKER] = INPUT, 1
    node.stacks[culprit.workers[0]] = FAULT, WORKER_LOOP


def blocks(node, culprit):
    node.stacks[culprit.pid] = FAULT, LOOP


def freezes(node, culprit):
    blocks(node, culprit)
    culprit.frozen = True


def is_killed(node, culprit):
    culprit.exit(-signal.SIGKILL)


def raises_and_hangs(node, culprit):
    node.wait(0.01)
    culprit.fail(ValueError("secret"), FAULT)


# For each thing that can befall rank 1, the cause and the function that must be saved.
FAULTS = {
    worker_blocks: ("dataloader", "fault"),
    blocks: ("user_code", "fault"),
    freezes: ("frozen", "fault"),
    raises_and_hangs: ("exited_early", "fault"),
    is_killed: ("dead", None),
}


def ctrl_c(node):
    for rank in node.ranks:
        rank.handle_signal()
        rank.fail(KeyboardInterrupt())
        rank.lose_workers()


ENDINGS = {
    "a victim times out": lambda node: node.ranks[0].fail(RuntimeError("Timed out waiting for recv")),
    "that victim exits": lambda node: node.ranks[0].exit(1),
    "the other victim is killed": lambda node: node.ranks[2].exit(-signal.SIGKILL),
    "the workers die": lambda node: [rank.lose_workers() for rank in node.ranks],
    "the culprit is terminated": lambda node: node.ranks[1].exit(-signal.SIGTERM),
    "the scheduler cancels": lambda node: node.session.job.cancel(node.now),
    "Ctrl-C": ctrl_c,
    "handlers run": lambda node: [rank.handle_signal() for rank in node.ranks],
    "the culprit raises": lambda node: node.ranks[1].fail(OSError("read timed out")),
    "the culprit returns": lambda node: node.ranks[1].exit(0),
    "the watchdog aborts": lambda node: node.ranks[0].exit(-signal.SIGABRT),
    "an exit status is lost": lambda node: node.ranks[2].exit(None),
    "py-spy breaks": lambda node: setattr(node, "spy_works", False),
    "the launcher terminates all": lambda node: node.terminate_all(),
}
USUAL = ("a victim times out", "the other victim is killed", "the workers die", "the culprit is terminated")


def orders(fault):
    """Every order of the usual endings, and seeded orders of them all."""
    pick = random.Random(fault.__name__)
    return [*permutations(USUAL), *(pick.sample(list(ENDINGS), pick.randint(1, 7)) for _ in range(24))]


def story(verdict):
    return verdict.culprits, verdict.cause, *(each.where and each.where.function for each in verdict.suspects)


def stacks(incident):
    return {pid for rank in incident.snapshot.ranks for pid in rank.pids_with_stacks}


def end_job(node, fault, order, pick):
    truth = (1,), *FAULTS[fault]
    for victim in node.ranks[::2]:
        victim.enter_all_reduce()
    fault(node, node.ranks[1])
    while not (seen := diagnose(node.session.observe(False)[0])).is_stoppage or story(seen) != truth:
        node.tick(0.7)
    if fault is is_killed or pick.random() < 0.7:  # otherwise the end begins before the stall has been confirmed
        node.tick()
    taken = set() if fault is is_killed else set(node.stacks)

    def check(incidents):
        nonlocal taken
        for incident in incidents:
            assert story(incident.verdict) == truth
            assert stacks(incident) >= taken
            taken = stacks(incident)
        snapshot, shown = node.session.observe(False)
        if incidents and incidents[0].outcome is None:  # `diagnose` without the token agrees with the file
            told = reconcile(diagnose(redacted(snapshot)), [redacted_verdict(shown, snapshot)])
            assert story(shown) == story(told) == truth

    for name in order:
        node.wait(0.01)
        ENDINGS[name](node)
        for seconds in pick.choice([(), (0.3,), (0.3, 1.0), (1.0, 4.0, 4.0)]):
            node.tick(seconds)
            check(node.incidents())
    node.terminate_all()
    incidents = node.finish()
    check(incidents)
    assert [incident.outcome for incident in incidents] == ["ended"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_the_saved_culprit_cause_line_and_stacks_never_get_worse(monkeypatch, tmp_path, fault):
    for seed, order in enumerate(orders(fault)):
        try:
            end_job(SimulatedNode(monkeypatch, tmp_path / str(seed)), fault, order, random.Random(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {order}: {error}") from error
