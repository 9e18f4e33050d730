"""Our code that runs inside a script's forks and imports. These programs need no torch."""

import os
import subprocess
import sys
from textwrap import dedent

# Our thread pauses for a fork only from Python 3.12, so the programs ask for that on any version.
FORKING = """
import ctypes, os, signal, sys, threading, time, train_exporter
from train_exporter.rank import exporter
exporter._FORK_WARNS_OF_THREADS = True
def threads(): return len(os.listdir("/proc/self/task"))
def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
counted = []
os.register_at_fork(before=lambda: counted.append(threads()))  # runs after the hooks that are registered later
train_exporter.start()
train_exporter.step()
"""


def run(source, folder):
    environ = {**os.environ, "TRAIN_EXPORTER_INCIDENT_DIR": str(folder)}
    command = [sys.executable, "-c", source]
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, timeout=60, check=False)


def test_our_thread_pauses_for_a_fork_beside_a_native_one(tmp_path):
    """numpy's pool ends later in the fork, so ours would be the only reason for Python's warning."""
    source = """
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
        fork()
        print(counted, threads())
    """
    assert run(FORKING + dedent(source), tmp_path).stdout == "[2] 3\n"


def test_our_thread_comes_back_after_a_handler_has_raised_in_a_fork(tmp_path):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        def alarm(frame, event, _):
            if event == "call" and frame.f_code.co_name == "resume":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGALRM)
        sys.setprofile(alarm)
        fork()
        print(counted, threads())
    """
    ended = run(FORKING + dedent(source), tmp_path)
    assert "ZeroDivisionError" in ended.stderr
    assert ended.stdout == "[1] 2\n"


def test_we_are_not_in_the_traceback_of_a_failed_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    ended = run("import train_exporter as exporter; exporter.start()\nimport torch", tmp_path)
    assert "libcudart.so is missing" in ended.stderr
    assert "patching.py" not in ended.stderr or sys.version_info < (3, 11)
