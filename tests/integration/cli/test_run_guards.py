"""`run` among signals of every kind, job control and other users, on commands that need no torch."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.jobs import BIN
from tests.support.waiting import wait_for
from train_exporter.cli import relay
from train_exporter.system import sockets

RUN = [str(BIN / "train-exporter"), "run", "--"]
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
LAST = signal.SIGRTMAX  # of the signals that are pending together, this one is delivered last
REPORTS_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready")
while (info := signal.sigwaitinfo(signal.valid_signals())).si_signo != signal.SIGRTMAX:
    print(info.si_signo, info.si_status)
"""


@contextmanager
def running(source):
    """In a process group of its own, as under a shell. In a new session the kernel would drop requests to stop."""
    command = [*RUN, sys.executable, "-uc", f"import signal; signal.alarm(120)\n{source}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, preexec_fn=os.setpgrp, **pipes) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            yield job
        finally:
            job.kill()


def stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_that_can_be_caught_arrives_exactly_once(send):
    with running(REPORTS_SIGNALS) as job:
        for number in CATCHABLE[:-1]:
            send(job.pid, number)
            assert job.stdout.readline() == f"{int(number)} 0\n"
        job.send_signal(LAST)
        assert (job.stdout.read(), job.wait()) == ("", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_real_time_signals_queue_up_and_keep_their_value(send):
    with running(REPORTS_SIGNALS) as job:
        for _ in range(50):
            send(job.pid, signal.SIGRTMIN)
        ctypes.CDLL(None).sigqueue(job.pid, signal.SIGRTMIN + 1, ctypes.c_void_p(7))
        job.send_signal(LAST)
        assert job.stdout.read() == f"{signal.SIGRTMIN:d} 0\n" * 50 + f"{signal.SIGRTMIN + 1} 7\n"


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_runs_witness_alone_does_not_cost_a_later_one(number):
    """`pkill -USR1 python` reaches the witness, but not `run`."""
    with running(REPORTS_SIGNALS) as job:
        run = psutil.Process(job.pid)
        next(child for child in run.children() if "-ISc" in child.cmdline()).send_signal(number)
        time.sleep(relay._FORGET_SECONDS + 0.5)  # the passing of this time is what is tested
        job.send_signal(signal.SIGUSR1)
        job.send_signal(LAST)
        assert job.stdout.read() == f"{signal.SIGUSR1:d} 0\n"


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGRTMIN + 3])
def test_a_signal_that_the_command_does_not_catch_ends_both(number):
    with running("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); print('ready'); input()") as job:
        job.send_signal(number)
        assert job.wait() == -number


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTSTP), (os.killpg, signal.SIGTSTP), (os.kill, signal.SIGTTIN)]
)
def test_run_stops_and_continues_with_its_command(send, number):
    with running("import os; print('ready'); print(os.getpid()); input()") as job:
        command = psutil.Process(int(job.stdout.readline()))
        send(job.pid, number)
        assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == number
        assert stopped(command)
        send(job.pid, signal.SIGCONT)
        job.communicate("\n", timeout=60)
        assert job.returncode == 0


def test_a_command_that_is_stopped_and_continued_by_itself_leaves_run_running():
    with running("import os; print('ready'); print(os.getpid()); input()") as job:
        command = psutil.Process(int(job.stdout.readline()))
        command.send_signal(signal.SIGTSTP)
        wait_for(lambda: stopped(command))
        command.resume()
        job.communicate("\n", timeout=60)
        assert job.returncode == 0


def test_signals_that_were_ignored_on_entry_stay_ignored_for_the_command():
    def ignore():
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTSTP, signal.SIGXCPU):
            signal.signal(number, signal.SIG_IGN)

    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    direct, through_us = (subprocess.check_output([*prefix, *show], preexec_fn=ignore) for prefix in ([], RUN))
    assert through_us == direct


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("connections", [4, 1100], ids=["a few", "more than the backlog"])
def test_another_users_connections_do_not_hide_the_ranks(connections):
    source = f"""
import os
from train_exporter.system import sockets
print("ready"); print(name := os.environ[sockets.RUN_VARIABLE]); input()
with sockets.connect(name) as run:
    sockets.send(run, {{"watcher": "job/{os.urandom(8).hex()}"}})
"""
    with running(source) as job:
        address = "\0" + sockets.full_name(job.stdout.readline().strip())

        def knock():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as link:
                os.seteuid(12345)
                try:
                    with suppress(BlockingIOError):
                        link.connect(address)
                        return True
                finally:
                    os.seteuid(0)

        for _ in range(connections):
            wait_for(knock, 10, "room in the backlog")
        assert (job.communicate("\n", timeout=60)[1], job.returncode) == ("", 0)
