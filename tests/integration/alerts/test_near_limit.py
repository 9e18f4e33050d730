"""Jobs that will run out of memory or disk. The watcher begins to warn at 60 s."""

from dataclasses import replace

import pytest

from tests.integration.alerts.stories import A, B, each, moving, saved, swap, tell, watcher, with_gpu
from tests.support.samples import GIB, ended, waiting

WARNING = "TrainingNearLimit"
DAY = 86400


def leaking(seconds_left, ranks=B, **changes):
    return watcher(ranks, "near_limit", "memory", [5], remaining_seconds=seconds_left, **changes)


def filling(seconds_left, ranks=A, **changes):
    return watcher(ranks, "near_limit", "disk", remaining_seconds=seconds_left, **changes)


def test_a_leak_warns_at_once_with_the_time_left_and_resolves_when_it_stops(tmp_path):
    def story(now):
        near = watcher(swap(A, saved(A[0], 300 + now)))
        return {"a": near, "b": leaking(1260.3 - now) if 60 <= now <= 120 else watcher(B)}

    text = "rank 5 on gpu-8: memory. Job llama-ft runs out of memory in about 20m 0s. Last checkpoint: 6m 0s ago."
    tell(tmp_path, story, 510, {WARNING: (60, 495)}, [(WARNING, 60, text)])


@pytest.mark.parametrize(
    ("seconds_left", "when"),
    [(20, "in about 20s"), (0, "in about 0s"), (29 * DAY, "in about 29d 0h 0m 0s"), (None, "soon")],
)
def test_a_disk_warns_with_its_host_however_little_or_much_time_is_left(tmp_path, seconds_left, when):
    def story(now):
        return moving() | ({"a": filling(seconds_left)} if now >= 60 else {})

    text = f"gpu-7: disk. Job llama-ft runs out of disk for its checkpoints {when}."
    tell(tmp_path, story, 60, {WARNING: (60, None)}, [(WARNING, 60, text)])


def test_it_waits_until_the_time_left_is_down_to_the_threshold(tmp_path):
    tell(tmp_path, lambda now: moving() | {"a": filling(30 * DAY + 90 - now)}, 120, {WARNING: (90, None)})


def test_several_nodes_are_one_warning_about_the_one_that_runs_out_first(tmp_path):
    def story(now):
        served = {"a": filling(3600 if now < 60 else 300), "b": leaking(600)}
        return {f"{name}/{box}": each for name, each in served.items() for box in "xy"}

    says = [
        (WARNING, 0, "rank 5 on gpu-8: memory. Job llama-ft runs out of memory in about 10m 0s."),
        (WARNING, 60, "gpu-7: disk. Job llama-ft runs out of disk for its checkpoints in about 5m 0s."),
    ]
    tell(tmp_path, story, 300, {WARNING: (0, None)}, says)


def test_a_job_name_stays_text(tmp_path):
    job = """a'b"c\\d {{ $x }} %s} $(id) é"""
    text = f"rank 5 on gpu-8: memory. Job {job} runs out of memory in about 1m 0s. Last checkpoint: 30s ago."
    served = {"a": watcher(swap(A, saved(A[0], 30)), job=job), "b": leaking(60, job=job)}
    tell(tmp_path, lambda now: served, 0, {WARNING: (0, None)}, [(WARNING, 0, text)], job)


def test_memory_that_is_nearly_full_but_does_not_grow_is_quiet(tmp_path):
    full = [with_gpu(rank, memory_used_bytes=80 * GIB - 1) for rank in B]
    tell(tmp_path, lambda now: moving() | {"b": watcher(full)}, 360)


def test_a_warning_seen_in_one_scrape_outlasts_the_job_whose_death_names_the_killed_rank(tmp_path):
    def story(now):
        killed = swap(each(ended, B, "cancelled"), ended(B[2], "failed"))
        last = {"a": watcher(each(ended, A, "cancelled")), "b": watcher(killed, "dead", "dead", [6])}
        return moving() if now < 60 else moving() | {"b": leaking(10)} if now == 60 else last if now == 75 else {}

    text = "rank 6 on gpu-8: dead. Job llama-ft has no live rank, and neither finished nor was cancelled."
    firing = {WARNING: (60, 435), "TrainingJobDown": (375, None)}
    tell(tmp_path, story, 450, firing, [("TrainingJobDown", 375, text)])


def test_a_rank_that_leaks_is_not_blamed_for_a_long_wait(tmp_path):
    def story(now):
        near = each(waiting, A, 300 + now, "barrier", timeout_seconds=600.0, limit_seconds=900.0)
        return {"a": watcher(near), "b": leaking(600, each(replace, B, phase="checkpoint"))}

    text = "no culprit known. Job llama-ft has used 52.5% of a timeout, and crashes when that runs out. "
    firing = {WARNING: (0, None), "TrainingNearTimeout": (0, None)}
    tell(tmp_path, story, 15, firing, [("TrainingNearTimeout", 15, text + "4 waiting in barrier.")])


def test_a_disk_that_fills_is_not_given_as_the_cause_of_a_stall(tmp_path):
    def story(now):
        far = swap(each(waiting, B, now), ended(B[2], "failed", now))
        return {"a": filling(600), "b": watcher(far, "dead", "unknown", lasted_seconds=120.0)}

    text = (
        "no culprit known: unknown. Job llama-ft is stalled. Ranks failed: 1. 3 waiting in all_reduce (ranks 4-5, 7). "
    )
    text += "Run: train-exporter diagnose --prometheus http://prometheus:9090 --job='llama-ft'"
    firing = {WARNING: (0, None), "TrainingStalled": (15, None)}
    tell(tmp_path, story, 15, firing, [("TrainingStalled", 15, text)])
