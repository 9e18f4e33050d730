import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import BIN
from tests.support.nodes import cluster
from tests.support.waiting import wait_for

# Like ssh, it runs its words through a shell that has none of the caller's variables. It knows only the test hosts.
SSH = """#!/bin/sh
printf '%s\\n' "$*" >> {folder}/ssh-commands
while case $1 in -[olp]) shift ;; -*) ;; *) false ;; esac; do shift; done
host=$1; shift
case $host in
{hosts}
esac
echo "ssh: $host is no test host" >&2; exit 255
"""


class Site:
    """Two nodes, `near` and `far`, that share a folder."""

    def __init__(self, nodes, folder):
        self.near, self.far = self.nodes = nodes
        self.folder, self.processes = folder, []
        for name in ("bin", "home", "work"):
            (folder / name).mkdir()
        self.env = {
            "PATH": f"{folder}/bin:{BIN}:{os.environ['PATH']}",
            "HOME": f"{folder}/home",
            "TEST_SITE": str(folder),
        }
        fresh = ["env", "-i", *(f"{name}={value}" for name, value in self.env.items())]
        hosts = (f'{node.name}) exec {shlex.join([*fresh, *node.prefix])} bash -c "$*" ;;' for node in nodes)
        (folder / "bin" / "ssh").write_text(SSH.format(folder=shlex.quote(str(folder)), hosts="\n".join(hosts)))
        (folder / "bin" / "ssh").chmod(0o755)

    def probe(self, name, *options):
        """The arguments of a Python that is a rank of the run called `name`."""
        (self.folder / name).mkdir(exist_ok=True)
        return [str(Path(__file__).with_name("probe.py")), *options, str(self.folder / name)]

    def start(self, node, *command, env=None):
        with (self.folder / "log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [*node.prefix, *command], cwd=self.folder / "work", env=self.env | (env or {}), **streams
            )
        self.processes.append(process)
        return process

    def run(self, *command, env=None):
        """On the near node, under `train-exporter run`."""
        return self.start(self.near, sys.executable, "-m", "train_exporter", "run", *command, env=env)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def until(self, condition):
        return wait_for(condition, 120, lambda: self.log)

    def finish(self, *processes):
        for process in processes:
            self.until(lambda process=process: process.poll() is not None)
            assert process.returncode == 0, self.log

    def ranks(self, name, count):
        """What each process of that run saw, in the order of their starts."""

        def all_came():
            assert not any(process.poll() for process in self.processes), self.log
            return len(list((self.folder / name).glob("*.seen"))) >= count

        self.until(all_came)
        seen = [json.loads(path.read_text()) for path in (self.folder / name).glob("*.seen")]
        assert len(seen) == count
        return sorted(seen, key=lambda rank: rank["at"])

    def command_lines(self):
        """Of all that runs on the two nodes now, by process."""
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_SITE") == str(self.folder):
                    found[process] = " ".join(process.cmdline())
        return found

    def close(self):
        while processes := self.command_lines():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def site(tmp_path):
    with cluster("near", "far") as nodes:
        site = Site(nodes, tmp_path)
        yield site
        site.close()
