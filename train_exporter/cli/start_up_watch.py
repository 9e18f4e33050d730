"""Watches a command until its first rank attaches, which then starts the job's watcher.

Nearly every start-up is busy all the way, and costs only a look at /proc now and then. A watcher is started for one
that falls idle.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from train_exporter.settings import SWITCH
from train_exporter.system import procfs
from train_exporter.system.spawning import PACKAGE_PARENT

LOOK_SECONDS, _BUSY_CORES = 1.5, 0.05
_WATCHER = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv[2]]; "  # the job's own modules must not shadow ours
    "from train_exporter.watcher.start_up import main; main(int(sys.argv[3]), float(sys.argv[4]), sys.argv[5])"
)


class StartUpWatch:
    def __init__(self, pid: int, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self._pid, self._environ = pid, {**environ, SWITCH: "0", "PYTHONINSPECT": ""}
        script = next((word for word in command if word.endswith(".py")), command[0])
        self._script = os.path.basename(script).removesuffix(".py")
        self._watcher: subprocess.Popen[bytes] | None = None
        self._link: socket.socket | None = None
        self._cpu_seconds, self._looked_at = 0.0, time.monotonic()
        self.is_looking = True

    def look(self) -> None:
        now = time.monotonic()
        if not self.is_looking or now - self._looked_at < LOOK_SECONDS:
            return
        with suppress(OSError):  # such as a lack of processes, which must not cost the job its supervisor
            stats = filter(None, map(procfs.stat_or_none, (self._pid, *procfs.descendants(self._pid))))
            before, self._cpu_seconds = self._cpu_seconds, sum(s.user_seconds + s.system_seconds for s in stats)
            idle_since, self._looked_at = self._looked_at, now
            if abs(self._cpu_seconds - before) < _BUSY_CORES * (now - idle_since):
                self._start_watcher(idle_since)

    def _start_watcher(self, idle_since: float) -> None:
        from train_exporter.launch.starting import starting_processes  # seldom needed

        if starting_processes(self._pid):
            self.is_looking = False
            arguments = "train-exporter-start-up", PACKAGE_PARENT, str(self._pid), str(idle_since), self._script
            # A write to a pipe whose reader has died would raise SIGPIPE, which `run` would pass on to the command.
            self._link, theirs = socket.socketpair()
            with theirs:
                self._watcher = subprocess.Popen(
                    [sys.executable, "-c", _WATCHER, *arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=self._environ,
                    start_new_session=True,
                )

    def end(self, ranks_came: bool = False) -> None:
        link, self._link, self.is_looking = self._link, None, False
        if link is not None:
            with link, suppress(OSError):
                link.send(b"r" * ranks_came, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Gives the watcher a moment to finish its incident's file."""
        self.end()
        if self._watcher is not None:
            with suppress(subprocess.TimeoutExpired):
                self._watcher.wait(1.0)
