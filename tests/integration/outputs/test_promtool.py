"""The scrape passes Prometheus' own linter."""

import subprocess

import pytest

from tests.support.generated import everything
from train_exporter.outputs.metrics.exposition import render


@pytest.mark.parametrize("compact", ["off", "on"])
def test_promtool_finds_no_fault(compact):
    body, _ = render(*everything(), compact)
    result = subprocess.run(["promtool", "check", "metrics"], input=body, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
