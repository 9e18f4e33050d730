"""The age of the last checkpoint, in the alerts of a job that has stopped. It stops at 60 s."""

from tests.integration.alerts.stories import PROMETHEUS, A, B, each, saved, swap, tell, watcher
from tests.support.samples import ended, waiting

RUN = f"Run: train-exporter diagnose --prometheus {PROMETHEUS} --job='llama-ft'"
GONE = "no culprit known. Job llama-ft has no live rank, and neither finished nor was cancelled."


def test_a_stall_gives_the_latest_save_of_any_rank(tmp_path):
    def story(now):
        near, far = each(saved, A, 405.4 + now), each(saved, B, 4000 + now)
        return {name: watcher(each(waiting, ranks, max(0, now - 60))) for name, ranks in {"a": near, "b": far}.items()}

    text = "no culprit known. Job llama-ft is stalled. 8 waiting in all_reduce (ranks 0-3, 4-7). "
    says = [("TrainingStalled", 195, f"{text}Last checkpoint: 10m 0s ago. {RUN}")]
    tell(tmp_path, story, 195, {"TrainingStalled": (195, None)}, says)


def test_a_stall_gives_it_although_the_rank_that_saves_is_the_dead_one(tmp_path):
    def story(now):
        if now <= 60:
            return {"a": watcher(swap(A, saved(A[0], 420 + now)), world_size=4)}
        ranks = swap(each(waiting, A, now - 60), ended(A[0], "failed", now - 60))
        return {"a": watcher(ranks, "dead", "dead", [0], world_size=4)}

    text = "rank 0 on gpu-7: dead. Job llama-ft is stalled. 3 waiting in all_reduce (ranks 1-3). "
    says = [("TrainingStalled", 180, f"{text}Last checkpoint: 10m 0s ago. {RUN}")]
    tell(tmp_path, story, 180, {"TrainingStalled": (180, None)}, says)


def test_a_job_that_is_gone_gives_its_last_save_for_as_long_as_it_warns(tmp_path):
    def story(now):
        saver = saved(A[0], 900 + now if now < 45 else now - 35)
        return {"a": watcher(swap(A, saver)), "b": watcher(B)} if now <= 60 else {}

    says = [
        ("TrainingJobDown", 435, f"{GONE} Last checkpoint: 6m 40s ago."),
        ("TrainingJobDown", 3720, f"{GONE} Last checkpoint: 1h 1m 25s ago."),
    ]
    tell(tmp_path, story, 3720, {"TrainingJobDown": (435, None)}, says)
