import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from train_exporter.launch.launchers import find_launcher
from train_exporter.system import exits, procfs


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        yield child
        child.kill()


def test_a_process_is_followed_from_its_start_to_its_exit_status(child):
    assert procfs.ancestors(child.pid)[:2] == [os.getpid(), os.getppid()]
    assert (exits.has_ended(child.pid), exits.exit_status(child.pid, None)) == (False, None)
    child.terminate()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert (exits.has_ended(child.pid), exits.exit_status(child.pid, None)) == (True, -signal.SIGTERM)
    child.wait()
    assert exits.has_ended(child.pid)
    assert procfs.ancestors(child.pid) == []


def test_our_own_age_agrees_with_psutil():
    assert procfs.own_age_seconds() == pytest.approx(time.time() - psutil.Process().create_time(), abs=2)


def test_running_out_of_descriptors_is_no_death_and_no_exception_in_a_rank(child, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patched:
        patched.setattr(os, "open", refuse)
        with pytest.raises(OSError, match="Too many"):
            procfs.stat(f"/proc/{child.pid}")
        assert not exits.has_ended(child.pid)
        assert procfs.own_age_seconds() == 0
        assert find_launcher({}).pid == os.getpid()


def test_a_launchers_key_tells_it_from_a_later_process_with_its_pid(monkeypatch):
    key, own = find_launcher({}).key, procfs.stat("/proc/self")
    assert find_launcher({}).key == key
    monkeypatch.setattr(procfs, "stat", lambda _: own._replace(started=own.started + 1))
    assert find_launcher({}).key != key
