"""GpuMonitor through the real pynvml, on a stub of the driver's library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import nvml_stub
from tests.support.nvml_stub import DRIVER, HANG, NvmlStub, uuid_of
from tests.support.waiting import wait_for
from train_exporter.snapshot import Gpu


class Monitor:
    def __init__(self, stub, hung_after_seconds):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("monitor_process.py"), str(hung_after_seconds)],
            env=os.environ | stub.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, local_rank=0, **choice):
        print(json.dumps({"local_rank": local_rank, **choice}), file=self.process.stdin, flush=True)
        self.last = json.loads(self.process.stdout.readline())
        return self.last["gpu"] and Gpu(**self.last["gpu"])

    def until(self, condition=lambda gpu: gpu.power_watts, **choice):
        return wait_for(lambda: (gpu := self.ask(**choice)) and condition(gpu) and gpu, 30, lambda: self.last)

    def until_up(self, up, **choice):
        wait_for(lambda: [self.ask(**choice)] and self.last["up"] == {"nvml": up}, 30, lambda: self.last)


@pytest.fixture
def stub(tmp_path):
    return NvmlStub(tmp_path)


@pytest.fixture
def watch():
    monitors = []

    def start(stub, hung_after_seconds=60):
        monitors.append(Monitor(stub, hung_after_seconds))
        return monitors[-1]

    yield start
    for monitor in monitors:
        try:
            monitor.process.communicate(timeout=30)
        finally:
            monitor.process.kill()
        assert monitor.process.returncode == 0, "not even a hung call may keep the process from ending"


@pytest.mark.parametrize("old_driver", [False, True])
def test_every_field_is_read_in_base_units(tmp_path, watch, old_driver):
    stub = NvmlStub(tmp_path, old_driver=old_driver)
    stub.set(1, reasons=0x4 | 0x40 | 0x400, corrected=5, rows_correctable=2, rows_uncorrectable=3, rows_pending=1)
    monitor = watch(stub)
    gpu = monitor.until(local_rank=1)
    assert gpu == Gpu(
        uuid_of(1),
        index=1,
        name="Stub GPU",
        sample_age_seconds=gpu.sample_age_seconds,
        utilization_ratio=0.97,
        memory_used_bytes=30 << 30,
        memory_total_bytes=80 << 30,
        sm_clock_hertz=1.755e9,
        max_sm_clock_hertz=1.98e9,
        memory_clock_hertz=2.619e9,
        power_watts=612.5,
        power_limit_watts=700,
        temperature_celsius=66,
        throttle_reasons=["sw_power_cap", "hw_thermal", "unknown"],
        throttle_seconds=gpu.throttle_seconds,
        ecc_errors={"corrected": 5, "uncorrected": 0},
        remapped_rows={"correctable": 2, "uncorrectable": 3, "pending": 1, "failed": 0},
    )
    assert monitor.last["up"] == {"nvml": True}
    assert "nvmlDeviceGetPowerUsage" not in stub.calls(0), "nobody asked for that GPU"


def test_what_a_gpu_does_not_support_is_absent_and_no_error(stub, watch):
    stub.set(0, **dict.fromkeys(set(nvml_stub.HEALTHY) - {"name", "celsius"}))
    stub.fail(0, nvml_stub.NOT_SUPPORTED, "nvmlDeviceRegisterEvents")
    monitor = watch(stub)
    gpu = monitor.until(lambda gpu: gpu.temperature_celsius)
    assert gpu == Gpu(uuid_of(0), 0, "Stub GPU", gpu.sample_age_seconds, temperature_celsius=66)
    assert monitor.last["errors"] == {}


def test_a_machine_without_the_driver_is_quiet(stub, watch):
    stub.fail(DRIVER, nvml_stub.DRIVER_NOT_LOADED)
    monitor = watch(stub)
    monitor.ask()
    wait_for(lambda: stub.calls(DRIVER))
    for local_rank in range(200):
        assert monitor.ask(local_rank) is None
    assert monitor.last == {"gpu": None, "up": {}, "errors": {}, "log": []}


def test_a_broken_driver_is_logged_once_and_tried_again(stub, watch):
    stub.fail(DRIVER, nvml_stub.VERSION_MISMATCH)
    monitor = watch(stub)
    monitor.until_up(False)
    stub.fail(DRIVER, None)
    monitor.until()
    monitor.until_up(True)
    (line,) = monitor.last["log"]
    assert "mismatch" in line


def test_one_failing_call_costs_only_its_own_value(stub, watch):
    stub.fail(0, nvml_stub.UNKNOWN, "nvmlDeviceGetUtilizationRates")
    monitor = watch(stub)
    assert monitor.until().utilization_ratio is None
    monitor.until_up(False)
    assert "nvmlDeviceGetUtilizationRates" in monitor.last["log"][0]


def test_torchs_choice_overrules_the_local_rank(stub, watch):
    monitor = watch(stub)
    assert monitor.until().uuid == uuid_of(0)
    assert monitor.until(uuid=uuid_of(1).removeprefix("GPU-")).uuid == uuid_of(1)


@pytest.mark.parametrize("choice", [{"visible_devices": "MIG-abc-1"}, {"uuid": "abc-1"}])
def test_a_mig_instance_reports_its_whole_gpu(stub, watch, choice):
    stub.set(1, mig_uuid="MIG-abc-1")
    assert watch(stub).until(**choice).uuid == uuid_of(1)


def test_a_gpu_lost_before_the_job_makes_indices_unsafe_but_not_uuids(stub, watch):
    stub.fail(0, nvml_stub.GPU_IS_LOST)
    monitor = watch(stub)
    monitor.until_up(False)
    assert "GPU 0" in monitor.last["log"][0]
    assert monitor.until(uuid=uuid_of(1)).index == 1
    assert monitor.ask(local_rank=0) is None


def test_time_throttled_comes_from_the_drivers_counter_or_else_from_samples(stub, watch):
    stub.set(0, field270=500 * 10**9)
    monitor = watch(stub)
    assert set(monitor.until().throttle_seconds.values()) == {0}
    stub.set(0, field270=507 * 10**9, reasons=nvml_stub.HW_SLOWDOWN)
    seconds = monitor.until(lambda gpu: gpu.throttle_seconds["hw_slowdown"] > 0.1).throttle_seconds
    assert (seconds["hw_thermal"], seconds["sw_power_cap"]) == (7, 0)


def test_an_applications_xids_are_counted_and_only_fatal_ones_are_faults(stub, watch):
    monitor = watch(stub)
    for xid in (13, 31, 43, 13, 63, 94):
        stub.raise_xid(0, xid)
    gpu = monitor.until(lambda gpu: "94" in gpu.xids)
    assert (gpu.xids, gpu.fault) == ({"13": 2, "31": 1, "43": 1, "63": 1, "94": 1}, None)
    stub.raise_xid(0, 79)
    assert monitor.until(lambda gpu: gpu.fault).fault == "Xid 79: fallen off the bus"
    assert monitor.until(local_rank=1).xids == {}


@pytest.mark.parametrize(("counter", "words"), [("uncorrected", "ECC"), ("rows_failed", "remapping")])
def test_memory_errors_are_faults_only_if_they_happen_during_the_job(stub, watch, counter, words):
    stub.set(0, uncorrected=3)
    monitor = watch(stub)
    monitor.until()
    stub.set(0, corrected=9, rows_pending=1)
    assert monitor.until(lambda gpu: gpu.ecc_errors["corrected"] == 9).fault is None
    stub.set(0, **{counter: 4})
    assert words in monitor.until(lambda gpu: gpu.fault).fault


def test_a_lost_gpu_is_a_fault_with_no_stale_readings(stub, watch):
    monitor = watch(stub)
    monitor.until()
    stub.fail(0, nvml_stub.GPU_IS_LOST)
    gpu = monitor.until(lambda gpu: gpu.lost)
    assert gpu.fault.startswith("lost")
    assert (gpu.power_watts, gpu.throttle_reasons) == (None, None)
    assert monitor.until(local_rank=1).fault is None


def test_a_hung_call_shows_as_age_and_holds_up_neither_other_gpus_nor_xids(stub, watch):
    monitor = watch(stub, hung_after_seconds=0.5)
    monitor.until()
    stub.fail(0, HANG, "nvmlDeviceGetPowerUsage")
    monitor.until(lambda gpu: gpu.sample_age_seconds > 0.6)
    assert monitor.last["up"] == {"nvml": False}
    stub.set(1, celsius=90)
    monitor.until(lambda gpu: gpu.temperature_celsius == 90, local_rank=1)
    stub.raise_xid(0, 119)
    assert "Xid 119" in monitor.until(lambda gpu: gpu.fault).fault
    stub.fail(0, None, "nvmlDeviceGetPowerUsage")
    monitor.until_up(True)


def test_a_hung_start_shows_in_health(stub, watch):
    stub.fail(DRIVER, HANG)
    monitor = watch(stub, hung_after_seconds=0.2)
    monitor.until_up(False)
    assert monitor.last["gpu"] is None
    assert "does not answer" in monitor.last["log"][0]
