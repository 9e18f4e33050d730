"""Throttled and broken GPUs."""

import pytest

from tests.integration.alerts.stories import A, B, each, moving, swap, tell, watcher, with_gpu
from tests.support.samples import ended, waiting

UUID = B[1].gpu.uuid


def throttled(reason, share):
    return lambda now: moving() | {"b": watcher(swap(B, with_gpu(B[1], throttle_seconds={reason: 500 + share * now})))}


@pytest.mark.parametrize("reason", ["hw_slowdown", "sw_thermal", "hw_thermal", "hw_power_brake"])
def test_a_lasting_slowdown_warns_and_names_the_rank(tmp_path, reason):
    text = f"rank 5 on gpu-8: {reason} on {UUID} for 80% of the time. Job llama-ft runs at the pace of its slowest GPU."
    firing, says = {"TrainingGpuThrottled": (345, None)}, [("TrainingGpuThrottled", 345, text)]
    tell(tmp_path, throttled(reason, 0.8), 360, firing, says)


@pytest.mark.parametrize(("reason", "share"), [("sw_power_cap", 1.0), ("gpu_idle", 1.0), ("sw_thermal", 0.05)])
def test_the_power_cap_idling_and_a_little_heat_are_quiet(tmp_path, reason, share):
    tell(tmp_path, throttled(reason, share), 900)


def test_a_fault_that_kills_the_job_pages_although_its_watcher_is_gone(tmp_path):
    def story(now):
        if now != 75:
            return moving() if now < 75 else {}
        far = swap(each(ended, B, "cancelled"), ended(with_gpu(B[1], fault="Xid 79"), "failed"))
        return {"a": watcher(each(ended, A, "cancelled")), "b": watcher(far, "dead", "gpu", [5])}

    text = f"rank 5 on gpu-8: Xid 79 on {UUID}. Job llama-ft must not be restarted on that hardware."
    firing = {"TrainingGpuFault": (315, 390), "TrainingJobDown": (375, None)}
    tell(tmp_path, story, 420, firing, [("TrainingGpuFault", 315, text)])


def test_a_fault_that_stalls_the_job_fires_only_while_the_stall_can_inhibit_it(tmp_path):
    def story(now):
        if not 60 < now <= 660:
            return moving() if now <= 60 else {}
        far = each(waiting, swap(B, with_gpu(B[1], lost=True)), now - 60)
        return {"a": watcher(each(waiting, A, now - 60)), "b": watcher(far, "stall", "gpu", [5])}

    tell(tmp_path, story, 1020, {"TrainingStalled": (195, 795), "TrainingGpuFault": (315, 735)})


def test_corrected_errors_and_harmless_xids_are_quiet(tmp_path):
    def story(now):
        return moving() | {"b": watcher(swap(B, with_gpu(B[1], xids={"13": now}, ecc_errors={"corrected": now})))}

    tell(tmp_path, story, 600)
