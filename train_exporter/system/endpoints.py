"""Lets commands find the watchers on this machine, each of which names an abstract socket after its HTTP address."""

import re
from contextlib import suppress

from train_exporter.system import sockets


def announcement(host: str, port: int) -> str:
    """The name of the socket that a watcher holds while it serves on this address."""
    return f"port/{port}/{host[:50]}"


def local_endpoints() -> list[tuple[str, int]]:
    """The host and port at which each of this user's watchers can be reached."""
    found = set()
    with suppress(OSError), open("/proc/net/unix", errors="replace") as table:
        names = re.findall(rf" @{re.escape(sockets.full_name('port'))}/(\d+)/(\S*)$", table.read(), re.MULTILINE)
        for port, host in set(names):
            # Any user can bind any abstract name. Connecting raises OSError unless the socket is our own user's.
            with suppress(OSError), sockets.connect(announcement(host, int(port))):
                found.add(("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, int(port)))
    return sorted(found)
