"""Jobs that move, but too little."""

from dataclasses import replace

import pytest

from tests.integration.alerts.stories import A, B, each, moving, swap, tell, watcher
from tests.support.samples import READ_SAMPLE, ended, waiting


@pytest.mark.parametrize("state", ["running", "starting"])
def test_one_rank_that_makes_progress_but_takes_no_step_warns(tmp_path, state):
    def story(now):
        skipping = replace(B[1], state=state, step_age_seconds=1740 + now, limit_seconds=900.0)
        return moving() | ({"b": watcher(swap(B, skipping))} if now <= 120 else {})

    text = "rank 5 on gpu-8: no step for 30m 15s. Job llama-ft may be skipping steps, or busy with something else."
    tell(tmp_path, story, 300, {"TrainingStepRateZero": (75, 195)}, [("TrainingStepRateZero", 75, text)])


def test_ranks_that_are_finishing_or_finished_need_no_steps(tmp_path):
    finishing = each(replace, A, state="finishing", step_age_seconds=4000.0)
    tell(tmp_path, lambda now: {"a": watcher(finishing), "b": watcher(each(ended, B, "finished", 4000.0))}, 600)


def test_waiting_for_a_healthy_checkpoint_warns_at_half_of_the_timeout(tmp_path):
    def story(now):
        if now > 420:
            return moving()
        peers = each(waiting, A + B, now, "barrier", timeout_seconds=600.0)
        finding = ("near_timeout", "checkpoint", [0]) if now >= 300 else ()
        return {"a": watcher(swap(peers[:4], A[0]), *finding), "b": watcher(peers[4:])}

    text = "rank 0 on gpu-7: checkpoint. Job llama-ft has used 50% of a timeout, and crashes when that runs out."
    says = [("TrainingNearTimeout", 300, text + " 7 waiting in barrier.")]
    tell(tmp_path, story, 480, {"TrainingNearTimeout": (300, 435)}, says)


def slow_between(start, end):
    slow = watcher(B, "slow", "straggler", [5], READ_SAMPLE, cost_ratio=0.42)
    return lambda now: moving() | ({"b": slow} if start <= now <= end else {})


def test_a_straggler_warns_with_its_cost(tmp_path):
    text = (
        "rank 5 on gpu-8: straggler in read_sample (data.py:41). Job llama-ft is slow, and loses 42% of its step time."
    )
    tell(tmp_path, slow_between(60, 480), 900, {"TrainingSlow": (360, 855)}, [("TrainingSlow", 360, text)])


def test_a_slow_spell_of_three_minutes_is_quiet(tmp_path):
    tell(tmp_path, slow_between(60, 240), 600)


def test_a_slowdown_of_all_nodes_is_one_warning_with_its_cost(tmp_path):
    slower = {name: watcher(ranks, "slow", "slowdown", cost_ratio=0.8) for name, ranks in {"a": A, "b": B}.items()}
    text = "every rank: slowdown. Job llama-ft is slower than it used to be, and loses 80% of its step time."
    firing, says = {"TrainingSlow": (360, None)}, [("TrainingSlow", 360, text)]
    tell(tmp_path, lambda now: slower if now >= 60 else moving(), 360, firing, says)


def test_a_straggler_is_named_although_another_node_sees_only_a_slowdown(tmp_path):
    def story(now):
        return slow_between(0, 300)(now) | {"a": watcher(A, "slow", "slowdown", cost_ratio=0.4)}

    text = (
        "rank 5 on gpu-8: straggler in read_sample (data.py:41). Job llama-ft is slow, and loses 42% of its step time."
    )
    tell(tmp_path, story, 300, {"TrainingSlow": (300, None)}, [("TrainingSlow", 300, text)])
