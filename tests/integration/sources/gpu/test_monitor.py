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
from train_exporter.model.snapshot import Gpu

# The values of field 230.
NO_ACTION, RESET, REBOOT, DRAIN_P2P, DRAIN_AND_RESET, RECOVER_IMEX, BUS_RESET, SYSTEM_REBOOT = range(8)


class Monitor:
    def __init__(self, stub, *seconds):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("monitor_process.py"), *map(str, seconds)],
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

    def after_next_condition(self, stub):
        """GPU 0, once the seldom-read values have been read twice more, so that earlier changes have been seen."""
        for _ in range(2):
            marker = self.until().ecc_errors["corrected"] + 1
            stub.set(0, corrected=marker)
            gpu = self.until(lambda gpu, marker=marker: gpu.ecc_errors["corrected"] == marker)
        return gpu

    def until_up(self, up, **choice):
        wait_for(lambda: [self.ask(**choice)] and self.last["up"] == {"nvml": up}, 30, lambda: self.last)


@pytest.fixture
def stub(tmp_path):
    return NvmlStub(tmp_path)


@pytest.fixture
def watch():
    monitors = []

    def start(stub, hung_after_seconds=60, period_seconds=0.03):
        monitors.append(Monitor(stub, hung_after_seconds, period_seconds))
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


@pytest.mark.parametrize(
    ("version", "seconds"),
    [
        ("12.570.172.08", [0, 0, 0]),
        ("12.575.51.03", [251, 252, 253]),
        ("13.580.65.06", [251, 252, 253]),
        ("13.580.76.05", [0, 0, 0]),
        ("13.580.82.07", [269, 270, 271]),
        ("13.580.126.09", [269, 270, 271]),
        ("13.590.44", [269, 270, 271]),
        ("a.b.c", [0, 0, 0]),
        (None, [0, 0, 0]),
    ],
)
def test_only_fields_that_mean_time_throttled_in_this_driver_are_read(stub, watch, version, seconds):
    fields = (74, 251, 252, 253, 269, 270, 271)
    stub.set(DRIVER, version=version)
    stub.set(0, **{f"field{field}": 0 for field in fields})
    monitor = watch(stub)
    monitor.until()
    stub.set(0, **{f"field{field}": field * 10**9 for field in fields})
    monitor.until(lambda gpu: gpu.throttle_seconds["sw_power_cap"] == 74)
    stub.set(0, celsius=70)
    throttled = monitor.until(lambda gpu: gpu.temperature_celsius == 70).throttle_seconds
    assert [throttled[reason] for reason in ("sw_thermal", "hw_thermal", "hw_power_brake")] == seconds


def test_xids_that_call_for_a_reset_are_faults_even_if_the_driver_names_no_action(tmp_path, watch):
    xids = (46, 109, 110, 136, 143, 151, 155, 156, 158)
    stub = NvmlStub(tmp_path, gpus=len(xids))
    monitor = watch(stub, period_seconds=0.3)
    for index, xid in enumerate(xids):
        stub.raise_xid(index, xid)
        assert monitor.until(lambda gpu: gpu.fault, local_rank=index).fault.startswith(f"Xid {xid}: ")


@pytest.mark.parametrize(
    ("before", "xids", "after", "fault"),
    [
        (None, [74, 145, 154], None, None),
        (NO_ACTION, [74, 145], NO_ACTION, None),
        (NO_ACTION, [74], RESET, "Xid 74: NVLink error; the driver asks for a GPU reset"),
        (
            NO_ACTION,
            [149],
            DRAIN_AND_RESET,
            "Xid 149: NVLink error; the driver asks for a GPU reset once work has drained",
        ),
        (NO_ACTION, [79, 154], REBOOT, "Xid 79: fallen off the bus; the driver asks for a node reboot"),
        (NO_ACTION, [], RESET, "the driver asks for a GPU reset"),
        (NO_ACTION, [], BUS_RESET, "the driver asks for a bus reset"),
        (NO_ACTION, [], SYSTEM_REBOOT, "the driver asks for a system reboot"),
        (NO_ACTION, [154], DRAIN_P2P, "the driver asks for a stop to peer-to-peer traffic"),
        (NO_ACTION, [63, 154], DRAIN_AND_RESET, None),
        (NO_ACTION, [145], RECOVER_IMEX, None),
        (NO_ACTION, [145], 99, None),
        (DRAIN_AND_RESET, [145], DRAIN_AND_RESET, None),
        (DRAIN_P2P, [], DRAIN_P2P, None),
        (RESET, [], RESET, "the driver asks for a GPU reset"),
        (RESET, [], NO_ACTION, "the driver asks for a GPU reset"),
    ],
)
def test_the_drivers_recovery_action_decides_and_is_named(stub, watch, before, xids, after, fault):
    stub.set(0, field230=before)
    monitor = watch(stub)
    monitor.until()
    for xid in xids:
        stub.raise_xid(0, xid)
    monitor.until(lambda gpu: len(gpu.xids) == len(xids))
    stub.set(0, field230=after)
    assert monitor.after_next_condition(stub).fault == fault
    assert monitor.last["errors"] == {}


def test_the_driver_is_asked_at_once_after_an_xid(stub, watch):
    stub.set(0, field230=NO_ACTION)
    monitor = watch(stub, period_seconds=600)
    monitor.until()
    stub.set(0, field230=RESET)
    stub.raise_xid(0, 154)
    assert monitor.until(lambda gpu: gpu.fault).fault == "the driver asks for a GPU reset"


def test_a_reboot_of_the_node_is_blamed_only_on_the_gpu_that_failed_if_that_is_known(stub, watch):
    for index in (0, 1):
        stub.set(index, field230=REBOOT)
    monitor = watch(stub)
    assert [monitor.until(local_rank=rank).fault for rank in (0, 1)] == ["the driver asks for a node reboot"] * 2
    stub.raise_xid(1, 79)
    monitor.until(lambda gpu: "Xid 79" in gpu.fault, local_rank=1)
    assert monitor.ask(local_rank=0).fault is None


@pytest.mark.parametrize(
    "call",
    ["nvmlDeviceGetName", "nvmlDeviceGetRemappedRows", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2", "field230"],
)
def test_reset_required_from_any_call_is_a_fault_and_no_failure_of_the_collector(tmp_path, watch, call):
    stub = NvmlStub(tmp_path, gpus=1)  # among several GPUs, one without a name makes CUDA's order unknown
    stub.fail(0, nvml_stub.RESET_REQUIRED, call)
    monitor = watch(stub)
    assert "until it is reset" in monitor.until(lambda gpu: gpu.fault and gpu.power_watts).fault
    monitor.after_next_condition(stub)
    assert (monitor.last["up"], monitor.last["log"]) == ({"nvml": True}, [])


def test_a_gpu_that_answers_only_reset_required_has_a_fault_and_no_stale_readings(stub, watch):
    monitor = watch(stub)
    monitor.until()
    stub.fail(0, nvml_stub.RESET_REQUIRED)
    gpu = monitor.until(lambda gpu: gpu.fault and gpu.throttle_reasons is None)
    assert (gpu.lost, gpu.power_watts, monitor.last["log"]) == (False, None, [])
    assert monitor.until(local_rank=1).fault is None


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
