"""Careful reading and writing of small files in folders that others use too."""

import errno
import os
import re
import stat
from contextlib import suppress
from pathlib import Path


def slug(text: str, longest: int = 48) -> str:
    """Turns any text into letters, digits and dashes that are safe in a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:longest].strip("-") or "unnamed"


def write_atomically(path: Path, data: bytes, mode: int) -> None:
    """Readers see the old content or the new. The temporary file has another suffix, so their globs skip it."""
    temporary = path.with_name(f".{slug(path.stem)}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # some network and FUSE mounts have no modes
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            try:
                os.fsync(file.fileno())  # a node that hangs is often reset soon after
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                    raise
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise


def read_regular(path: str | Path, most_bytes: int) -> bytes:
    """Reads a file that the user named. A pipe, device or oversized file raises OSError, so the read cannot hang."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            kind = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe"}.get(stat.S_IFMT(mode), "a device")
            raise OSError(errno.EINVAL, f"it is {kind}, not a file")
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(most_bytes + 1)
    finally:
        os.close(descriptor)
    if len(data) > most_bytes:
        limit = f"{most_bytes >> 20} MiB" if most_bytes >> 20 else f"{most_bytes} bytes"
        raise OSError(errno.EFBIG, f"it is larger than {limit}")
    return data
