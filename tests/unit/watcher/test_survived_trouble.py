"""An exception or a signal that a script has survived does not decide how its job is said to end."""

import signal

import pytest

from tests.support.simulated_node import SimulatedNode
from train_exporter.board import layout
from train_exporter.diagnosis.status import rank_statuses
from train_exporter.model.snapshot import Frame
from train_exporter.rank.probes.failures import record_exception

PARSE = Frame("parse", "/src/data.py", 41)


@pytest.fixture
def node(monkeypatch, tmp_path):
    return SimulatedNode(monkeypatch, tmp_path)


def train(node, seconds):
    node.wait(seconds)
    for rank in node.ranks:
        rank.slots[layout.STEP_AT] = rank.slots[layout.PROGRESS_AT] = node.now
    node.wait(0.01)


def shown(node):
    node.tick(0.4)
    node.tick(0.4)
    return node.session.observe(False)


def test_alerts_count_a_rank_that_has_raised_as_failed_only_once_its_script_has_ended(node):
    # This is what a thread's exception leaves on the board, and destroy_process_group inside `except` while it runs.
    record_exception(node.ranks[1].recorder, ValueError("n/a"))
    assert rank_statuses(*shown(node)) == ["moving"] * 3
    node.ranks[1].slots[layout.RETURNED_AT] = node.now
    assert rank_statuses(*shown(node)) == ["moving", "failed", "moving"]


def test_a_sweep_whose_last_trial_lost_a_peer_blames_nobody_while_it_exits(node):
    record_exception(node.ranks[0].recorder, RuntimeError("Connection closed by peer"), caught=True)
    for rank in node.ranks:
        rank.slots[layout.LEFT_GROUP_AT] = rank.slots[layout.RETURNED_AT] = node.now
    snapshot, verdict = shown(node)
    assert not verdict.is_incident
    assert rank_statuses(snapshot, verdict) == ["moving"] * 3


@pytest.mark.parametrize(
    ("seconds", "error", "cause"),
    [(5, ValueError(), "exited_early"), (5, SystemExit(1), "dead"), (600, SystemExit(1), "exited_early")],
)
def test_a_rank_that_trains_on_after_a_signal_is_blamed_for_its_own_error(node, seconds, error, cause):
    node.ranks[1].handle_signal()
    train(node, seconds)
    node.ranks[1].fail(error, PARSE)
    node.wait(0.01)
    node.ranks[0].lose_peer()
    node.ranks[1].exit(1)
    node.terminate_all()
    (incident,) = node.finish()
    assert (incident.verdict.cause, incident.verdict.culprits) == (cause, (1,))


def test_a_cancellation_that_the_job_has_long_outlived_does_not_excuse_a_stray_kill(node):
    node.session.job.cancel(node.now)
    train(node, 600)
    node.ranks[1].exit(-signal.SIGTERM)
    node.terminate_all()
    (incident,) = node.finish()
    assert (incident.verdict.cause, incident.verdict.culprits) == ("dead", (1,))
