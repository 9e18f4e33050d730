"""Jobs that step but learn nothing. The loss turns NaN at 60 s, so page_after runs out at 180 s."""

import math
import shlex
from dataclasses import replace

import pytest

from tests.integration.alerts.stories import PROMETHEUS, A, B, each, moving, saved, swap, tell, watcher
from tests.support.samples import READ_SAMPLE, blocked, ended, rank, waiting
from train_exporter.model.snapshot import Frame

PAGE = "TrainingDiverged"
BACKWARD = Frame("train_step", "train.py", 57)
ORIGIN = "rank 5 on gpu-8: not_finite in train_step (train.py:57)."
DIVERGED = "Job llama-ft has diverged, and learns nothing."
RUN = f"Run: train-exporter diagnose --prometheus {PROMETHEUS} --job='llama-ft'"
TEXT = f"{ORIGIN} {DIVERGED} {RUN}"


def diverged(now, near=A, far=B, culprits=(5,), where=BACKWARD, **changes):
    """Both watchers report it, and only the one with the origin has a culprit."""
    if now < 60:
        return moving(**changes)
    changes |= {"lasted_seconds": now - 60}
    return {
        "a": watcher(near, "diverged", "not_finite", **changes),
        "b": watcher(far, "diverged", "not_finite", culprits, where, **changes),
    }


def test_a_divergence_pages_on_time_and_resolves_when_the_job_is_restarted(tmp_path):
    def story(now):
        return diverged(now) if now <= 300 else moving(attempt=1)

    tell(tmp_path, story, 480, {PAGE: (180, 435)}, [(PAGE, 180, TEXT), (PAGE, 420, TEXT)])


def test_many_nodes_that_are_scraped_twice_and_by_turns_are_one_page_that_keeps_its_culprit(tmp_path):
    nodes = [[rank(4 * node + local, f"gpu-{7 + node}", checkpoints=()) for local in range(4)] for node in range(6)]

    def story(now):
        return {
            f"{node}/{box}": watcher(
                ranks, "diverged", "not_finite", [5] * (node == 1), BACKWARD, world_size=24, lasted_seconds=now + 60
            )
            for node, ranks in enumerate(nodes)
            if now <= 60 or (now // 15 + node) % 3 == 0
            for box in "xy"
        }

    tell(tmp_path, story, 240, {PAGE: (60, None)}, [(PAGE, now, TEXT) for now in (60, 90, 105, 120)])


@pytest.mark.parametrize(
    ("culprits", "begins"),
    [
        ((), f"no culprit known: not_finite. {DIVERGED}"),
        (
            (4, 5, 6, 7),
            "; ".join(f"rank {n} on gpu-8: not_finite" for n in (4, 5, 6)) + f". {DIVERGED} Ranks blamed: 4.",
        ),
    ],
)
def test_a_page_reads_well_with_no_line_and_with_no_culprit_or_many(tmp_path, culprits, begins):
    says = [(PAGE, 180, f"{begins} {RUN}")]
    tell(tmp_path, lambda now: diverged(now, culprits=culprits, where=None), 180, {PAGE: (180, None)}, says)


def test_the_page_gives_the_age_of_the_last_checkpoint_and_says_if_it_came_too_late(tmp_path):
    def story(now):
        return diverged(now, swap(A, saved(A[0], 570.25 + now if now < 210 else now - 200)))

    says = [
        (PAGE, 180, f"{ORIGIN} {DIVERGED} Last checkpoint: 12m 30s ago. {RUN}"),
        (PAGE, 240, f"{ORIGIN} {DIVERGED} Last checkpoint: 40s ago, after it diverged. {RUN}"),
    ]
    tell(tmp_path, story, 240, {PAGE: (180, None)}, says)


def test_a_job_name_stays_text(tmp_path):
    job = """a'b"c\\d {{ $x }} %s} $(id) é"""
    command = f"train-exporter diagnose --prometheus {PROMETHEUS} --job='" + job.replace("'", "'\\''") + "'"
    text = f"{ORIGIN} Job {job} has diverged, and learns nothing. Last checkpoint: 10m 0s ago. Run: {command}"
    assert shlex.split(command)[-1] == f"--job={job}"

    def story(now):
        return diverged(now, swap(A, saved(A[0], 600)), job=job)

    tell(tmp_path, story, 180, {PAGE: (180, None)}, [(PAGE, 180, text)], job)


def test_a_loss_that_recovers_just_before_page_after_is_quiet(tmp_path):
    tell(tmp_path, lambda now: diverged(now) if now < 180 else moving(), 360)


def test_overflows_and_dropped_batches_that_the_watcher_lets_pass_are_quiet(tmp_path):
    def story(now):
        return {"a": watcher(each(replace, A, loss=math.inf, steps_skipped=1 + now)), "b": watcher(B)}

    tell(tmp_path, story, 360)


def test_a_long_checkpoint_neither_resolves_the_page_nor_sends_it_again(tmp_path):
    def story(now):
        if not 240 < now <= 540:
            return diverged(now)
        paused = swap(each(waiting, A, now - 225), blocked(A[0], now - 225))
        working = watcher(paused, "stall", "checkpoint", [0], working=True, page_after_seconds=885.0)
        return {"a": working, "b": watcher(each(waiting, B, now - 225))}

    tell(tmp_path, story, 600, {PAGE: (180, None)}, [(PAGE, 540, TEXT)])


def test_a_stall_after_a_divergence_pages_with_its_own_culprit(tmp_path):
    def story(now):
        if now <= 255:
            return diverged(now)
        paused = swap(each(waiting, A, now - 240), blocked(A[1], now - 240))
        stalled = watcher(paused, "stall", "dataloader", [1], READ_SAMPLE)
        return {"a": stalled, "b": watcher(each(waiting, B, now - 240))} if now <= 420 else moving(attempt=1)

    text = "rank 1 on gpu-7: dataloader in read_sample (data.py:41). Job llama-ft is stalled. "
    text += f"7 waiting in all_reduce (ranks 0, 2-3, 4-7). {RUN}"
    firing = {PAGE: (180, 555), "TrainingStalled": (375, 555)}
    tell(tmp_path, story, 570, firing, [("TrainingStalled", 375, text)])


def test_the_origin_of_a_divergence_is_not_blamed_for_a_job_that_vanishes(tmp_path):
    text = "no culprit known. Job llama-ft has no live rank, and neither finished nor was cancelled."
    firing = {PAGE: (180, 375), "TrainingJobDown": (615, None)}
    tell(tmp_path, lambda now: diverged(now) if now <= 240 else {}, 615, firing, [("TrainingJobDown", 615, text)])


def test_cancelling_a_diverged_job_ends_the_page_and_raises_nothing_else(tmp_path):
    cancelled = {"a": watcher(each(ended, A, "cancelled")), "b": watcher(each(ended, B, "cancelled"))}
    tell(
        tmp_path, lambda now: diverged(now) if now <= 240 else cancelled if now == 255 else {}, 660, {PAGE: (180, 375)}
    )
