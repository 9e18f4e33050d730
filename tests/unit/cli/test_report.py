import json
import os
import stat
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import evidence
from train_exporter.cli.main import main
from train_exporter.outputs.incidents.file import dump

MINIMAL = """{"format": 1, "job": "llama-ft", "detected_at": 1798177200.5, "resolved_at": null,
 "kind": "stall", "cause": "dataloader", "culprits": [1], "timeout_seconds": 1800,
 "summary": "rank 1 on gpu-7: dataloader in read_sample (data.py:41); ranks 0, 2-7 wait in all_reduce",
 "ranks": [{"rank": 1, "host": "gpu-7", "where": {"function": "read_sample", "file": "data.py", "line": 41}}]}"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "incident.json"


def test_a_saved_incident_is_shown_with_its_evidence_and_its_end(file, capsys):
    incident = evidence.incident()
    file.write_bytes(dump(replace(incident, resolved_at=incident.detected_at + 45, outcome="resumed")))
    assert main(["report", str(file)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == incident.verdict.headline
    assert "  Worker 2 of rank 1: blocked on a lock or queue" in lines
    assert (
        lines[-1] == "Job llama-ft: 8 ranks on 1 host. Detected 2026-12-25 05:40:00 UTC; training resumed 45 s later."
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_only_the_public_fields_opens(file, capsys, encoding):
    file.write_text(MINIMAL, encoding, newline="\r\n")
    assert main(["report", str(file)]) == 0
    assert capsys.readouterr().out.startswith("rank 1 on gpu-7: dataloader in read_sample (data.py:41)")
    assert main(["report", str(file), "--html", f"{file}.html"]) == 0


def test_the_page_is_as_private_as_the_incident_and_never_replaces_it(file, tmp_path, capsys):
    file.write_bytes(evidence.FIXTURE.read_bytes())
    assert main(["report", str(file), "--html", str(tmp_path / "out.html")]) == 0
    assert "read_sample" in (tmp_path / "out.html").read_text()
    assert stat.S_IMODE((tmp_path / "out.html").stat().st_mode) == 0o600
    assert main(["report", str(file), "--html", str(file)]) == 2
    assert file.read_bytes() == evidence.FIXTURE.read_bytes()
    assert main(["report", str(file), "--html", str(tmp_path / "no" / "out.html")]) == 2
    assert "No such file or directory" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["out.html", "link.html"])
def test_a_page_that_replaces_a_readable_file_is_private_too(file, tmp_path, given):
    file.write_text(MINIMAL)
    page = tmp_path / "out.html"
    page.write_text("old")
    page.chmod(0o644)
    (tmp_path / "link.html").symlink_to(page)
    with page.open() as opened_before:
        assert main(["report", str(file), "--html", str(tmp_path / given)]) == 0
        assert opened_before.read() == "old"
    assert "read_sample" in page.read_text()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600


def test_the_page_can_go_to_a_pipe(file):
    file.write_text(MINIMAL)
    command = [sys.executable, "-m", "train_exporter", "report", file, "--html", "/dev/stdout"]
    assert subprocess.check_output(command).startswith(b"<!doctype html>")


def huge(path):
    path.touch()
    os.truncate(path, 1 << 36)


def folder_of_incidents(path):
    path.mkdir()
    (path / "first.json").write_text(MINIMAL)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (lambda path: None, "No such file"),
        (folder_of_incidents, "a folder, not a file\ntrain-exporter: the newest file in it is "),
        (os.mkfifo, "a pipe"),
        (lambda path: path.symlink_to("/dev/zero"), "a device"),
        (huge, "larger than 32 MiB"),
        ("", "it is empty"),
        (MINIMAL[:200], "cut short"),
        ("<html>", "not JSON"),
        (lambda path: path.write_bytes(b"\x80\x02}q\x00."), "not JSON"),
        ("[" * 200_000, "nested too deeply"),
        ('{"name": "package"}', "train-exporter did not write it"),
        ('{"format": 1}', "job is missing"),
        ('{"format": 2}', "format 2, and this release reads format 1: upgrade"),
        (MINIMAL.replace("1798177200.5", "1798177200500"), "must be Unix times in seconds"),
        (MINIMAL.replace("[1]", '"1"'), 'culprits is "1", but must be a list'),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_what_is_no_incident_file_is_refused_with_the_cause(file, capsys, content, problem):
    content(file) if callable(content) else file.write_text(content)
    assert main(["report", str(file)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert str(file) in err
    assert problem in err


def places(value):
    """Each container with one of its keys. Of a list, only the ends."""
    keys = value if isinstance(value, dict) else {0, len(value) - 1} if isinstance(value, list) and value else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


ODD = [None, 0, -1, 1e-300, 10**19, -(10**19), "", evidence.HOSTILE, [], {}]


@settings(derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_an_odd_value_anywhere_is_shown_or_refused_but_never_a_crash(file, capsys, random):
    document = json.loads(evidence.FIXTURE.read_bytes())
    container, key = random.choice(list(places(document)))
    container[key] = random.choice(ODD)
    file.write_text(json.dumps(document))
    assert (main(["report", str(file)]), main(["report", str(file), "--html", f"{file}.html"])) in ((0, 0), (2, 2))
    assert "".join(capsys.readouterr()).replace("\n", "").isprintable()


def test_a_terminal_without_unicode_still_gets_the_report(file):
    file.write_text(MINIMAL.replace("llama-ft", "\u8bad\u7ec3"), "utf-8")
    command = [sys.executable, "-m", "train_exporter", "report", file]
    assert b"Job \\u8bad\\u7ec3" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
