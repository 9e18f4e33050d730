"""The sdist, and the wheel that is built from it, installed outside the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_an_installed_wheel_attaches_and_carries_rules_and_dashboards(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    installed = run("env/bin/pip", "install", *tmp_path.glob("dist/*.whl")).rpartition("Successfully installed")[2]
    assert "torch" not in installed
    # The user's torch is borrowed from our own environment, whose path files do not count there.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert run("env/bin/python", "-c", "import train_exporter; print(train_exporter.__file__)").startswith(str(site))

    assert "is waiting for its DataLoader" in run("env/bin/train-exporter", "demo")
    for pattern in ("alerts/*.yml", "grafana/dashboards/*.json"):
        shipped = {file.name: file.read_text() for file in (tmp_path / "env/share/train-exporter").glob(pattern)}
        assert shipped == {file.name: file.read_text() for file in ROOT.glob(pattern)} != {}
