"""Runs a command as our child, with signals, streams and exit status as if we were not there."""

from __future__ import annotations

import ctypes
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from train_exporter.launch.forwarding import with_forwarding
from train_exporter.system import sockets
from train_exporter.system.terminal import warn

_FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH),
)
_CANCELLING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_SAME_SIGNAL_SECONDS = 0.1
# A signal to our whole process group has reached the command already, and a second Ctrl-C means more than a first.
# Nothing in a signal says how it was addressed, so this process of the same group reports those that it gets too.
_WITNESS = """
import _signal, os, sys
watched = [int(number) for number in sys.argv[1:]]
while True:
    os.write(1, bytes([_signal.sigwait(watched)]))
"""


class Supervisor:
    def __init__(self, command: list[str], environ: dict[str, str]) -> None:
        self._command = command
        name = f"run/{os.urandom(8).hex()}"
        self._environ = with_forwarding(command, {**environ, sockets.RUN_VARIABLE: name})
        self._listener = sockets.listen(name)
        self._callers: list[socket.socket] = []
        self._watchers: set[str] = set()
        self._witnessed: dict[int, float] = {}
        self._prctl = ctypes.CDLL(None).prctl

    def run(self) -> int:
        """The command's exit code, or minus the signal that ended it."""
        awaited = {*_FORWARDED, signal.SIGCHLD}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        witness = subprocess.Popen(
            [sys.executable, "-ISc", _WITNESS, *(str(int(number)) for number in _FORWARDED)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=self._die_with_us,
        )
        assert witness.stdout is not None
        try:
            try:
                child = subprocess.Popen(
                    self._command, env=self._environ, close_fds=False, preexec_fn=self._prepare_child
                )
            except OSError as error:
                warn(f"cannot run {self._command[0]}: {error.strerror}")
                return 127 if isinstance(error, FileNotFoundError) else 126
            while (status := _reap(child.pid)) is None:
                # Not sigtimedwait: if we are stopped past its timeout, Python returns a signal that never came.
                info = signal.sigwaitinfo(awaited)
                self._hear_ranks()
                if info.si_signo != signal.SIGCHLD:
                    self._pass_on(info, child.pid, witness.stdout.fileno())
            child.returncode = status
        finally:
            witness.kill()
            witness.communicate()
        self._wind_up(child.pid, status)
        return status

    def _die_with_us(self) -> None:
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # SIGKILL is the one signal that cannot be passed on

    def _prepare_child(self) -> None:
        self._die_with_us()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _hear_ranks(self) -> None:
        while (caller := sockets.accept(self._listener)) is not None:
            self._callers.append(caller)
        for caller in list(self._callers):
            if (message := sockets.receive(caller)[0]) != {}:
                self._callers.remove(caller)
                caller.close()
                if message:
                    self._watchers.add(message["watcher"])

    def _pass_on(self, info: signal.struct_siginfo, child: int, witness: int) -> None:
        number, now = info.si_signo, time.monotonic()
        if number in _CANCELLING and signal.getsignal(number) is not signal.SIG_IGN:
            for watcher in self._tell_watchers({"type": "cancel", "at": now}):
                watcher.close()
        with suppress(ProcessLookupError):
            shares_group = os.getpgid(child) == os.getpgrp()
            if not (shares_group and self._sent_to_group(info, witness, now)):
                os.kill(child, number)
        if number == signal.SIGTSTP and signal.getsignal(number) is not signal.SIG_IGN:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)  # stops us, so that the shell gets its prompt back
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _sent_to_group(self, info: signal.struct_siginfo, witness: int, now: float) -> bool:
        # The terminal signals the whole group, except that a hang-up may go to the session's leader alone.
        certain = info.si_code == _SI_KERNEL and info.si_signo not in (signal.SIGHUP, signal.SIGALRM)
        while info.si_signo not in self._witnessed:
            left = now + _SAME_SIGNAL_SECONDS - time.monotonic()
            if not select.select([witness], [], [], max(left, 0))[0] or not (numbers := os.read(witness, 64)):
                return certain
            self._witnessed.update(dict.fromkeys(numbers, now))
        return now - self._witnessed.pop(info.si_signo) < 1 or certain

    def _tell_watchers(self, message: dict[str, object]) -> list[socket.socket]:
        links = []
        for name in self._watchers:
            with suppress(OSError):
                links.append(sockets.connect(name))
                sockets.send(links[-1], message)
        return links

    def _wind_up(self, child: int, status: int) -> None:
        self._hear_ranks()
        if not self._watchers and status == 0:
            warn(
                "no rank attached on this machine. Does the command train with PyTorch, in a Python environment "
                "that has train-exporter installed? `train-exporter doctor` checks this one"
            )
        links = self._tell_watchers({"type": "end", "pid": child, "status": status})
        deadline = time.monotonic() + 5.0
        while links and time.monotonic() < deadline and signal.sigpending().isdisjoint(_CANCELLING):
            for link in select.select(links, [], [], 0.05)[0]:
                message = sockets.receive(link)[0]
                for line in (message or {}).get("lines", ()):
                    warn(line)
                if message is None or message.get("type") == "done":
                    links.remove(link)
                    link.close()
                elif message.get("type") == "waiting":
                    deadline = time.monotonic() + message["seconds"] + 2.0

    @staticmethod
    def exit_like(status: int) -> int:
        if status < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
            with suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
            os.kill(os.getpid(), -status)
        return status if status >= 0 else 128 - status  # as a container's first process, we survive our own signal


def _reap(child: int) -> int | None:
    """Also reaps the orphans that come to us as a container's first process."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None
