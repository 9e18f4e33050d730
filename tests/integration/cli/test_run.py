"""`run` itself, on commands that need no torch."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.jobs import BIN
from tests.support.waiting import wait_for

RUN = [str(BIN / "train-exporter"), "run"]
COUNTS_SIGNALS = """
import signal, sys
awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGUSR2:
    print(number.name, flush=True)
print("over", flush=True)
"""


def run(*arguments, env=None, **options):
    return subprocess.run([*RUN, *arguments], env=os.environ | (env or {}), capture_output=True, text=True, **options)


@pytest.mark.parametrize("script", ["exit 0", "exit 7", "kill -TERM $$", "kill -KILL $$", "kill -INT $$"])
def test_the_exit_status_is_the_commands(script):
    assert run("--", "sh", "-c", script).returncode == subprocess.run(["sh", "-c", script]).returncode


def test_streams_arguments_and_open_descriptors_pass_through(tmp_path):
    with (tmp_path / "extra").open("w") as extra:
        script = f'cat; echo "$@" >&2; echo extra > /dev/fd/{extra.fileno()}; exit 3'
        done = run("--", "sh", "-c", script, "sh", "--job", "--", "a b", input="text", pass_fds=[extra.fileno()])
    assert (done.stdout, done.stderr) == ("text", "--job -- a b\n")
    assert (tmp_path / "extra").read_text() == "extra\n"


def test_signal_masks_and_ignored_signals_are_inherited_as_without_us():
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    direct, through_us = (
        subprocess.check_output(["nohup", *prefix, *show], text=True) for prefix in ([], [*RUN, "--"])
    )
    assert through_us == direct


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(send):
    command = [*RUN, "--", sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            send(job.pid, number)
            assert job.stdout.readline() == f"{number.name}\n"
        job.send_signal(signal.SIGUSR2)
        assert job.stdout.read() == "over\n"


def test_ctrl_c_at_a_terminal_arrives_exactly_once():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(RUN[0], [*RUN, "--", sys.executable, "-c", COUNTS_SIGNALS])
    shown = bytearray()
    for expected, act in (
        (b"ready", lambda: os.write(terminal, b"\x03")),
        (b"SIGINT", lambda: os.kill(pid, signal.SIGUSR2)),
        (b"over", lambda: None),
    ):
        while expected not in shown:
            shown += os.read(terminal, 1024)
        act()
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)
    assert shown.count(b"SIGINT") == 1


def test_killing_run_kills_the_command():
    with subprocess.Popen([*RUN, "--", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        children = psutil.Process(job.pid).children()
        job.kill()
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--stall-after", "soon"], {}, ["--stall-after", "'soon'", "90s"]),
        (["--serve", "everywhere"], {}, ["--serve", "'everywhere'", "node or rank"]),
        ([], {"TRAIN_EXPORTER_LISTEN": "host:99999"}, ["TRAIN_EXPORTER_LISTEN", "'host:99999'", "65535"]),
        (["--tls-cert", "cert.pem"], {}, ["--tls-key", "both"]),
    ],
)
def test_a_bad_setting_stops_the_job_before_it_starts(tmp_path, arguments, env, words):
    done = run(*arguments, "--", "touch", "started", env=env, cwd=tmp_path)
    assert done.returncode == 2
    assert all(word in done.stderr for word in words), done.stderr
    assert not (tmp_path / "started").exists()


def test_a_misspelt_variable_and_a_job_without_ranks_are_pointed_out():
    done = run("--", "true", env={"TRAIN_EXPORTER_STAL_AFTER": "5"})
    assert done.returncode == 0
    assert "did you mean TRAIN_EXPORTER_STALL_AFTER?" in done.stderr
    assert "no rank attached" in done.stderr


def test_a_missing_command_is_named():
    done = run("--", "no-such-launcher")
    assert (done.returncode, "no-such-launcher" in done.stderr) == (127, True)
