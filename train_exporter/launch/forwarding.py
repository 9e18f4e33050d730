"""Gets our variables past launchers that drop unknown ones on their way to other nodes."""

import os
import re
from collections.abc import Mapping, Sequence

from train_exporter.launch import packed_variables as packed
from train_exporter.launch.job_names import origin_of
from train_exporter.settings import variable
from train_exporter.system.terminal import warn

# With these launchers, DeepSpeed gets our variables to the other nodes without PYTHON_TRAIN_EXPORTER.
_FORWARDS_EVERYTHING = re.compile(r" --launcher[= ](openmpi|mpich|impi|mvapich|slurm)\b", re.IGNORECASE)


def with_forwarding(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment to run `command` in. A script may call any launcher, so our variables are packed for all."""
    result = {**environ, packed.ORIGIN_VARIABLE: origin_of(environ)}
    result[packed.OPEN_MPI_VARIABLE] = result[packed.DEEPSPEED_VARIABLE] = packed.pack(result)
    if any(os.path.basename(word) in ("deepspeed", "ds", "deepspeed.launcher.runner") for word in command):
        if _FORWARDS_EVERYTHING.search(" ".join(command)):
            del result[packed.DEEPSPEED_VARIABLE]  # DeepSpeed would put it on a command line
        elif secrets := sorted(name for name, value in environ.items() if _is_forwarded_secret(name, value)):
            warn(
                f"on several nodes, DeepSpeed puts {' and '.join(secrets)} on command lines and in its log, encoded "
                "but not encrypted. To avoid that, set secrets in the script of its --venv_script instead"
            )
    return result


def _is_forwarded_secret(name: str, value: str) -> bool:
    secret = name == variable("notify") or name.endswith("_HEADERS") or re.search(r"://[^/]*@", value)
    return bool(value and secret) and packed.is_forwarded(name)
