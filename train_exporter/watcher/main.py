"""The watcher as a process of its own."""

import os
import resource
import signal
import socket
from contextlib import suppress

from train_exporter.system import sockets
from train_exporter.system.threads import share_one_heap

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}  # ignoring a real one is undefined


def main(listener_fd: int) -> None:
    _outlive_warnings()
    _fit_the_jobs_limits()
    from train_exporter.watcher.loop import Watcher  # slow to import, so the signals are dealt with first

    listener = socket.socket(fileno=listener_fd)
    listener.set_inheritable(False)
    listener.listen(sockets.BACKLOG)  # makes SO_PEERCRED name us, and not the rank that bound the socket
    watcher = Watcher(listener)
    signal.signal(signal.SIGTERM, lambda *_: watcher.terminated())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the rank starts us with all signals blocked
    try:
        watcher.run()
    finally:
        watcher.close(flush_seconds=5.0)
        os._exit(0)  # a normal exit could hang, since a thread may be stuck in NVML


def _outlive_warnings() -> None:
    """Schedulers warn a job by sending a signal of the user's choice to every process. Most would kill or stop us."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # until there is a watcher to tell
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, *_FAULTS}:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # harmless as it is, and ignoring it would lose py-spy's exit status


def _fit_the_jobs_limits() -> None:
    """We inherit limits that were chosen for one rank."""
    share_one_heap()
    with suppress(OSError, ValueError):  # each rank takes three descriptors, and each HTTP caller one
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
