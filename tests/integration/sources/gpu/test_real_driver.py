"""Run with `pytest -m gpu` on a machine with an NVIDIA GPU and a CUDA build of torch."""

import json
import os
import subprocess
import sys
import threading

import pytest

from tests.support.waiting import wait_for
from train_exporter.sources.gpu.choice import GpuChoice
from train_exporter.sources.gpu.monitor import GpuMonitor
from train_exporter.sources.process.processes import ProcessReader
from train_exporter.sources.stacks.dumps import dump
from train_exporter.system.health import Health

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    return torch


@pytest.fixture
def sample():
    health = Health(print)
    monitor = GpuMonitor(health, period_seconds=0.2)
    monitor.start()
    yield lambda choice, condition=lambda gpu: gpu.memory_total_bytes: wait_for(
        lambda: (gpu := monitor.for_rank(choice)) and condition(gpu) and gpu
    )
    monitor.stop()
    assert health.errors == {}


def chosen(torch, device=0):
    return GpuChoice(uuid=str(torch.cuda.get_device_properties(device).uuid))


def test_readings_agree_with_nvidia_smi(torch, sample):
    gpu = sample(chosen(torch))
    query = [
        "nvidia-smi",
        "-i",
        gpu.uuid,
        "--query-gpu=name,memory.total,clocks.max.sm",
        "--format=csv,noheader,nounits",
    ]
    name, mebibytes, megahertz = subprocess.check_output(query, text=True).strip().split(", ")
    assert (gpu.name, gpu.max_sm_clock_hertz, gpu.fault) == (name, int(megahertz) * 1e6, None)
    assert gpu.memory_total_bytes / 2**20 == pytest.approx(int(mebibytes), abs=1)
    assert gpu.throttle_reasons is not None


def test_the_guess_from_the_environment_is_the_gpu_that_torch_picks(torch, sample):
    variables = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    for device in range(torch.cuda.device_count()):
        assert sample(GpuChoice(None, *variables, device)).uuid == sample(chosen(torch, device)).uuid


def test_load_shows_as_utilisation(torch, sample):
    matrix, done = torch.randn(4096, 4096, device="cuda"), threading.Event()

    def multiply():
        while not done.is_set():
            (matrix @ matrix).sum().item()

    thread = threading.Thread(target=multiply)
    thread.start()
    try:
        gpu = sample(chosen(torch), lambda gpu: (gpu.utilization_ratio or 0) > 0.5)
    finally:
        done.set()
        thread.join()
    assert "gpu_idle" not in gpu.throttle_reasons


def test_waiting_for_a_kernel_is_neither_work_nor_a_wait_for_something_else(torch):
    script = "import torch; torch.cuda._sleep(10**12); print(1, flush=True); torch.cuda.synchronize()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            assert json.loads(child.stdout.readline()) == 1
            reader = ProcessReader(window_seconds=2)
            start = reader.read(child.pid).cpu_seconds
            wait_for(lambda: reader.read(child.pid).cpu_seconds > start + 5)
            assert not reader.read(child.pid).working
            assert dump(child.pid)[0][0].blocked_on in (None, "futex", "poll")
        finally:
            child.kill()
