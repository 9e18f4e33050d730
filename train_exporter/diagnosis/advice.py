"""The next step for each cause. The runbooks say more."""

from __future__ import annotations

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.where import awaited_worker, worker_frame
from train_exporter.model.snapshot import Rank

_BY_CAUSE = {
    "dead": "Look in the kernel's log on that host (dmesg) for an OOM kill or a crash, then restart the job.",
    "exited_early": "Fix that rank's error or early exit; the other ranks' errors only follow from it.",
    "frozen": "Run `py-spy dump --native` on that process to see which native call does not return.",
    "gpu": "Check that GPU with `nvidia-smi -q`, and move the job off its node.",
    "dataloader": "Look at what that line waits for: storage, a lock held across a fork, or a request with no timeout.",
    "checkpoint": "Check that the checkpoint's storage is reachable and has room.",
    "user_code": "Look at what that line waits for, and give the wait a timeout.",
    "rendezvous": "Check that all ranks start, use one MASTER_ADDR and MASTER_PORT, and can reach that address.",
    "collective_mismatch": "Make all ranks call the same ops in the same order: look for rank-only branches and "
    "uneven batch counts.",
    "collective_stuck": "Check the network between those hosts and their GPUs; NCCL_DEBUG=INFO shows the links used.",
    "cpu_affinity": "Allow more cores (taskset, --cpus-per-task, the CPU limit), or stop the library that pins them.",
    "straggler": "Move that work off the step, or make every rank do it in the same step.",
    "unknown": "Run `train-exporter diagnose` with all of the job's hosts, and compare the ranks' stacks.",
}

WITHIN_ONE_HOST = "Check that host's GPUs and the links between them (dmesg, nvidia-smi nvlink -s), and its /dev/shm."
SLOW_DEVICE = "Compare that GPU's clocks with its peers' (nvidia-smi -q -d CLOCK), and that rank's batch sizes."
_ENDLESS_KERNEL = (
    "Look for an Xid in dmesg. To find the kernel's line, run again with CUDA_LAUNCH_BLOCKING=1, or attach cuda-gdb."
)


def advice_for(finding: Finding, culprit: Rank | None, working: bool) -> str:
    if finding.advice:
        return finding.advice
    if finding.cause == "gpu" and finding.kind != "slow" and not (culprit and culprit.gpu_failed):
        return _ENDLESS_KERNEL
    if working:
        return (
            "It is still working, so this may be preprocessing or a loop. If it is meant, wrap it in "
            '`with train_exporter.phase("prepare", limit_seconds=...)`.'
        )
    if finding.kind == "near_timeout":
        return "Pass a longer timeout= where that group is made (new_group does not inherit one), or share the work."
    if finding.kind == "slow" and finding.cause == "dataloader":
        return "Check that rank's data and storage, or raise num_workers."
    if culprit is not None and culprit.suspended:
        return "Find what stopped it (a debugger, job control), and resume it with `kill -CONT`."
    awaited = awaited_worker(culprit) if culprit and finding.cause == "dataloader" else None
    if awaited and awaited[1].threads and not worker_frame(awaited[1], libraries=True):
        return (
            "The batch was probably lost on its way: check for a full /dev/shm, and for the worker's error in the log."
        )
    return _BY_CAUSE[finding.cause]
