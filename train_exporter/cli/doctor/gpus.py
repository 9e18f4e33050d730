"""Checks each GPU with NVML. That happens in a child process, since a call into a hung driver never returns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from train_exporter.cli.doctor.check import CheckResult, PythonFailed, ask_python, ok, problem, warning
from train_exporter.model.throttling import SLOWDOWNS

if TYPE_CHECKING:  # only the child imports NVML's bindings, so that broken ones are reported like a broken driver
    from train_exporter.sources.gpu.nvml import Device

_RESET = "Look for Xid lines in `dmesg`, and have the GPU reset or the node drained"
_RECOVER = "Have that done before a job starts here; the Xid lines in `dmesg` say why"


def gpus(seconds: float = 30.0) -> Iterator[CheckResult]:
    try:
        yield from (CheckResult(*fields) for fields in json.loads(ask_python(["-m", __name__], seconds)))
    except TimeoutError:
        yield problem(f"NVML gave no answer in {seconds:g} s, so the driver is probably hung", _RESET)
    except PythonFailed as error:
        yield problem(f"NVML failed: {error}", "Check `nvidia-smi`; a driver upgrade needs a reboot")


def _survey() -> list[CheckResult]:
    from train_exporter.sources.gpu.nvml import GpuLost, open_devices

    results = []
    for device in open_devices():
        try:
            results.append(_judge(device))
        except GpuLost:
            results.append(problem(f"GPU {device.index} is lost", _RESET))
    return results or [ok("no NVIDIA driver or GPU here, so there will be no GPU metrics")]


def _judge(device: Device) -> CheckResult:
    from train_exporter.sources.gpu.watch import NO_ACTION, RECOVERY_ACTIONS

    if device.identity.uuid is None:
        return problem(f"GPU {device.index} cannot be read: {device.problem}", _RESET)
    gpu = f"GPU {device.index} ({device.identity.name}, {device.identity.uuid})"
    reasons, condition, action = device.throttle_reasons(), device.condition(), device.recovery_action()
    if condition["remapped_rows"].get("failed"):
        return problem(f"{gpu} has failed to remap a memory row", "Drain the node and tell the vendor")
    # A running job may outlive some of these actions, but a new one should not start on such a GPU.
    if action is not None and action != NO_ACTION:
        request = RECOVERY_ACTIONS.get(action, f"action {action}")
        return problem(f"{gpu} needs recovery: the driver asks for {request}", _RECOVER)
    if device.needs_reset:
        return problem(f"{gpu} needs recovery: the driver says that it must be reset", _RECOVER)
    if errors := condition["ecc_errors"].get("uncorrected"):
        return warning(f"{gpu} has had uncorrectable ECC errors since the driver loaded: {errors}", _RESET)
    if condition["remapped_rows"].get("pending"):
        return warning(f"{gpu} has a memory row waiting to be remapped", "Have it reset between jobs")
    if slowdowns := [reason for reason in reasons or () if reason in SLOWDOWNS]:
        return warning(f"{gpu} is slowed by {', '.join(slowdowns)}", "Check its cooling and power supply")
    if device.problem:
        return warning(f"{gpu} answers only in part: {device.problem}", "Check `nvidia-smi -q`")
    return ok(gpu if reasons is not None else f"{gpu}, which reports no throttle reasons")


if __name__ == "__main__":
    print(json.dumps(_survey()))
