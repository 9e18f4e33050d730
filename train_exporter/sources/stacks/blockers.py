"""Says what each thread of a stack dump is blocked on, from the kernel's view and the thread's innermost frame.

The diagnosis takes a lock, pipe, socket, disk, file lock, child or terminal to mean that a rank is not waiting for a
peer. To the kernel a Python lock and a wait for a collective are the same futex, so "lock" needs evidence.
"""

from __future__ import annotations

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
# These call whatever they were given, and are the innermost frame when that is native, such as `work.wait`.
_RUNNERS = {"run", "worker", "mapstar", "starmapstar", "_process_worker", "_process_chunk", "<listcomp>", "__call__"}
# From here torch's C++ waits for peers and devices, on sockets (the store, NCCL's bootstrap) and in sleeps too.
_TORCH_WAITS = re.compile(r"/torch/(distributed/(?!checkpoint/)|autograd/|cuda/|futures/|nn/parallel/|_ops\.py)")
_NATIVE_WAIT = re.compile(r"\.(wait|synchronize|item|cpu|tolist|backward)\(")
# `with lock:` or `with self.locks[key], get_lock():`, but no other call, in the header or after it, that could wait.
_CONTEXT = r"(?:[\w.\[\]'\"]+|[\w.]*(?i:lock|mutex)\w*\([^()]*\))(?:\s+as\s+\w+)?"
_TAKES_LOCK = re.compile(rf"with\s+{_CONTEXT}(?:\s*,\s*{_CONTEXT})*\s*:[^(]*$|.*\.acquire\(")


def annotate(pid: int, threads: Iterable[Thread], proc: str = "/proc") -> tuple[Thread, ...]:
    """The threads with `blocked_on` filled in where it can be told. Blocks for a few seconds at worst."""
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
        # The kernel tells only that it sleeps.
        if _SOCKET_MODULE.search(frame.file):
            return "socket"
        # multiprocessing also waits for pipes and children.
        return "lock" if "/multiprocessing/" not in frame.file and _at_lock(process, frame) else None
    if wait == "futex":
        return "lock" if _at_lock(process, frame) else "futex"
    if wait in ("poll", "sleep") and _SOCKET_MODULE.search(frame.file):
        return "socket"
    if wait == "sleep" and _SUBPROCESS_MODULE.search(frame.file):
        return "child"  # a wait with a timeout polls
    if wait in ("socket", "sleep") and _TORCH_WAITS.search(frame.file):
        return "poll"
    if wait == "socket" and ".wait(" in _code(process, frame):  # not `print(loss.item())`, whose output may be one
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
        return b""  # a script can come from a pipe or a terminal, whose bytes are not ours to take
    with open(path, "rb") as file:
        return file.read(MOST_SOURCE_BYTES)
