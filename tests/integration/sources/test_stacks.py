import os
import signal
import threading

import psutil
import pytest

from tests.support.waiting import wait_for
from train_exporter.sources.stacks import dumps, pyspy
from train_exporter.system.deadline import within


def dump_once_in(pid, function):
    def attempt():
        threads, missing = dumps.dump(pid, seconds=30)
        return threads and threads[0].frames and threads[0].frames[0].function == function and (threads, missing)

    return wait_for(attempt)


def fake_spy(tmp_path, body):
    script = tmp_path / "py-spy"
    script.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\ncd '{tmp_path}'\n{body}\n")
    script.chmod(0o755)
    return str(script)


def test_every_thread_comes_with_its_id_and_place_but_no_variables(program):
    child = program("""
        class Dataset:
            def read(self, password="hunter2"):
                ready(writer.native_id); time.sleep(600)
        writer = threading.Thread(target=threading.Event().wait, name="writer")
        writer.start()
        Dataset().read()
    """)
    (main, writer), missing = dump_once_in(child.pid, "read")
    assert missing is None
    assert (main.native_id, writer.native_id, writer.name) == (child.pid, int(child.said), "writer")
    assert [(frame.file, frame.line) for frame in main.frames] == [(child.script, 8), (child.script, 11)]
    assert "hunter2" not in repr(main)


def test_a_process_forked_from_a_thread_has_that_thread_as_its_main_one(program):
    child = program("""
        def work():
            if os.fork() == 0:
                ready(os.getpid())
            time.sleep(600)
        threading.Thread(target=work).start()
    """)
    (thread,), _ = dump_once_in(int(child.said), "work")
    assert thread.native_id == int(child.said)


def test_a_suspended_gil_holder_is_read_and_stays_suspended(program):
    child = program("""
        def hold():
            ready(); ctypes.PyDLL(None).sleep(600)
        hold()
    """)
    wait_for(lambda: psutil.Process(child.pid).status() == "sleeping")
    child.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(child.pid).status() == "stopped")
    (thread,), _ = dump_once_in(child.pid, "hold")
    assert (thread.holds_gil, thread.blocked_on) == (True, None)
    assert psutil.Process(child.pid).status() == "stopped"


def test_deep_stacks_and_many_threads_are_cut_short(program):
    child = program("""
        for _ in range(80):
            threading.Thread(target=time.sleep, args=[600]).start()
        def bottom():
            ready(); time.sleep(600)
        def descend(depth):
            descend(depth - 1) if depth else bottom()
        descend(500)
    """)
    threads, missing = dump_once_in(child.pid, "bottom")
    assert (len(threads), missing) == (64, "only the oldest 64 of 81 threads are shown")
    assert (len(threads[0].frames), threads[0].frames[-1].function) == (128, "<module>")


def test_an_ended_process_says_so(program):
    child = program("ready()")
    child.wait()
    assert dumps.dump(child.pid) == ((), "the process has ended")
    assert dumps.profile(child.pid) == ()


def test_failures_garbage_and_empty_answers_are_tried_again(program, tmp_path):
    child = program("ready(); time.sleep(600)")
    flaky = f"""
        mkdir 1 && exit 1
        mkdir 2 && echo '[{{' && exit
        mkdir 3 && echo '[]' && exit
        exec '{pyspy.find()}' "$@"
    """
    threads, missing = dumps.dump(child.pid, seconds=30, program=fake_spy(tmp_path, flaky))
    assert (threads[0].frames[-1].file, missing) == (child.script, None)


def test_a_hung_py_spy_is_given_up_on_and_ended(program, tmp_path):
    child = program("ready(); time.sleep(600)")
    threads, missing = dumps.dump(child.pid, seconds=0.3, program=fake_spy(tmp_path, "exec sleep 600"))
    assert threads == ()
    assert "did not answer" in missing
    wait_for(lambda: "sleep" not in [process.name() for process in psutil.Process().children()])


def test_a_call_that_cannot_be_ended_is_left_behind_only_once():
    release, calls = threading.Event(), []
    for _ in range(3):
        with pytest.raises(TimeoutError):
            within(0.05, "dead mount", lambda: calls.append(1) or release.wait())
    release.set()
    assert wait_for(lambda: calls) == [1]
    assert within(30, "another mount", lambda: 5) == 5


def test_py_spy_is_found_without_a_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert os.access(pyspy.find.__wrapped__(), os.X_OK)


def test_a_profile_shows_the_working_thread_collecting_garbage_or_idle(program):
    child = program("""
        def doze():
            time.sleep(600)
        def release_memory():
            gc.collect()
        gc.disable()
        gc.callbacks.append(lambda phase, info: None)
        index = [[key] for key in range(200_000)]
        other = threading.Thread(target=doze)
        other.start()
        time.sleep(0.05)
        ready(other.native_id)
        while True:
            release_memory()
    """)
    hotspots = dumps.profile(child.pid, seconds=1)
    assert [frame.function for frame in hotspots[0].frames] == ["release_memory", "<module>"]
    assert hotspots[0].share > 0.5
    assert sum(hotspot.share for hotspot in hotspots) == pytest.approx(1)
    assert dumps.profile(child.pid, seconds=1, thread=int(child.said))[0].frames[0].function == "doze"
