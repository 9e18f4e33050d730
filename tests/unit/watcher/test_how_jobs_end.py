"""Which endings are incidents, and whom they blame."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.simulated_node import LOOP, SimulatedNode
from train_exporter.board import layout
from train_exporter.diagnosis.judge import diagnose, reconcile
from train_exporter.diagnosis.redaction import redacted
from train_exporter.diagnosis.status import rank_statuses
from train_exporter.model.snapshot import Frame
from train_exporter.model.verdict import Suspect, Verdict
from train_exporter.outputs.incidents.notify import alert_name
from train_exporter.outputs.report.text import report_text
from train_exporter.watcher.job import stray_signals
from train_exporter.watcher.job.stray_signals import _is_unsignalled

TERM = -signal.SIGTERM
PARSE = Frame("parse", "/src/data.py", 41)


@pytest.fixture
def node(monkeypatch, tmp_path):
    return SimulatedNode(monkeypatch, tmp_path)


def stories(node):
    return [(each.verdict.kind, each.verdict.cause, each.verdict.culprits) for each in node.finish()]


def hide_signals(node):
    """The ranks have handlers, or the watcher looks too late, so /proc does not show who has been signalled."""
    for rank in node.ranks:
        rank.signalled = True


@pytest.mark.parametrize("stray", range(3))
def test_sigterm_to_one_rank_is_its_death_though_the_launcher_terminates_the_rest_at_once(node, stray):
    node.ranks[stray].exit(TERM)
    node.terminate_all()
    (incident,) = node.finish()
    assert (incident.verdict.cause, incident.verdict.culprits) == ("dead", (stray,))
    assert "was killed by SIGTERM" in incident.verdict.headline
    assert rank_statuses(*node.session.observe(False)).count("failed") == 1


@pytest.mark.parametrize("status", [TERM, 0, 143])
def test_a_peer_that_fails_before_it_is_told_to_stop_shows_that_a_signal_went_to_one_rank(node, status):
    hide_signals(node)
    if status != TERM:
        node.ranks[1].handle_signal()
    node.wait(0.01)
    node.ranks[0].lose_peer()
    node.wait(0.01)
    node.ranks[1].exit(status)
    node.wait(0.05)
    node.ranks[0].handle_signal()
    node.terminate_all()
    assert stories(node) == [("dead", "dead", (1,))]


@pytest.mark.parametrize(("size", "world_size"), [(3, 3), (1, 1), (1, 4), (2, 4)])
def test_sigterm_to_all_ranks_of_a_node_is_no_incident(monkeypatch, tmp_path, size, world_size):
    node = SimulatedNode(monkeypatch, tmp_path, size, world_size)
    node.terminate_all()
    assert stories(node) == []


def test_ctrl_c_is_no_incident_though_exiting_ranks_no_longer_catch_it(node):
    for rank in node.ranks:
        rank.handle_signal()
        rank.fail(KeyboardInterrupt())
    for rank in node.ranks:
        node.wait(0.1)
        rank.exit(-signal.SIGINT)
    assert stories(node) == []


def test_a_peer_that_was_told_to_stop_before_it_failed_is_no_witness(node):
    hide_signals(node)
    for rank in node.ranks:
        rank.handle_signal()
    node.wait(0.01)
    node.ranks[1].exit(143)
    node.wait(0.01)
    node.ranks[0].lose_peer()
    node.wait(0.01)
    node.ranks[0].handle_signal()  # the launcher's answer to that status
    node.terminate_all()
    assert stories(node) == []


def test_a_peer_that_loses_another_node_just_before_its_own_signal_is_no_witness(monkeypatch, tmp_path):
    node = SimulatedNode(monkeypatch, tmp_path, 2, 4)
    node.ranks[1].lose_peer()
    node.terminate_all()
    assert stories(node) == []


@pytest.mark.parametrize("why", ["the job was cancelled", "it is the launcher", "its training was over", "DeepSpeed"])
def test_a_rank_may_be_terminated_before_the_others(node, monkeypatch, why):
    if why == "the job was cancelled":
        node.session.job.cancel(node.now + 0.1)
    elif why == "it is the launcher":
        node.ranks[1].member.ancestors = [node.ranks[0].pid]
    elif why == "its training was over":
        node.ranks[0].slots[layout.LEFT_GROUP_AT] = node.now
    else:
        monkeypatch.setenv("CROSS_RANK", "0")
        monkeypatch.setattr(stray_signals, "_stops_ranks_in_turn", stray_signals._stops_ranks_in_turn.__wrapped__)
    node.wait(0.01)
    node.ranks[0].exit(TERM)
    node.terminate_all()
    assert stories(node) == []


def test_a_terminated_rank_that_nobody_misses_is_no_incident(node):
    node.ranks[1].exit(TERM)
    node.tick()
    for rank in node.ranks:
        rank.exit(0)
    assert stories(node) == []


def test_a_rank_that_its_launcher_terminates_after_a_timeout_is_not_taken_for_a_stray_kill(node):
    node.ranks[0].lose_peer()
    node.ranks[0].exit(1)
    node.wait(0.05)
    node.ranks[1].exit(TERM)
    node.terminate_all()
    assert stories(node) == [("dead", "unknown", ())]


@pytest.mark.parametrize(
    ("setup", "spared"),
    [("pass", True), ("signal.signal(15, print)", False), ("signal.signal(15, signal.SIG_IGN)", False)],
)
def test_proc_shows_that_a_process_has_had_no_signal_only_if_one_would_kill_it(setup, spared):
    program = f"import signal; {setup}; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert _is_unsignalled(process.pid, signal.SIGTERM) == spared
        process.terminate()
        assert not _is_unsignalled(process.pid, signal.SIGTERM)
        process.kill()


def test_a_rank_that_has_raised_is_shown_at_once_and_saved_when_it_exits(node):
    node.ranks[1].fail(ValueError("n/a"), PARSE)
    node.tick(0.4)
    node.tick(0.4)
    snapshot, shown = node.session.observe(False)
    assert (shown.cause, shown.culprits, shown.page_due) == ("exited_early", (1,), False)
    assert rank_statuses(snapshot, shown) == ["moving", "failed", "moving"]
    assert node.incidents() == []
    node.ranks[1].exit(1)
    node.terminate_all()
    assert stories(node) == [("dead", "exited_early", (1,))]


def test_a_rank_whose_script_a_peers_failure_has_ended_is_not_shown_as_healthy(node):
    node.ranks[0].lose_peer()
    node.tick(0.4)
    node.tick(0.4)
    assert node.session.observe(False)[1].headline.startswith("Failed: rank 0 failed in a collective")


def test_a_handler_that_raises_to_end_a_cancelled_job_is_no_failure(node):
    for rank in node.ranks:
        rank.handle_signal()
        node.wait(0.01)
        rank.fail(RuntimeError("preempted"))
    node.tick(0.4)
    node.tick(0.4)
    assert not node.session.observe(False)[1].is_incident


def test_when_all_ranks_raise_the_same_error_none_is_blamed_even_if_one_was_seen_first(node):
    for number, rank in enumerate(node.ranks):
        rank.fail(ValueError(f"bad row {number}"), PARSE)
        rank.exit(1)
        node.tick(0.3)
    (incident,) = node.finish()
    assert (incident.verdict.cause, incident.verdict.culprits) == ("exited_early", ())
    assert incident.verdict.summary == "every rank: exited_early in parse (data.py:41)"
    text = report_text(incident.snapshot, incident.verdict)
    assert text.startswith(
        "Failed: all 3 ranks raised the same ValueError.\n  Raised in parse (data.py:41): ValueError"
    )
    assert "after it" not in text
    assert diagnose(redacted(incident.snapshot)).summary == incident.verdict.summary


@pytest.mark.parametrize(("error", "frame"), [(KeyError(), PARSE), (ValueError(), LOOP)])
def test_ranks_that_raise_the_same_error_are_named_together_and_another_error_follows_them(node, error, frame):
    for rank in node.ranks[1:]:
        rank.fail(ValueError(), PARSE)
    node.wait(0.1)
    node.ranks[0].fail(error, frame)
    node.terminate_all()
    assert stories(node) == [("dead", "exited_early", (1, 2))]


@pytest.mark.parametrize(("frozen", "cause"), [(True, "frozen"), (False, "rendezvous")])
def test_a_rank_between_two_process_groups_has_not_left(monkeypatch, tmp_path, frozen, cause):
    node = SimulatedNode(monkeypatch, tmp_path, 2)
    joining = {"number": 2, "call": "init_process_group", "address": "", "at": node.now, "timeout": None}
    node.ranks[0].board.write(layout.RENDEZVOUS, joining)
    node.ranks[1].slots[layout.LEFT_GROUP_AT], node.ranks[1].frozen = node.now, frozen
    for _ in range(8):  # past the stall limit, and within `grace`
        node.tick()
    assert node.incidents() == []
    for _ in range(4):
        node.tick()
    assert stories(node) == [("stall", cause, (1,))]


def test_a_death_that_shows_after_its_victims_replaces_unknown_and_a_launchers_late_kill_does_not(
    monkeypatch, tmp_path
):
    for seconds, expected in ((0.5, ("dead", "dead", (1,))), (30, ("dead", "unknown", ()))):
        node = SimulatedNode(monkeypatch, tmp_path / str(seconds), 2)
        node.ranks[0].lose_peer()
        node.ranks[0].exit(1)
        node.tick(0.3)
        node.wait(seconds)
        node.ranks[1].exit(-signal.SIGKILL)
        assert stories(node) == [expected]


def test_a_watcher_that_starts_after_the_job_has_died_names_the_rank_that_left_no_word(node):
    for victim in node.ranks[::2]:
        victim.lose_peer()
    for rank in node.ranks:
        rank.exit(None)
    assert stories(node) == [("dead", "dead", (1,))]


def test_the_error_that_ends_a_stall_is_added_to_its_report(node):
    for victim in node.ranks[::2]:
        victim.enter_all_reduce()
    for _ in range(6):
        node.tick()
    node.ranks[1].fail(OSError("read timed out"), PARSE)
    node.terminate_all()
    (incident,) = node.finish()
    assert incident.verdict.cause == "user_code"
    assert "Rank 1 raised OSError: read timed out" in report_text(incident.snapshot, incident.verdict)


def test_a_culprit_that_now_waits_for_another_node_stays_in_the_file_but_is_not_paged_for(monkeypatch, tmp_path):
    node = SimulatedNode(monkeypatch, tmp_path, 1, 2)
    for _ in range(6):
        node.tick()
    node.ranks[0].enter_all_reduce()
    node.wait(3)
    node.tick()
    node.tick()
    assert not node.session.observe(False)[1].conclusive
    assert stories(node) == [("stall", "user_code", (0,))]


@pytest.mark.parametrize(("dead_for", "culprit"), [(5.0, 1), (60.0, 9)])
def test_of_a_stall_on_one_node_and_a_death_on_another_the_earlier_is_named(dead_for, culprit):
    stall = Verdict("stall", "user_code", (Suspect(1),), lasted_seconds=30.0)
    death = Verdict("dead", "dead", (Suspect(9),), lasted_seconds=dead_for)
    assert reconcile(death, [stall, death]).culprits == (culprit,)


def test_a_crash_is_notified_as_a_warning_though_the_saved_snapshot_still_has_live_ranks(node):
    alerts = []

    def update(incident):
        if incident.verdict.page_due:
            alerts.append(alert_name(incident))

    node.session.responder._notifier = SimpleNamespace(update=update, flush=lambda seconds: True)
    node.ranks[1].exit(-signal.SIGKILL)
    node.tick(0.3)
    node.terminate_all()
    (incident,) = node.finish()
    assert any(rank.live for rank in incident.snapshot.ranks)
    assert alerts == ["TrainingJobDown"]


@pytest.mark.parametrize(("raises_after", "culprits"), [(6, [(1,), (1,)]), (4, [(1,), (0,)])])
def test_a_rank_that_raises_as_its_wait_runs_out_is_not_blamed_whatever_the_error_says(
    monkeypatch, tmp_path, raises_after, culprits
):
    """The first incident warns of the timeout. Shortly before that runs out, a stall takes its place and pages."""
    node = SimulatedNode(monkeypatch, tmp_path, 2)
    joining = {"number": 2, "call": "init_process_group", "address": "", "at": node.now, "timeout": 6}
    node.ranks[0].board.write(layout.RENDEZVOUS, joining)
    node.ranks[1].slots[layout.LEFT_GROUP_AT] = node.now
    for _ in range(4 * raises_after):
        node.tick(0.25)
    node.ranks[0].board.write(layout.RENDEZVOUS, {"number": 2})
    node.ranks[0].fail(RuntimeError("the store gave up"))
    node.tick(0.4)
    node.tick(0.4)
    node.ranks[0].exit(1)
    node.terminate_all()
    assert [story[2] for story in stories(node)] == culprits
