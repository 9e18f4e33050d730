import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

PRELUDE = """\
import ctypes, fcntl, gc, hashlib, logging, os, queue, select, socket, subprocess, sys, threading, time
libc = ctypes.CDLL(None)
def ready(value=""):
    os.write(int(os.environ["READY"]), f"{value}\\n".encode())
"""


@pytest.fixture
def program(tmp_path):
    """Starts a Python program and returns once it has called `ready(value)`; the value is the process's `said`."""
    children = []

    def start(source, **options):
        script = tmp_path / f"program {len(children)};.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        ours, theirs = os.pipe()
        child = subprocess.Popen(
            [os.environ.get("SUBJECT_PYTHON", sys.executable), script],  # set it to try another Python release
            cwd=tmp_path,
            env=os.environ | {"READY": str(theirs)},
            pass_fds=[theirs],
            start_new_session=True,
            **options,
        )
        children.append(child)
        os.close(theirs)
        with open(ours) as pipe:
            line = pipe.readline()
        assert line, "the program ended before it was ready"
        child.said, child.script = line.strip(), str(script)
        return child

    yield start
    for child in children:
        with child, suppress(ProcessLookupError):
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
