import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.waiting import wait_for
from train_exporter.model.snapshot import Process
from train_exporter.sources.process.activity import Counters, is_working
from train_exporter.sources.process.processes import ProcessReader
from train_exporter.system import procfs

WINDOW_SECONDS = 1.0

HASH = "hashlib.sha256(bytes(3_000_000)).digest()"
# The driver's thread, by which a process is known to use CUDA, and a heartbeat like a rank's.
CUDA = """
def driver():
    libc.prctl(15, b"cuda-EvtHandlr", 0, 0, 0); named.set()
    while True: time.sleep(0.2)
named = threading.Event(); threading.Thread(target=driver).start(); named.wait()
"""
SPIN = (
    "spin = ctypes.c_int(); libc.pthread_spin_init(ctypes.byref(spin), 0); libc.pthread_spin_lock(ctypes.byref(spin))"
)
HELD = "fcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX); again = open('lock', 'w')"

# Set-up, and the body of an endless loop.
WORK = {
    "computing": ("", "sum(range(1000))"),
    "hashing between sleeps": ("", f"{HASH}; time.sleep(0.01)"),
    "writing slowly": ("out = open('out', 'wb')", "out.seek(0); out.write(bytes(200_000)); time.sleep(0.05)"),
    "waiting for its thread": (
        "",
        f"(t := threading.Thread(target=lambda: [{HASH} for _ in range(999)])).start(); t.join()",
    ),
    "waiting for its child": ("", "subprocess.run(['sh', '-c', 'while :; do :; done'])"),
    "waiting for a child that copies": (
        "",
        "subprocess.run(['sh', '-c', 'while :; do head -c 300000 /dev/zero; sleep 0.1; done >/dev/null'])",
    ),
    "receiving from a socket": (
        "server = socket.create_server(('127.0.0.1', 0)); far = socket.create_connection(server.getsockname())\n"
        "near = server.accept()[0]",
        "far.send(bytes(30_000)); near.recv(30_000); time.sleep(0.1)",
    ),
    "computing beside CUDA": (CUDA, "sum(range(1000))"),
}
NO_WORK = {
    "sleeping": ("", "time.sleep(600)"),
    "polling a lock": (HELD, "libc.flock(again.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB); time.sleep(0.001)"),
    "logging retries": (
        "logging.basicConfig(filename='log')",
        "logging.error('retry', stack_info=True); time.sleep(0.05)",
    ),
    "beside a thread that reads /proc": (
        "def monitor():\n    while True: open('/proc/self/smaps').read(); time.sleep(0.1)\n"
        "threading.Thread(target=monitor).start()",
        "time.sleep(600)",
    ),
    "spinning in the kernel": ("", "libc.yield_for_ever()"),
    "a thread spinning beside CUDA": (
        f"{CUDA}{SPIN}; threading.Thread(target=libc.pthread_spin_lock, args=[ctypes.byref(spin)]).start()",
        "time.sleep(600)",
    ),
}


def judgements(pid, thread=None):
    """One for each window of time, from the first that lies wholly after the call."""
    reader = ProcessReader(WINDOW_SECONDS)
    while True:
        reader.read(pid, thread, closely=True)
        time.sleep(WINDOW_SECONDS)
        yield reader.read(pid, thread, closely=True).working


@pytest.mark.parametrize("name", WORK)
def test_work_is_seen(program, name):
    setup, body = WORK[name]
    verdicts = judgements(program(f"{setup}\nready()\nwhile True: {body}").pid)
    assert wait_for(lambda: next(verdicts), 20)


@pytest.mark.parametrize("name", NO_WORK)
def test_busy_waiting_is_not_work(program, tmp_path, name):
    setup, body = NO_WORK[name]
    if "yield_for_ever" in body:
        source = b"int sched_yield(void); void yield_for_ever(void) { for (;;) sched_yield(); }"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "spin.so"], input=source, check=True)
        setup = "libc = ctypes.CDLL('./spin.so')"
    verdicts = judgements(program(f"{setup}\nready()\nwhile True: {body}").pid)
    assert not (next(verdicts) and next(verdicts))  # the first window may still hold the start-up


