"""Runs a command as our child, with signals, streams and exit status as if we were not there."""

from __future__ import annotations  # signal.struct_siginfo does not exist on macOS, which imports this too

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
# A signal sent to our whole process group has already reached the command, and passing it on would look like a second
# Ctrl-C. A signal does not say how it was addressed, so this witness process in our group reports those that it gets.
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
        self._rank_links: list[socket.socket] = []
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
                child = subprocess.Popen(self._command, env=self._environ, close_fds=False, preexec_fn=self._prepare)
            except OSError as error:
                warn(f"cannot run {self._command[0]}: {error.strerror}")
                return 127 if isinstance(error, FileNotFoundError) else 126
            while (status := _reap(child.pid)) is None:
                # Python's sigtimedwait is no use here: if we are stopped past its timeout, it returns a false signal.
                info = signal.sigwaitinfo(awaited)
                self._learn_watchers()
                if info.si_signo != signal.SIGCHLD:
                    self._pass_on(info, child.pid, witness.stdout.fileno())
            child.returncode = status
        finally:
            witness.kill()
            witness.communicate()
        self._await_watchers(child.pid, status)
        return status

    def _die_with_us(self) -> None:
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # a SIGKILL to us cannot be passed on by hand

    def _prepare(self) -> None:
        self._die_with_us()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _learn_watchers(self) -> None:
        """Each rank connects once, to send the name of its watcher's socket."""
        while (link := sockets.accept(self._listener)) is not None:
            self._rank_links.append(link)
        for link in list(self._rank_links):
            if (message := sockets.receive(link)[0]) != {}:
                self._rank_links.remove(link)
                link.close()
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
            numbers = os.read(witness, 64) if select.select([witness], [], [], max(left, 0))[0] else b""
            if not numbers:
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

    def _await_watchers(self, child: int, status: int) -> None:
        """Prints the watchers' summaries, and waits until Prometheus has scraped how the job ended."""
        self._learn_watchers()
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


def exit_like(status: int) -> int:
    """Dies of the signal that ended the command, if one did. Otherwise it returns the status to exit with."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would overwrite the command's
    with suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os.kill(os.getpid(), -status)
    return 128 - status  # a container's first process survives its own signal


def _reap(child: int) -> int | None:
    """The child's status, if it has ended. This also reaps the orphans that a container's first process inherits."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None
