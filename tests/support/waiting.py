"""Waiting for conditions, and ports to wait on."""

import socket
import time


def wait_for(condition, seconds=60, what=None):
    """The condition's first true value. `what` may be a function, to describe the failure when it happens."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s for {what() if callable(what) else what or condition}")
        time.sleep(0.1)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
