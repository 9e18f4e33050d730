"""Jobs that end badly, or cannot be seen, warn and never page."""

import pytest

from tests.integration.alerts.stories import A, B, each, moving, starting, swap, tell, watcher
from tests.support.samples import ended
from train_exporter.model.snapshot import Failure, Frame

DOWN = "TrainingJobDown"
GONE = "Job llama-ft has no live rank, and neither finished nor was cancelled."
RESET = Failure("RuntimeError", "Connection reset by peer", from_peer=True)
FORWARD = Frame("forward", "model.py", 88)


def ending(last_scrape):
    """Runs for 60 s, is scraped once as it ended, and is gone."""
    return lambda now: moving() if now <= 60 else last_scrape if now == 75 else {}


def crashed(**changes):
    far = swap(each(ended, B, "cancelled"), ended(B[2], "failed", failure=Failure("ValueError")))
    return {
        "a": watcher(each(ended, A, "failed", failure=RESET), **changes),
        "b": watcher(far, "dead", "exited_early", [6], FORWARD, **changes),
    }


def test_one_rank_killed_and_the_rest_terminated_warns_for_an_hour(tmp_path):
    far = swap(each(ended, B, "cancelled"), ended(B[2], "failed"))
    story = ending({"a": watcher(each(ended, A, "cancelled")), "b": watcher(far, "dead", "dead", [6])})
    tell(tmp_path, story, 3900, {DOWN: (375, 3750)}, [(DOWN, 375, f"rank 6 on gpu-8: dead. {GONE}")])


def test_a_crash_names_where_the_first_rank_raised(tmp_path):
    text = f"rank 6 on gpu-8: exited_early in forward (model.py:88). {GONE}"
    tell(tmp_path, ending(crashed()), 450, {DOWN: (375, None)}, [(DOWN, 375, text)])


def test_of_two_failures_the_earlier_is_named(tmp_path):
    story = ending(
        {
            "a": watcher(each(ended, A, "failed", 2.0), "dead", "dead", [0]),
            "b": watcher(each(ended, B, "failed", 9.0), "dead", "dead", [7]),
        }
    )
    tell(tmp_path, story, 450, {DOWN: (375, None)}, [(DOWN, 375, f"rank 7 on gpu-8: dead. {GONE}")])


def test_peers_that_fail_because_a_node_finished_early_warn(tmp_path):
    story = ending({"a": watcher(each(ended, A, "failed", failure=RESET)), "b": watcher(each(ended, B))})
    tell(tmp_path, story, 450, {DOWN: (375, None)})


def test_ranks_that_time_out_and_whose_launchers_then_terminate_the_rest_warn(tmp_path):
    def timed_out(ranks):
        ranks = swap(each(ended, ranks, "cancelled"), ended(ranks[0], "failed", 5.0, failure=RESET))
        return watcher(ranks, "dead", "unknown", conclusive=False)

    tell(tmp_path, ending({"a": timed_out(A), "b": timed_out(B)}), 450, {DOWN: (375, None)})


def test_targets_that_vanish_with_no_finish_seen_warn(tmp_path):
    tell(tmp_path, ending({}), 480, {DOWN: (435, None)}, [(DOWN, 435, f"no culprit known. {GONE}")])


def test_an_earlier_finish_of_the_same_name_does_not_excuse_the_next_run(tmp_path):
    finished = ending({"a": watcher(each(ended, A)), "b": watcher(each(ended, B))})
    tell(tmp_path, lambda now: moving() if 300 <= now <= 360 else finished(now), 780, {DOWN: (735, None)})


def test_a_crash_loop_whose_crashes_fall_between_scrapes_warns(tmp_path):
    text = "no culprit known. Job llama-ft keeps crashing: it was restarted 5 times lately."
    tell(tmp_path, lambda now: moving(attempt=now // 120), 720, {DOWN: (660, None)}, [(DOWN, 660, text)])


def test_a_crash_loop_on_new_pods_warns_without_a_restart_count(tmp_path):
    def story(now):
        attempt, age = divmod(now, 180)
        served = moving() if age <= 60 else crashed() if age == 75 else {}
        return {f"{name}{attempt}": each for name, each in served.items()}

    text = (
        "rank 6 on gpu-8: exited_early in forward (model.py:88). Job llama-ft keeps crashing: it was restarted 4 times"
    )
    tell(tmp_path, story, 1080, {DOWN: (735, None)}, [(DOWN, 735, text + " lately.")])


def test_a_dead_rank_that_nobody_waits_for_pages_nobody(tmp_path):
    def story(now):
        return moving() | {"b": watcher(swap(B, ended(B[2], "failed", now)), "dead", "dead", [6])}

    tell(tmp_path, story, 600)


def test_a_node_that_cannot_be_scraped_while_the_job_moves_warns(tmp_path):
    def story(now):
        return {"a": watcher(A)} if 60 < now <= 600 else moving()

    text = "ranks 4-7 on gpu-8: silent. Job llama-ft runs, but 4 of its ranks cannot be seen."
    tell(tmp_path, story, 660, {"TrainingRanksUnseen": (435, 615)}, [("TrainingRanksUnseen", 435, text)])


@pytest.mark.parametrize("running_from", [0, 600])
def test_a_node_that_was_never_scraped_warns_once_the_job_runs(tmp_path, running_from):
    def story(now):
        return {"a": watcher(A if now >= running_from else starting(A, now))}

    due = running_from + 300
    text = "some nodes have not been scraped. Job llama-ft runs, but 4 of its ranks cannot be seen."
    tell(tmp_path, story, due + 30, {"TrainingRanksUnseen": (due, None)}, [("TrainingRanksUnseen", due, text)])