def test_a_spin_in_user_space_beside_cuda_is_told_from_python_code():
    """From counters, since a real spin keeps its core only on a quiet machine."""
    spin = Counters(seconds=4, cpu_seconds=4, user_seconds=4, time_slices=3)
    assert not is_working(spin, uses_cuda=True)
    assert is_working(spin, uses_cuda=False)
    for sign_of_life in ({"sleeps": 2}, {"time_slices": 20}, {"faults": 5}):
        assert is_working(spin._replace(**sign_of_life), uses_cuda=True)


def test_work_is_forgotten_once_it_stops(program):
    child = program("ready()\nwhile not os.path.exists('stop'): sum(range(100_000))\ntime.sleep(600)")
    reader = ProcessReader(0.5)
    wait_for(lambda: reader.read(child.pid).working)
    open(os.path.join(os.path.dirname(child.script), "stop"), "w").close()
    wait_for(lambda: not reader.read(child.pid).working)


def test_the_working_thread_need_not_be_the_main_one(program):
    child = program(f"""
        def train():
            ready(threading.get_native_id())
            while True: {HASH}; time.sleep(0.01)
        threading.Thread(target=train).start()
    """)
    verdicts = judgements(child.pid, int(child.said))
    assert wait_for(lambda: next(verdicts), 20)


def test_a_busy_loader_worker_is_not_its_ranks_work(program):
    child = program("ready(subprocess.Popen(['sh', '-c', 'while :; do :; done']).pid); time.sleep(600)")
    reader, worker = ProcessReader(0.5), int(child.said)
    wait_for(lambda: psutil.Process(child.pid).status() == "sleeping")
    wait_for(lambda: [reader.read(worker), reader.read(child.pid)][0].cpu_seconds > 0.5)
    assert not reader.read(child.pid).working


def test_facts_agree_with_psutil_whatever_the_process_is_called(program):
    core = max(os.sched_getaffinity(0))
    child = program(f"""
        libc.prctl(15, b"a) Z (\\xff 1", 0, 0, 0)
        os.sched_setaffinity(0, [{core}])
        ballast = b"x" * 50_000_000
        open(os.devnull, "wb").write(ballast)
        ready(); time.sleep(600)
    """)
    child.send_signal(signal.SIGSTOP)
    reference = psutil.Process(child.pid)
    wait_for(lambda: reference.status() == "stopped")
    process = ProcessReader().read(child.pid, thread=2**22 + 1)
    assert (process.state, process.cores) == ("stopped", (core,))
    assert process.cpu_seconds == pytest.approx(sum(reference.cpu_times()[:2]))
    assert process.memory_bytes > 50_000_000
    assert process.read_bytes == reference.io_counters().read_chars
    assert process.written_bytes == reference.io_counters().write_chars > 50_000_000
    assert process.run_queue_seconds >= 0


def test_a_zombie_and_a_missing_process_are_gone(program):
    child = program("ready()")
    wait_for(lambda: psutil.Process(child.pid).status() == "zombie")
    assert ProcessReader().read(child.pid) == Process(child.pid, "gone")
    child.wait()
    assert ProcessReader().read(child.pid) == Process(child.pid, "gone")


def test_a_reused_pid_is_gone_until_nobody_has_asked_for_a_while(monkeypatch):
    now = 0
    reader, pid, real = ProcessReader(clock=lambda: now), os.getpid(), procfs.stat
    assert reader.read(pid).state != "gone"
    # Only root can make the kernel reuse a pid, and the start time is all that would differ.
    monkeypatch.setattr(procfs, "stat", lambda folder: real(folder)._replace(started=1))
    for now in range(0, 300, 30):  # noqa: B007
        assert reader.read(pid).state == "gone"
    now += 100
    assert reader.read(pid).state != "gone"
