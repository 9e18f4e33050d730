"""What goodput, metrics and spans show of a real NCCL job in which one GPU has more to do."""

from statistics import median

import pytest

pytestmark = pytest.mark.nccl

STEPS, USUAL_SECONDS, SLOW_SECONDS = 40, 0.05, 0.2
ONE_SLOW_GPU = f"""
    from gpu_kit import *

    rank = join_nccl()
    step = gpu_trainer()
    for _ in range({STEPS}):
        step({SLOW_SECONDS} if rank == 1 else {USUAL_SECONDS}).item()
    dist.destroy_process_group()
"""


@pytest.fixture
def receiver():
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http", reason="needs the extra otlp-http")
    from tests.integration.outputs.otlp.collector import Collector

    yield (collector := Collector())
    collector.close()


@pytest.fixture
def two_gpus():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("ranks that share a GPU slow each other down")


def test_a_slow_gpu_shows_in_goodput_metrics_and_spans(two_gpus, launch, receiver):
    job = launch(ONE_SLOW_GPU, env=receiver.env | {"OTEL_TRACES_SAMPLER": "always_on"})
    metrics, extra_seconds = job.finish(), SLOW_SECONDS - USUAL_SECONDS

    lost = metrics.value("train_goodput_seconds_total", category="stragglers")
    assert lost == pytest.approx(STEPS * extra_seconds, rel=0.25)
    assert "Find why rank 1 has more work or a slower GPU" in job.log

    work, timed = (metrics.by_rank(f"train_device_{name}_seconds_total") for name in ("compute", "timed"))
    assert work[1] / timed[1] > 2 * work[0] / timed[0]

    def typical(name, rank, attribute):
        """Most steps have it, though the first and the last few may not."""
        values = [
            span.attributes[attribute] for span in receiver.spans(name, rank=rank) if attribute in span.attributes
        ]
        assert len(values) >= STEPS * 3 / 4, (name, attribute)
        return median(values)

    near = {"abs": SLOW_SECONDS / 10}
    assert typical("rank 0", 0, "device_compute_seconds") == pytest.approx(USUAL_SECONDS, **near)
    assert typical("rank 1", 1, "device_compute_seconds") == pytest.approx(SLOW_SECONDS, **near)
    for name, attribute in (("rank {}", "device_wait_seconds"), ("all_reduce", "device_seconds")):
        waits = [typical(name.format(rank), rank, attribute) for rank in (0, 1)]
        assert waits == pytest.approx([extra_seconds, 0], **near)
    assert [len(receiver.spans("all_reduce", rank=0, step=step)) for step in range(5, STEPS)] == [1] * (STEPS - 5)
