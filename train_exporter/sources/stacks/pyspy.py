"""Finds and runs py-spy, always in the mode that only reads the target's memory and never pauses it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from train_exporter.system.deadline import within
from train_exporter.system.memfd import memfd

DENIED = "ptrace is denied, so py-spy cannot read the process (see `train-exporter doctor`)"


class SpyError(Exception):
    """Says why there are no stacks."""

    def __init__(self, reason: str, permanent: bool = True) -> None:
        super().__init__(reason)
        self.permanent = permanent  # whether trying again at once is pointless


@cache
def find() -> str | None:
    """The path of py-spy. PATH is tried last, since a job's PATH often lacks its own virtual environment."""
    return next((path for path in _candidates() if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _candidates() -> Iterator[str]:
    yield os.path.join(os.path.dirname(sys.executable), "py-spy")
    yield os.path.join(sysconfig.get_path("scripts"), "py-spy")
    from importlib import metadata  # slow to import, and seldom needed

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == "py-spy":
                yield os.path.normpath(file.locate())
                yield os.path.join(str(metadata.distribution("py-spy").locate_file("bin")), "py-spy")  # pip --target
    yield shutil.which("py-spy") or ""


def run(command: str, pid: int, options: Sequence[str], seconds: float, program: str | None = None) -> bytes:
    """The output of py-spy's `dump` or `record`. This returns or raises SpyError within `seconds` plus 0.5."""
    try:
        # subprocess's timeout is not enough: a py-spy in uninterruptible sleep survives the kill, and is waited for.
        return within(seconds + 0.5, ("py-spy", pid), lambda: _run(command, pid, options, seconds, program))
    except (TimeoutError, subprocess.TimeoutExpired):
        raise SpyError("py-spy did not answer in time; the process may be stuck in the kernel") from None
    except OSError as error:
        raise SpyError(f"py-spy could not be started: {error.strerror}") from None


def _run(command: str, pid: int, options: Sequence[str], seconds: float, program: str | None) -> bytes:
    if (program := program or find()) is None:
        raise SpyError("py-spy is not installed (pip install py-spy)")
    with open(memfd(), "rb") as recording:  # unlike a temporary file, it works when /tmp is full
        output = ["--output", f"/proc/self/fd/{recording.fileno()}"] if command == "record" else []
        done = subprocess.run(
            [program, command, "--pid", str(pid), "--nonblocking", "--full-filenames", *options, *output],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=[recording.fileno()],
            env={},
            timeout=seconds,
        )
        if done.returncode == 0:
            return recording.read() if output else done.stdout
    complaint = done.stderr.decode(errors="replace").strip()
    if any(words in complaint.lower() for words in ("permission denied", "operation not permitted")):
        raise SpyError(DENIED)
    reason = complaint.partition("\n")[0].removeprefix("Error: ")[:200] or f"exit status {done.returncode}"
    raise SpyError(f"py-spy failed: {reason}", permanent=False)
