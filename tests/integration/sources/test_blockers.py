"""Real processes, blocked in each way that the diagnosis tells apart."""

import json
import os
import platform
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.support.waiting import wait_for
from train_exporter.model.snapshot import Frame, Thread
from train_exporter.sources.stacks.blockers import annotate
from train_exporter.sources.stacks.dumps import dump
from train_exporter.sources.stacks.targets import with_target
from train_exporter.system import procfs

HELD = "lock = threading.Lock(); lock.acquire()"
MUTEX = "mutex = (ctypes.c_long * 16)(); libc.pthread_mutex_lock(mutex); wait = libc.pthread_mutex_lock"
PAIR = "near, far = socket.socketpair()"
FILE = "fcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX); again = open('lock', 'w')"
CHILD = "child = subprocess.Popen(['sleep', '600'])"

# Set-up, the statement that blocks, and what it is to be called.
WAITS = {
    "with": (HELD, "with lock:  # cache (shared)\n    pass", "lock"),
    "with on one line": (HELD, "with lock: pass", "lock"),
    "acquire": (HELD, "lock.acquire(timeout=600)", "lock"),
    "queue": ("", "queue.Queue().get()", "lock"),
    "future": ("from concurrent.futures import Future", "Future().result()", "lock"),
    "process lock": ("import multiprocessing as mp; lock = mp.Lock(); lock.acquire()", "with lock:\n    pass", "lock"),
    "native": (MUTEX, "wait(mutex)", "futex"),
    "native under a lock": (MUTEX + "; lock = threading.Lock()", "with lock: wait(mutex)", "futex"),
    "native in a with header": (MUTEX, "with open(wait(mutex)):\n    pass", "futex"),
    "native as a thread's target": (MUTEX, "threading.Thread(target=wait, args=[mutex]).run()", "futex"),
    "native that sleeps": ("class work: wait = libc.sleep", "work.wait(600)", "poll"),
    "full stdout": ("", "print('x' * 1_000_000, flush=True)", "pipe"),
    "fifo with no writer": ("os.mkfifo('fifo')", "open('fifo')", "pipe"),
    "silent fifo": ("os.mkfifo('fifo'); fifo = os.open('fifo', os.O_RDWR)", "os.read(fifo, 1)", "pipe"),
    "process queue": ("import multiprocessing as mp; items = mp.Queue()", "items.get(timeout=600)", "pipe"),
    "socket": (PAIR, "near.recv(1)", "socket"),
    "socket with a timeout": (PAIR + "; near.settimeout(600)", "near.recv(1)", "socket"),
    "native on a socket": (
        PAIR + "; from types import SimpleNamespace as Work; work = Work(wait=near.recv)",
        "work.wait(1)",
        "poll",
    ),
    "select": (PAIR, "select.select([near], [], [])", "socket"),
    "device and pipe": ("", "select.select([os.eventfd(0), os.pipe()[0]], [], [])", "poll"),
    "device": ("", "os.read(os.eventfd(0), 8)", None),
    "flock": (FILE, "fcntl.flock(again, fcntl.LOCK_EX)", "file_lock"),
    "record lock": (
        "a, b = open('lock', 'w'), open('lock', 'w'); whole = bytes([fcntl.F_WRLCK]) + bytes(31); "
        "fcntl.fcntl(a, fcntl.F_OFD_SETLKW, whole)",
        "fcntl.fcntl(b, fcntl.F_OFD_SETLKW, whole)",
        "file_lock",
    ),
    "child": (CHILD, "child.wait()", "child"),
    "child with a timeout": (CHILD, "child.wait(600)", "child"),
    "terminal": ("_, terminal = os.openpty()", "os.read(terminal, 1)", "terminal"),
    "sleep": ("", "time.sleep(600)", "sleep"),
}


def blocked(program, name, before=""):
    setup, statement, _ = WAITS[name]
    body = textwrap.indent(statement, "    ")
    child = program(f"{before}\n{setup}\ndef subject():\n    ready()\n{body}\nsubject()", stdout=subprocess.PIPE)
    wait_for(lambda: Path(f"/proc/{child.pid}/stat").read_text().rpartition(") ")[2].startswith("S"))
    return child


def main_thread_once(pid, condition):
    seen = []
    wait_for(lambda: seen.append(dump(pid)) or (seen[-1][0] and condition(seen[-1][0][0])), 20, lambda: seen[-1])
    return seen[-1][0][0]


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_named(program, name):
    expected = WAITS[name][2]
    thread = main_thread_once(blocked(program, name).pid, lambda thread: thread.blocked_on == expected)
    assert "subject" in [frame.function for frame in thread.frames]


