import json
import os
import stat
import threading
from dataclasses import replace

from tests.support import evidence
from tests.support.waiting import wait_for
from train_exporter.model.snapshot import Failure
from train_exporter.outputs.incidents import file
from train_exporter.outputs.incidents.file import MOST_BYTES, MOST_FILES, IncidentStore
from train_exporter.outputs.incidents.reading import load


def saved(folder, *incidents):
    store = IncidentStore(folder, evidence.logging_health())
    for incident in incidents:
        store.save(incident)
        assert store.flush(60)
    return store


def test_the_file_is_private_has_the_public_fields_and_reads_back(tmp_path):
    incident = evidence.incident()
    path = saved(tmp_path / "new" / "folder", incident).path_for(incident)
    assert list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert load(path) == incident
    document = json.loads(path.read_text())
    del document["verdict"], document["snapshot"]
    assert document == {
        "format": 1,
        "job": "llama-ft",
        "detected_at": 1798177200.5,
        "resolved_at": None,
        "kind": "stall",
        "cause": "dataloader",
        "culprits": [1],
        "timeout_seconds": 1800,
        "summary": incident.verdict.summary,
        "ranks": [{"rank": 1, "host": "gpu-7", "where": {"function": "read_sample", "file": "data.py", "line": 41}}],
        "outcome": None,
    }


def test_the_end_of_an_incident_rewrites_its_file(tmp_path):
    incident = evidence.incident()
    ended = replace(incident, resolved_at=incident.detected_at + 60, outcome="resumed")
    saved(tmp_path, incident, ended)
    assert [load(path) for path in tmp_path.iterdir()] == [ended]


def test_any_job_name_gives_its_own_file_inside_the_folder(tmp_path):
    names = ["../../escape", "a/b", "a b", "-rf", ".", "\u8bad\u7ec3" * 100, "\u5b66" * 200, "\udcff\0"]
    saved(tmp_path, *(evidence.incident(world_size=2, job=name) for name in names))
    assert sorted(load(path).snapshot.job for path in tmp_path.glob("[A-Za-z0-9]*.json")) == sorted(names)


def test_pruning_keeps_the_first_the_newest_and_everything_that_is_not_ours(tmp_path):
    incident = evidence.incident(job="a/b")
    incident = replace(incident, snapshot=replace(incident.snapshot, ranks=()))
    other_job = replace(incident, detected_at=1.0, snapshot=replace(incident.snapshot, job="a b"))
    (tmp_path / "notes.json").write_text("mine")
    series = [replace(incident, detected_at=1000.0 + second) for second in range(MOST_FILES + 5)]
    store = saved(tmp_path, other_job, *series)
    kept = [other_job, series[0], *series[1 - MOST_FILES :]]
    assert set(tmp_path.iterdir()) == {tmp_path / "notes.json", *map(store.path_for, kept)}


def test_a_large_incident_is_cut_down_to_size_and_keeps_the_culprits_evidence(tmp_path):
    incident = evidence.incident(world_size=300)
    ranks = tuple(
        replace(rank, failure=Failure("E", "x" * 50_000)) if rank.rank > 100 else rank
        for rank in incident.snapshot.ranks
    )
    incident = replace(incident, snapshot=replace(incident.snapshot, ranks=ranks))
    path = saved(tmp_path, incident).path_for(incident)
    assert path.stat().st_size <= MOST_BYTES
    assert load(path).snapshot.ranks[1] == ranks[1]
    assert load(path).verdict == incident.verdict


def test_an_unusable_folder_is_logged_once_and_retried(tmp_path):
    obstacle, health, incident = tmp_path / "incidents", evidence.logging_health(), evidence.incident()
    obstacle.write_text("a file where the folder should be")
    store = IncidentStore(obstacle, health)
    store.save(incident)
    wait_for(lambda: health.errors.get("incidents", 0) >= 2)
    assert not store.flush(0.05)
    assert len(health.lines) == 1
    assert f"cannot save the incident in {obstacle}" in health.lines[0]
    obstacle.unlink()
    wait_for(lambda: health.up["incidents"])
    assert load(store.path_for(incident)) == incident


def test_a_hung_mount_holds_up_no_caller(tmp_path, monkeypatch):
    hung, released = threading.Event(), threading.Event()

    def hang(_):
        hung.set()
        released.wait(60)

    monkeypatch.setattr(file.os, "fsync", hang)
    store, incident = IncidentStore(tmp_path, evidence.logging_health()), evidence.incident()
    store.save(incident)
    assert hung.wait(60)
    store.save(replace(incident, resolved_at=1798177300.0))
    assert not store.flush(0.05)
    assert not list(tmp_path.glob("*.json"))
    released.set()
    assert store.flush(60)
    assert load(store.path_for(incident)).resolved_at == 1798177300.0
    assert len(os.listdir(tmp_path)) == 1
