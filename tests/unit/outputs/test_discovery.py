import json
import socket
import stat
import subprocess
import sys

from tests.support.evidence import logging_health
from tests.support.waiting import wait_for
from train_exporter.outputs.discovery import DiscoveryEntry

PUBLISHER = """
import sys
from train_exporter.outputs.discovery import DiscoveryEntry
from train_exporter.system.health import Health
DiscoveryEntry(sys.argv[1], Health(print)).publish("other", "127.0.0.1", int(sys.argv[2]), False)
sys.stdin.read()
"""


def entries(folder):
    found = []
    for path in folder.glob("*.json"):
        try:
            found += json.loads(path.read_text())
        except FileNotFoundError:
            continue
    return found


def targets(folder):
    return sorted(target for entry in entries(folder) for target in entry["targets"])


def test_an_entry_is_readable_by_prometheus_moves_and_is_withdrawn(tmp_path):
    entry = DiscoveryEntry(tmp_path / "sd", logging_health())
    entry.publish('a "job"', "", 10520, tls=False)
    assert wait_for(lambda: entries(tmp_path / "sd")) == [
        {"targets": [f"{socket.gethostname()}:10520"], "labels": {"__meta_train_job": 'a "job"'}}
    ]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "sd").iterdir()] == [0o644]
    entry.publish("a", "::1", 10521, tls=True)
    wait_for(lambda: targets(tmp_path / "sd") == ["[::1]:10521"])
    assert entries(tmp_path / "sd")[0]["labels"]["__scheme__"] == "https"
    assert entry.withdraw(60)
    assert not list((tmp_path / "sd").iterdir())


def test_only_entries_of_this_hosts_dead_watchers_are_swept(tmp_path):
    def publisher(port):
        return subprocess.Popen([sys.executable, "-c", PUBLISHER, tmp_path, port], stdin=subprocess.PIPE)

    with publisher("1") as killed, publisher("2"):
        wait_for(lambda: len(targets(tmp_path)) == 2)
        killed.kill()
        killed.wait()
        (tmp_path / f"train-exporter_far_00000000_3_{killed.pid}.json").write_text('[{"targets": ["far:3"]}]')
        entry = DiscoveryEntry(tmp_path, logging_health())
        entry.publish("ours", "127.0.0.1", 4, tls=False)
        wait_for(lambda: "127.0.0.1:4" in targets(tmp_path))
        assert entry.withdraw(60)
        assert targets(tmp_path) == ["127.0.0.1:2", "far:3"]


def test_an_unusable_folder_is_logged(tmp_path):
    (tmp_path / "file").touch()
    health = logging_health()
    entry = DiscoveryEntry(tmp_path / "file", health)
    entry.publish("a", "", 10520, tls=False)
    assert "cannot write to discovery_dir" in wait_for(lambda: health.lines)[0]
    assert entry.withdraw(60)
