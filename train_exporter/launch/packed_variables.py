"""Our variables packed into one, under the names that launchers take to other nodes unasked.

DeepSpeed forwards every PYTHON* variable and Open MPI every OMPI_* one, also from inside a script. So no command is
rewritten, no file is written, and the user's .deepspeed_env is left alone. train_exporter.pth knows these names too.
"""

from __future__ import annotations

import os

DEEPSPEED_CARRIER, OPEN_MPI_CARRIER = "PYTHON_TRAIN_EXPORTER", "OMPI_TRAIN_EXPORTER"
ORIGIN_VARIABLE = "_TRAIN_EXPORTER_ORIGIN"  # a token of one `run`, then its scheduler's name for the job


def is_forwarded(name: str) -> bool:
    return name == "TRAIN_EXPORTER" or name.startswith(("TRAIN_EXPORTER_", "_TRAIN_EXPORTER_", "OTEL_"))


def pack(environ: dict[str, str]) -> str:
    """Letters, digits, - and _ only: DeepSpeed hands values to a shell as code, and pdsh expands % in them."""
    from base64 import urlsafe_b64encode

    entries = (os.fsencode(f"{name}={value}") for name, value in environ.items() if is_forwarded(name))
    return urlsafe_b64encode(b"\0".join(entries)).decode().rstrip("=")


def unpack_on_arrival() -> None:
    """Runs as Python starts. A variable that is set already stays, as it would if `run` had passed it down."""
    if "_TRAIN_EXPORTER_RUN" in os.environ:  # nothing was dropped, and what is missing was unset on purpose
        return
    for carrier in (OPEN_MPI_CARRIER, DEEPSPEED_CARRIER):
        if parcel := os.environ.pop(carrier, None):
            from base64 import b64decode

            try:
                entries = b64decode(parcel + "=" * (-len(parcel) % 4), b"-_", validate=True).split(b"\0")
            except ValueError:
                from train_exporter.system.terminal import warn

                warn(f"{carrier} is not as `train-exporter run` set it, so the settings in it are ignored")
                continue
            for name, _, value in (os.fsdecode(entry).partition("=") for entry in entries):
                if is_forwarded(name):
                    os.environ.setdefault(name, value)
