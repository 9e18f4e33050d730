"""Gets our variables past launchers that drop unknown ones on their way to other nodes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from train_exporter.launch.job_names import origin_of
from train_exporter.launch.packed_variables import (
    DEEPSPEED_CARRIER,
    OPEN_MPI_CARRIER,
    ORIGIN_VARIABLE,
    is_forwarded,
    pack,
)
from train_exporter.settings import variable
from train_exporter.system.terminal import warn

# These of DeepSpeed's launchers get the environment across by themselves.
_NEEDS_NO_CARRIER = re.compile(r" --launcher[= ](openmpi|mpich|impi|mvapich|slurm)\b", re.IGNORECASE)


def with_forwarding(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The command's environment. We cannot know which launcher a script will call, so it suits them all."""
    result = {**environ, ORIGIN_VARIABLE: origin_of(environ)}
    result[OPEN_MPI_CARRIER] = result[DEEPSPEED_CARRIER] = pack(result)
    if any(os.path.basename(word) in ("deepspeed", "ds", "deepspeed.launcher.runner") for word in command):
        if _NEEDS_NO_CARRIER.search(" ".join(command)):
            del result[DEEPSPEED_CARRIER]  # DeepSpeed would put it on a command line
        elif secrets := _secrets(environ):
            warn(
                f"on several nodes, DeepSpeed puts {' and '.join(secrets)} on command lines and in its log, encoded "
                "but not encrypted. To avoid that, set secrets in the script of its --venv_script instead"
            )
    return result


def _secrets(environ: Mapping[str, str]) -> list[str]:
    def is_secret(name: str, value: str) -> bool:
        return name == variable("notify") or name.endswith("_HEADERS") or bool(re.search(r"://[^/]*@", value))

    return sorted(name for name, value in environ.items() if value and is_forwarded(name) and is_secret(name, value))
