"""When every rank raises the same error there is no culprit, and the alerts give the error and its line."""

from tests.integration.alerts.stories import PROMETHEUS, A, each, tell, watcher
from tests.support.samples import blocked, ended
from train_exporter.diagnosis.judge import diagnose
from train_exporter.model.snapshot import Failure, Frame

DOWN, PAGE = "TrainingJobDown", "TrainingStalled"
FAILURE = Failure("ValueError", frames=(Frame("forward", "model.py", 88),))
ERROR = "every rank: ValueError in forward (model.py:88)"
GONE = "Job llama-ft has no live rank, and neither finished nor was cancelled."


def judged(ranks):
    snapshot, _ = watcher(ranks, world_size=4)
    return {"a": (snapshot, diagnose(snapshot))}


def crash(now):
    return judged(A) if now <= 60 else judged(each(ended, A, "failed", failure=FAILURE)) if now == 75 else {}


def test_the_error_is_still_known_when_the_watcher_has_long_left(tmp_path):
    says = [(DOWN, now, f"{ERROR}. {GONE}") for now in (375, 1200)]
    tell(tmp_path, crash, 1200, {DOWN: (375, None)}, says)


def test_the_error_is_forgotten_once_the_job_runs_again(tmp_path):
    def story(now):
        return judged(A) if now == 150 else crash(now)

    tell(tmp_path, story, 600, {DOWN: (525, None)}, [(DOWN, 525, f"no culprit known. {GONE}")])


def test_ranks_that_all_raise_and_then_hang_page_with_the_error(tmp_path):
    def story(now):
        return judged(A if now <= 60 else each(blocked, A, now - 60, state="failed", returned=True, failure=FAILURE))

    text = f"{ERROR}. Job llama-ft is stalled. Ranks failed: 4. "
    text += f"Run: train-exporter diagnose --prometheus {PROMETHEUS} --job='llama-ft'"
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text)])
