"""Packs all our environment variables into one, under names that launchers copy to other nodes by themselves.

DeepSpeed forwards every PYTHON* variable and Open MPI every OMPI_* one, even when a script starts them. So we need not
rewrite a command, write a file or touch the user's .deepspeed_env. train_exporter.pth looks for the same two names.
Every Python process of a job imports this module as it starts, so all other imports wait until they are needed.
"""

import os

DEEPSPEED_VARIABLE, OPEN_MPI_VARIABLE = "PYTHON_TRAIN_EXPORTER", "OMPI_TRAIN_EXPORTER"
ORIGIN_VARIABLE = "_TRAIN_EXPORTER_ORIGIN"  # a random id of one `run`, a space, and the scheduler's job name


def is_forwarded(name: str) -> bool:
    return name == "TRAIN_EXPORTER" or name.startswith(("TRAIN_EXPORTER_", "_TRAIN_EXPORTER_", "OTEL_"))


def pack(environ: dict[str, str]) -> str:
    """Uses only letters, digits, - and _, since DeepSpeed hands values to a shell as code and pdsh expands %."""
    from base64 import urlsafe_b64encode

    entries = (os.fsencode(f"{name}={value}") for name, value in environ.items() if is_forwarded(name))
    return urlsafe_b64encode(b"\0".join(entries)).decode().rstrip("=")


def unpack_on_arrival() -> None:
    """Restores the packed variables as Python starts. A variable that is already set keeps its value."""
    if "_TRAIN_EXPORTER_RUN" in os.environ:  # no launcher dropped anything, so the user unset what is missing
        return
    for packed_name in (OPEN_MPI_VARIABLE, DEEPSPEED_VARIABLE):
        if packed := os.environ.pop(packed_name, None):
            from base64 import b64decode

            try:
                entries = b64decode(packed + "=" * (-len(packed) % 4), b"-_", validate=True).split(b"\0")
            except ValueError:
                from train_exporter.system.terminal import warn

                warn(f"{packed_name} is not as `train-exporter run` set it, so the settings in it are ignored")
                continue
            for name, _, value in (os.fsdecode(entry).partition("=") for entry in entries):
                if is_forwarded(name):
                    os.environ.setdefault(name, value)