LISTENING = "server = socket.create_server(('127.0.0.1', 0)); near = socket.create_connection(server.getsockname())"
# Set-up, the statement that blocks, a pattern for what it is blocked on, and whether a child is at the other end.
TARGETS = {
    "fifo": ("os.mkfifo('fifo')", "open('fifo')", "/.*/fifo", False),
    "address": (LISTENING, "near.recv(1)", r"127\.0\.0\.1:\d+", False),
    "address, with a timeout": (LISTENING + "; near.settimeout(600)", "near.recv(1)", r"127\.0\.0\.1:\d+", False),
    "stdout": ("", "print('x' * 1_000_000)", "its stdout", False),
    "a child's pipe": ("", "subprocess.check_output(['sleep', '600'])", "None", True),
    "a child's lock": (
        "subprocess.Popen(['flock', '-F', 'lock', 'sh', '-c', 'echo; exec sleep 600'], stdout=-1).stdout.readline()",
        "fcntl.flock(open('lock'), fcntl.LOCK_EX)",
        "/.*/lock",
        True,
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_what_a_thread_waits_on_is_named(program, name):
    setup, statement, target, is_child = TARGETS[name]
    pid = program(f"{setup}\nready()\n{statement}", stdout=subprocess.PIPE).pid
    thread = with_target(
        pid, main_thread_once(pid, lambda thread: thread.blocked_on in ("pipe", "socket", "file_lock"))
    )
    assert re.fullmatch(target, str(thread.target))
    assert (thread.other_end in procfs.children(pid)) == is_child


LOOPS = {
    "while not os.path.exists('done'):\n    time.sleep(9)": "file",
    "def done(): return os.path.isfile('done')\nwhile True:\n    if done(): break\n    time.sleep(9)": "file",
    "while not threading.Event().is_set():\n    time.sleep(9)": "condition",
    "while True:\n    time.sleep(9)": None,
    "for step in range(9):\n    if step == 5: break\n    time.sleep(9)": None,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sleep_is_polling_if_its_loop_checks_something(program, loop):
    thread = main_thread_once(program(f"ready()\n{loop}").pid, lambda thread: thread.blocked_on == "sleep")
    assert thread.polls_for == LOOPS[loop]


def test_waiting_for_storage_is_disk(tmp_path):
    """From /proc files as a dead NFS mount leaves them, since a test cannot safely make one."""
    task = tmp_path / "7/task/7"
    (task / "fd").mkdir(parents=True)
    (task / "fd/3").symlink_to("/mnt/dead/shard.tar")
    (task / "stat").write_text("7 (python) D" + " 0" * 49)

    def blocker(channel, number):
        (task / "wchan").write_text(channel)
        (task / "syscall").write_text(f"{number} 0x3 0x1 0x1 0x0 0x0 0x0 0x1 0x1" if number >= 0 else "-1 0x1 0x1")
        return annotate(7, [Thread("MainThread", (Frame("f", "<string>", 1),), 7)], proc=tmp_path)[0].blocked_on

    read, ioctl = {"x86_64": (0, 16), "aarch64": (63, 29)}[platform.machine()]
    assert blocker("rpc_wait_bit_killable", read) == "disk"
    assert blocker("folio_wait_bit_common", -1) == "disk"  # a page fault in a mapped file
    assert blocker("os_acquire_rwlock_write", ioctl) is None  # the GPU driver sleeps uninterruptibly too


@pytest.mark.parametrize("name", ["with", "native", "full stdout", "fifo with no writer", "socket", "flock", "child"])
def test_the_wait_channel_is_enough_where_the_system_call_is_hidden(program, tmp_path, name):
    """As under Yama, which guards `syscall` and `mem` but not `wchan`."""
    child = blocked(program, name)
    thread = main_thread_once(child.pid, lambda thread: thread.blocked_on == WAITS[name][2])
    task = tmp_path / f"proc/{child.pid}/task/{child.pid}"
    task.mkdir(parents=True)
    for file in ("stat", "wchan"):
        (task / file).symlink_to(f"/proc/{child.pid}/{file}")
    unannotated = Thread(thread.name, thread.frames, child.pid)
    assert annotate(child.pid, [unannotated], proc=tmp_path / "proc") == (thread,)


UNPRIVILEGED_READER = """
    import json, struct
    from train_exporter.model.snapshot import Frame, Thread
    from train_exporter.sources.stacks import blockers
    from train_exporter.sources.stacks import dumps
    libc.prctl(38, 1, 0, 0, 0)  # no new privileges, or root would regain them in py-spy
    assert libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0
    own = [Thread("MainThread", (Frame("subject", {script!r}, {line}),), {pid})]
    threads, missing = dumps.dump({pid})
    ready(json.dumps([len(threads), missing, dumps.profile({pid}), blockers.annotate({pid}, own)[0].blocked_on]))
"""


@pytest.mark.parametrize(("name", "expected"), [("with", "lock"), ("native", None)])
def test_without_ptrace_the_reason_is_given_and_a_ranks_own_stack_still_shows_a_lock(
    program, monkeypatch, name, expected
):
    child = blocked(program, name, before="libc.prctl(4, 0, 0, 0, 0)  # not dumpable")
    line = Path(child.script).read_text().splitlines().index("    ready()") + 2
    monkeypatch.delenv("SUBJECT_PYTHON", raising=False)
    reader = program(UNPRIVILEGED_READER.format(pid=child.pid, script=child.script, line=line))
    threads, missing, profile, blocker = json.loads(reader.said)
    assert (threads, profile, blocker) == (0, [], expected)
    assert "ptrace is denied" in missing


def test_a_source_file_that_would_block_is_not_read(program, tmp_path):
    child = blocked(program, "with")
    main_thread_once(child.pid, lambda thread: thread.blocked_on == "lock")
    os.mkfifo(tmp_path / "source.py")
    own = Thread("MainThread", (Frame("subject", str(tmp_path / "source.py"), 1),), child.pid)
    assert annotate(child.pid, [own])[0].blocked_on == "futex"


def test_threads_that_cannot_be_looked_up_pass_unchanged():
    threads = (Thread("no id"), Thread("ended", native_id=2**22 + 1))
    assert annotate(os.getpid(), threads) == threads
