"""Waiting for conditions, and ports to wait on."""

import os
import random
import socket
import time
from contextlib import ExitStack

# Below the kernel's own range, so that no outgoing connection takes a port between our look and its use. Each
# pytest worker has a block of its own.
_FIRST_PORT = 12000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 10)
_ports = iter(())


def wait_for(condition, seconds=60, what=None):
    """The condition's first true value. `what` may be a function, to describe the failure when it happens."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s for {what() if callable(what) else what or condition}")
        time.sleep(0.1)
    return result


def free_port(count=1):
    """The first of `count` free ports in a row, at most four."""
    global _ports
    while True:
        if (port := next(_ports, None)) is None:
            _ports = iter(random.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 2000, 4), 500))
            continue
        try:
            with ExitStack() as probes:
                for offset in range(count):
                    probes.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
        except OSError:
            continue
        return port
