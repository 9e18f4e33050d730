import pytest

from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted, redacted_verdict
from train_exporter.diagnosis.where import nameable_frames, trail, user_frame, where_stopped
from train_exporter.model.snapshot import Failure, Frame, Process, Rank, Snapshot, Thread

PACKAGES = "/env/lib/python3.11/site-packages"
MAIN = Frame("main", "/home/me/train.py", 80)
READ = Frame("read_sample", "/home/me/data.py", 41)
LIBRARY = Frame("fetch", f"{PACKAGES}/datasets/table.py", 7)
WORKER_LOOP = Frame("_worker_loop", f"{PACKAGES}/torch/utils/data/_utils/worker.py", 300)


def process(pid, *frames):
    return Process(pid, "sleeping", threads=(Thread("MainThread", frames, pid),))


def loading(*worker_frames):
    workers = process(11, WORKER_LOOP, MAIN), process(12, *worker_frames, WORKER_LOOP, MAIN)
    facts = {"phase": "input", "progress_age_seconds": 40.0, "awaited_worker": 1}
    return Rank(0, process=process(10, MAIN), workers=workers, **facts)


@pytest.mark.parametrize(
    "file",
    [
        "/usr/lib/python3.11/threading.py",
        "/usr/lib64/python3.13t/queue.py",
        f"{PACKAGES}/torch/nn/modules/module.py",
        "/src/pytorch/torch/distributed/distributed_c10d.py",
        "/tmp/torchinductor_me/ab/cabc.py",
        "<frozen importlib._bootstrap>",
        LIBRARY.file,
    ],
)
def test_the_users_frame_is_the_innermost_that_is_nobody_elses(file):
    assert user_frame((Frame("wait", file, 1), READ, MAIN)) == Frame("read_sample", "data.py", 41)


def test_a_trainer_that_is_installed_as_a_package_has_its_line_named():
    frames = Frame("wait", f"{PACKAGES}/torch/cuda/__init__.py", 1), LIBRARY, Frame("<module>", "/env/bin/train", 8)
    assert user_frame(frames) == Frame("fetch", "table.py", 7)
    assert user_frame(frames[:1]) is None


def test_the_awaited_workers_line_is_named_only_if_it_is_its_own():
    assert where_stopped(loading(LIBRARY, READ)).function == "read_sample"
    assert where_stopped(loading(LIBRARY)).function == "main"


def test_the_training_thread_is_preferred_to_the_main_one():
    threads = Thread("MainThread", (MAIN,), 10), Thread("trainer", (READ,), 77)
    assert where_stopped(Rank(0, process=Process(10, threads=threads), training_thread=77)).function == "read_sample"


def test_a_thread_that_is_being_started_does_not_hide_its_starters_stack():
    threads = Thread("MainThread", (READ,), 10), Thread("MainThread", (), 10)
    assert where_stopped(Rank(0, process=Process(10, threads=threads))).function == "read_sample"


def test_a_failure_is_placed_where_it_was_raised():
    rank = Rank(0, process=process(10, MAIN), failure=Failure("ValueError", frames=(LIBRARY, READ, MAIN)))
    assert where_stopped(rank).function == "read_sample"


@pytest.mark.parametrize("frames", [(LIBRARY, READ), (LIBRARY,), ()], ids=["user's code", "a library", "idle"])
def test_redaction_leaves_a_loaders_verdict_as_it_was(frames):
    snapshot = Snapshot("job", ranks=(loading(*frames),))
    assert diagnose(redacted(snapshot)) == diagnose(snapshot)


def test_redaction_removes_paths_messages_and_other_threads():
    threads = Thread("MainThread", (READ, MAIN), 10), Thread("uploader", (Frame("upload", "/home/me/s3.py", 1),), 77)
    failed = Rank(1, process=Process(10, threads=threads), failure=Failure("KeyError", "hunter2", (READ, MAIN)))
    text = repr(redacted(Snapshot("job", ranks=(loading(LIBRARY), failed))))
    assert not [secret for secret in ("/home/me", "/env", "hunter2", "upload") if secret in text]


@pytest.mark.parametrize("frames", [(), (READ,), (Frame("read", "/data: new.py", 1),)])
def test_a_verdict_that_has_outlived_its_exception_does_not_quote_it_to_strangers(frames):
    failed = Rank(0, progress_age_seconds=60, failure=Failure("KeyError", "user: hunter2", frames))
    verdict = diagnose(Snapshot("job", ranks=(failed,)))
    assert "hunter2" in repr(verdict)
    shown = redacted_verdict(verdict, Snapshot("job", ranks=(Rank(0),)))
    assert "hunter2" not in repr(shown)
    assert (shown.gist, shown.headline) == (verdict.gist, verdict.headline)


CALL = Frame("_call_impl", f"{PACKAGES}/torch/nn/modules/module.py", 1)
LAYER = Frame("forward", f"{PACKAGES}/transformers/models/llama.py", 3)
EVALUATE = Frame("evaluate", f"{PACKAGES}/transformers/trainer.py", 9)
TRAILS = {
    "forward (model.py:2), called from read_sample (data.py:41)": (
        *(Frame("forward", "/home/me/model.py", 2), CALL, Frame("forward", "/home/me/model.py", 8), CALL),
        *(READ, MAIN),
    ),
    "main (train.py:80), inside evaluate (trainer.py:9), inside forward (llama.py:3)": (LAYER, CALL, EVALUATE, MAIN),
    "fetch (table.py:7), called from evaluate (trainer.py:9)": (
        LIBRARY,
        EVALUATE,
        Frame("<module>", "/env/bin/sft", 8),
    ),
    "main (train.py:81)": (Frame("<genexpr>", MAIN.file, 81), MAIN),
    "load (utils.py:4)": (Frame("load", "/home/me/torch/utils.py", 4), MAIN),
    "": (CALL,),
}


@pytest.mark.parametrize("expected", TRAILS)
def test_the_frames_that_tell_the_story_are_named_also_to_strangers(expected):
    assert trail(TRAILS[expected]) == trail(nameable_frames(TRAILS[expected])) == expected
