"""The exported loss, norm and tokens against each framework's own. docs/frameworks.md gives the factors."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
ACCUMULATION = 2  # as in programs/language.py
SLOW = pytest.mark.slow, pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("name", "ranks", "factor"),
    [
        ("trainer", 0, ACCUMULATION),
        pytest.param("lightning", 0, ACCUMULATION, marks=SLOW),
        pytest.param("deepspeed", 1, 1, marks=SLOW),
    ],
)
def test_the_numbers_are_the_frameworks_own(launch, name, ranks, factor):
    job = launch(PROGRAMS / f"numbers_of_{name}.py", ranks=ranks, env={"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"})
    assert job.wait(800) == 0, job.log
    metrics, own = job.finish(), job.report("own")
    assert metrics.value("train_loss") * factor == pytest.approx(own["loss"], rel=1e-4)
    assert metrics.value("train_grad_norm") == pytest.approx(own["grad_norm"], rel=1e-4)
    assert metrics.value("train_tokens_total") == own["tokens"]
    assert metrics.value("train_steps_skipped_total") == own.get("skipped")
    assert not metrics.value("train_exporter_probe_errors_total"), job.log
