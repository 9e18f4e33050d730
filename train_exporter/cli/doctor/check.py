"""What a check reports, and the way to ask a question that may hang or crash."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from train_exporter.settings import SWITCH
from train_exporter.system.deadline import within


class CheckResult(NamedTuple):
    # With a warning the exporter works but sees less, or the job may suffer. With a problem one of them fails.
    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""


class PythonFailed(Exception):
    """Holds the last line of its stderr."""


def ask_python(arguments: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None) -> str:
    """The last line that a fresh interpreter prints. Raises TimeoutError even if it cannot be killed."""

    def run() -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, SWITCH: "0", **(environ or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )

    try:
        done = within(seconds + 1, tuple(arguments), run)
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode:
        raise PythonFailed(done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}")
    return done.stdout.strip().rpartition("\n")[2]
