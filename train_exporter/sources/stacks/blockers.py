"""Says what each thread of a stack dump is blocked on, from the kernel's view and the thread's innermost frame.

The diagnosis takes a wait on a lock, pipe, socket, disk, file lock, child or terminal to mean that the rank is not
waiting for a peer, so a wrong answer can blame a victim. To the kernel a Python lock and a wait for a collective are
the same futex, so we say "lock" only when the frame shows one.
"""

import os
import re
import stat
import time
from collections.abc import Iterable
from dataclasses import replace

from train_exporter.model.snapshot import Blocker, Frame, Thread
from train_exporter.sources.stacks.kernel_waits import wait_of
from train_exporter.system import procfs
from train_exporter.system.deadline import within

DEADLINE_SECONDS = 3.0
MOST_SOURCE_BYTES = 2_000_000

_STANDARD = r"/python3\.\d+t?/"
_LOCKING_MODULE = re.compile(_STANDARD + r"(threading\.py|queue\.py|multiprocessing/.*|concurrent/.*)$")
_SOCKET_MODULE = re.compile(_STANDARD + r"(socket|ssl)\.py$")
_SUBPROCESS_MODULE = re.compile(_STANDARD + r"subprocess\.py$")
# These functions only run a callable. They are the innermost frame when it is native, as `work.wait` is.
_RUNNERS = {"run", "worker", "mapstar", "starmapstar", "_process_worker", "_process_chunk", "<listcomp>", "__call__"}
# Below these files, torch's C++ waits for peers and devices, even on sockets (the store, NCCL's set-up) and in sleeps.
_TORCH_WAITS = re.compile(r"/torch/(distributed/(?!checkpoint/)|autograd/|cuda/|futures/|nn/parallel/|_ops\.py)")
_NATIVE_WAIT = re.compile(r"\.(wait|synchronize|item|cpu|tolist|backward)\(")
# Matches `with lock:` or `with self.locks[key], get_lock():`, unless the line has another call, which could be waiting.
_CONTEXT = r"(?:[\w.\[\]'\"]+|[\w.]*(?i:lock|mutex)\w*\([^()]*\))(?:\s+as\s+\w+)?"
_TAKES_LOCK = re.compile(rf"with\s+{_CONTEXT}(?:\s*,\s*{_CONTEXT})*\s*:[^(]*$|.*\.acquire\(")


def annotate(pid: int, threads: Iterable[Thread], proc: str = "/proc") -> tuple[Thread, ...]:
    """Returns the threads with `blocked_on` filled in where it is known. This blocks for a few seconds at worst."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    return tuple(
        replace(thread, blocked_on=_blocker(f"{proc}/{pid}", thread))
        if thread.native_id is not None and time.monotonic() < deadline
        else thread
        for thread in threads
    )


def _blocker(process: str, thread: Thread) -> Blocker | None:
    task = f"{process}/task/{thread.native_id}"
    state = procfs.stat(task)
    if state is None or state.state not in "SD":
        return None
    wait = wait_of(task)
    if not thread.frames:
        return None if wait == "socket" else wait
    frame = thread.frames[0]
    if wait is None and state.state == "S" and procfs.read(f"{task}/wchan").strip() in ("", "0"):
        # The kernel says only that the thread sleeps, so the frame must decide.
        if _SOCKET_MODULE.search(frame.file):
            return "socket"
        # A frame in multiprocessing may as well be waiting for a pipe or a child.
        return "lock" if "/multiprocessing/" not in frame.file and _at_lock(process, frame) else None
    if wait == "futex":
        return "lock" if _at_lock(process, frame) else "futex"
    if wait in ("poll", "sleep") and _SOCKET_MODULE.search(frame.file):
        return "socket"
    if wait == "sleep" and _SUBPROCESS_MODULE.search(frame.file):
        return "child"  # subprocess waits with a timeout by sleeping in a loop
    if wait in ("socket", "sleep") and _TORCH_WAITS.search(frame.file):
        return "poll"
    # Only `.wait(` counts for a socket, since `print(loss.item())` may really be blocked on a stdout that is one.
    if wait == "socket" and ".wait(" in _code(process, frame):
        return "poll"
    if wait == "sleep" and _NATIVE_WAIT.search(_code(process, frame)):
        return "poll"
    return wait


def _at_lock(process: str, frame: Frame) -> bool:
    if _LOCKING_MODULE.search(frame.file):
        return frame.function not in _RUNNERS
    if frame.file == "<frozen importlib._bootstrap>":
        return frame.function == "acquire"
    code = _code(process, frame)
    return bool(_TAKES_LOCK.match(code)) and not _NATIVE_WAIT.search(code)


def _code(process: str, frame: Frame) -> str:
    """The frame's source line without its comment, or "" if that cannot be had quickly."""
    if frame.line < 1 or frame.file.startswith("<"):
        return ""
    path = os.path.join(process, "cwd", frame.file)
    try:
        lines = within(0.5, ("file", frame.file), lambda: _source(path)).splitlines()
    except (OSError, ValueError):
        return ""
    line = lines[frame.line - 1] if frame.line <= len(lines) else b""
    return line[:500].decode(errors="replace").partition("#")[0].strip()


def _source(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):
        return b""  # a script can come from a pipe or a terminal, and reading that would steal the job's input
    with open(path, "rb") as file:
        return file.read(MOST_SOURCE_BYTES)
