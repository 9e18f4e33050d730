"""Small documents that stand for much work, and a way to run a command on them under caps on memory and CPU time."""

import gzip
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

from tests.support.evidence import stub_server

CAP_BYTES, CAP_SECONDS = 1 << 30, 30
HEAD = {"format": 1, "job": "j", "detected_at": 1.0, "kind": "stall", "cause": "user_code", "culprits": [0]}


def capped(*arguments, most_bytes=CAP_BYTES, most_seconds=CAP_SECONDS):
    """Runs the real command. Its `status` is negative if it ran out of CPU time."""
    script = f'ulimit -c 0; ulimit -v {most_bytes >> 10}; ulimit -t {most_seconds}; exec "$@"'
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile("r") as usage:
        command = ["/bin/sh", "-c", script, "sh", sys.executable, "-c", _MEASURED, usage.name, *map(str, arguments)]
        status = subprocess.run(command, stdout=output, stderr=output).returncode
        seconds, kilobytes = map(float, usage.read().split() or ("nan", "nan"))
        output.seek(0)
        text = output.read(1 << 20).decode(errors="replace")
    return SimpleNamespace(status=status, text=text, cpu_seconds=seconds, megabytes=kilobytes / 1024)


# A child's ru_maxrss starts at the size of its parent, so the command reads its own peak from /proc.
_MEASURED = """
import re, sys, time
from train_exporter.cli.main import main
status = main(sys.argv[2:])
with open(sys.argv[1], "w") as usage, open("/proc/self/status") as own:
    print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", own.read())[1], file=usage)
sys.exit(status)
"""


def document(ranks=({"rank": 0},), **snapshot):
    """Both a node's answer and an incident file."""
    content = HEAD | {"snapshot": {"job": "j", "world_size": len(ranks), "ranks": ranks} | snapshot}
    return json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()


def asked(command, answers, *flags, packed=True, **caps):
    """Runs `command` on a node for each answer."""
    headers = {"Content-Encoding": "gzip"} if packed else {}
    bodies = {answer: gzip.compress(answer, 1) if packed else answer for answer in set(answers)}
    with ExitStack() as stack:
        nodes = [stack.enter_context(stub_server(bodies[answer], headers=headers)) for answer in answers]
        return capped(command, *(node.address for node in nodes), *flags, **caps)


def reported(data, *flags, **caps):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return capped("report", file.name, *flags, **caps)


def waiting(rank, group, members, op="all_reduce", **more):
    """A rank that has long waited in the first op of a group."""
    return {
        "rank": rank,
        "progress_age_seconds": 100,
        "groups": [{"name": group, "members": members, "entered": 1}],
        "pending": [{"op": op, "group": group, "position": 1, "age_seconds": 100, "blocking": True}],
        **more,
    }
