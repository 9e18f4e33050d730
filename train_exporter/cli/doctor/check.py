"""What a check reports, and how it runs code that may hang or crash."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from train_exporter.settings import SWITCH
from train_exporter.system.deadline import within


class CheckResult(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""


ok = partial(CheckResult, "ok")
warning = partial(CheckResult, "warning")  # the exporter works but sees less, or the job may suffer
problem = partial(CheckResult, "problem")  # the exporter or the job will fail


class PythonFailed(Exception):
    """A child interpreter failed. The message is the last line of its stderr."""


def ask_python(arguments: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None) -> str:
    """The last line that a fresh interpreter prints. Raises TimeoutError even if the child cannot be killed."""
    command, environ = [sys.executable, *arguments], {**os.environ, SWITCH: "0", **(environ or {})}
    run = partial(subprocess.run, command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    try:
        done = within(seconds + 1, tuple(arguments), lambda: run(timeout=seconds))
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode:
        raise PythonFailed(done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}")
    return done.stdout.strip().rpartition("\n")[2]
