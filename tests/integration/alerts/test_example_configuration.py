"""Prometheus and Alertmanager accept the example configuration."""

import subprocess

import pytest

from tests.support.monitoring import ALERTS


@pytest.mark.parametrize(
    "command", [["promtool", "check", "config", "prometheus.yml"], ["amtool", "check-config", "alertmanager.yml"]]
)
def test_the_example_configuration_is_valid(command):
    result = subprocess.run(command, cwd=ALERTS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
