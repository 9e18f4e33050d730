"""`doctor` tries a job on NCCL, and says what it saw."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.waiting import free_port
from train_exporter.cli.doctor.trial import trial

pytestmark = pytest.mark.nccl


def levels_and_texts(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return [(finding.level, finding.text) for finding in trial("nccl", 120)]


def test_all_is_seen_on_both_backends_and_no_file_is_left(tmp_path):
    # The job's own variables must not take the trial off loopback.
    variables = {"TRAIN_EXPORTER_LISTEN": f"127.0.0.1:{free_port()}", "NCCL_SOCKET_IFNAME": "absent0"}
    variables |= {"GLOO_SOCKET_IFNAME": "absent0", "NCCL_DEBUG": "INFO"}
    command = [sys.executable, "-m", "train_exporter", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    lines = re.findall(r"^(\w+) +torch +(.*)", done.stdout, re.MULTILINE)
    assert {level for level, _ in lines} == {"ok"}, done.stdout + done.stderr
    for words in ("backend `gloo`", "backend `nccl", "nccl: read the group's timeout", "marks", "GPU's clock"):
        assert any(words in text for _, text in lines), done.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_backend_that_cannot_be_read_is_a_warning(monkeypatch):
    findings = levels_and_texts(monkeypatch, TORCH_NCCL_BLOCKING_WAIT="1", TRAIN_EXPORTER_DEVICE_TIMING="off")
    ((level, text),) = [(level, text) for level, text in findings if "backend `nccl" in text]
    assert (level, "cannot see when collectives complete" in text) == ("warning", True)
    assert "device_timing is off" in findings[-1][1]


def test_without_a_gpu_it_says_that_nccl_was_not_tried(monkeypatch):
    ((level, text),) = levels_and_texts(monkeypatch, CUDA_VISIBLE_DEVICES="")
    assert (level, text.startswith("NCCL was not tried")) == ("warning", True)
