"""The watcher as a process of its own."""

import os
import signal
import socket

from train_exporter.watcher.loop import Watcher


def main(listener_fd: int) -> None:
    listener = socket.socket(fileno=listener_fd)
    listener.set_inheritable(False)
    listener.listen(1024)  # makes SO_PEERCRED name us, and not the rank that bound the socket
    watcher = Watcher(listener)
    signal.signal(signal.SIGTERM, lambda *_: watcher.terminated())
    # Schedulers send these to every process of a job, to warn it. By default they would kill us.
    for warning in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
        signal.signal(warning, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # we may have inherited a housekeeping thread's, which blocks all
    try:
        watcher.run()
    finally:
        watcher.close(flush_seconds=5.0)
        os._exit(0)  # a normal exit could hang, since a thread may be stuck in NVML
