"""Threads that a script does not come across. Scripts join all of `threading.enumerate()`, and ours never end."""

import _thread
import ctypes
import signal
from collections.abc import Callable
from contextlib import suppress

_M_ARENA_MAX = -8  # from glibc's malloc.h
_STACK_BYTES = 2 << 20  # the usual 8 MB would count against `ulimit -v`
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}  # these must never be blocked


def share_one_heap() -> None:
    """glibc reserves 64 MB of address space for each thread's own heap, which counts against `ulimit -v`.

    This setting is for the whole process and cannot be undone, so it is never for a rank.
    """
    with suppress(AttributeError):  # musl has neither those heaps nor this call
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class UnlistedThread:
    """Like a daemon `threading.Thread` that starts at once and takes no signals, but `threading` does not know of it.

    `target` must not call `threading.current_thread()`, as `logging` does, since that would put it on the list.
    """

    def __init__(self, target: Callable[..., object], *args: object) -> None:
        self.native_id: int | None = None  # known once it runs
        self._alive = _thread.allocate_lock()
        self._alive.acquire()
        usual = _thread.stack_size(_STACK_BYTES)
        try:
            self.ident = _thread.start_new_thread(self._run, (target, args))
        finally:
            if usual != _STACK_BYTES:  # otherwise another thread is in here too, and will put the script's size back
                _thread.stack_size(usual)

    def _run(self, target: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            # If the kernel chose this thread for a signal, the main thread's system call would not be interrupted.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            self.native_id = _thread.get_native_id()
            target(*args)
        finally:
            self._alive.release()

    def is_alive(self) -> bool:
        return self._alive.locked()

    def join(self, timeout: float) -> None:
        if self._alive.acquire(timeout=max(timeout, 0.0)):
            self._alive.release()
