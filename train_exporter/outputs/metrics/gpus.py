"""The GPU that each rank uses, as NVML last reported it. The `gpu` label is its UUID."""

from collections.abc import Callable, Mapping

from train_exporter.model.snapshot import Gpu, Rank
from train_exporter.model.throttling import SLOWDOWNS, THROTTLE_REASONS
from train_exporter.outputs.metrics.model import Metric, Rows, Type, View, rank_rows

FRESH_SECONDS = 60.0  # NVML can hang, and an old reading must not pass for the present
_RARE_REASONS = ("applications_clocks", "sync_boost", "display_clocks", "unknown")


def _fresh(rank: Rank) -> Gpu | None:
    return rank.gpu if rank.gpu and rank.gpu.sample_age_seconds <= FRESH_SECONDS else None


def _gauge(name: str, help: str, read: Callable[[Gpu], float | None]) -> Metric:
    def rows(rank: Rank, _: View) -> Rows:
        if gpu := _fresh(rank):
            yield (gpu.uuid,), read(gpu)

    return Metric(name, "gauge", help, ("gpu",), of_rank=rows)


def _events(name: str, type: Type, help: str, label: str, read: Callable[[Gpu], Mapping[str, int]]) -> Metric:
    def rows(rank: Rank, _: View) -> Rows:
        if gpu := rank.gpu:
            yield from (((gpu.uuid, key), count) for key, count in read(gpu).items() if count)

    return Metric(name, type, f"{help} Only those above zero.", ("gpu", label), of_rank=rows)


@rank_rows("train_gpu_info", "gauge", "Fixed facts about the rank's GPU.", "gpu", "index", "model")
def info(rank: Rank, _: View) -> Rows:
    if gpu := rank.gpu:
        yield (gpu.uuid, gpu.index, gpu.name), 1


@rank_rows(
    "train_gpu_throttle_active",
    "gauge",
    f"1 while a reason holds the clocks down, else 0. Reasons: {', '.join(THROTTLE_REASONS)}. To save series, "
    f"these are absent and not 0: {', '.join(_RARE_REASONS)}.",
    "gpu",
    "reason",
)
def throttle_active(rank: Rank, _: View) -> Rows:
    if (gpu := _fresh(rank)) and gpu.throttle_reasons is not None:
        shown = (reason for reason in THROTTLE_REASONS if reason in gpu.throttle_reasons or reason not in _RARE_REASONS)
        yield from (((gpu.uuid, reason), reason in gpu.throttle_reasons) for reason in shown)


@rank_rows(
    "train_gpu_throttle_seconds_total",
    "counter",
    "Time for which a reason held the clocks down, once it has. Compact mode keeps thermal and hardware slowdowns.",
    "gpu",
    "reason",
    compact="reduced",
)
def throttle_seconds(rank: Rank, view: View) -> Rows:
    if gpu := rank.gpu:
        for reason, seconds in gpu.throttle_seconds.items():
            if seconds and (reason in SLOWDOWNS or not view.compact):
                yield (gpu.uuid, reason), seconds


@rank_rows("train_gpu_lost", "gauge", "1 if the driver can no longer reach the GPU, else 0.", "gpu")
def lost(rank: Rank, _: View) -> Rows:
    if gpu := rank.gpu:
        yield (gpu.uuid,), gpu.lost


@rank_rows(
    "train_gpu_fault_info",
    "gauge",
    "1 once the GPU is lost, or has had a fatal Xid or ECC error.",
    "gpu",
    "host",
    "fault",
    compact="yes",
)
def fault(rank: Rank, _: View) -> Rows:
    if (gpu := rank.gpu) and (gpu.fault or gpu.lost):
        yield (gpu.uuid, rank.host, gpu.fault or "lost"), 1


@rank_rows(
    "train_device_memory_bytes",
    "gauge",
    "torch's GPU allocator at the end of a step: allocated to tensors, or reserved from the driver.",
    "kind",
)
def allocator(rank: Rank, _: View) -> Rows:
    if rank.live and rank.memory and rank.memory.device:
        yield ("allocated",), rank.memory.device.used_bytes
        yield ("reserved",), rank.memory.device_reserved_bytes


METRICS = (
    info,
    _gauge("train_gpu_utilization_ratio", "Share of time in which a kernel ran.", lambda gpu: gpu.utilization_ratio),
    _gauge("train_gpu_memory_used_bytes", "GPU memory in use, by any process.", lambda gpu: gpu.memory_used_bytes),
    _gauge("train_gpu_memory_total_bytes", "GPU memory installed.", lambda gpu: gpu.memory_total_bytes),
    allocator,
    _gauge("train_gpu_sm_clock_hertz", "Present SM clock.", lambda gpu: gpu.sm_clock_hertz),
    _gauge("train_gpu_max_sm_clock_hertz", "Highest SM clock.", lambda gpu: gpu.max_sm_clock_hertz),
    _gauge("train_gpu_memory_clock_hertz", "Present memory clock.", lambda gpu: gpu.memory_clock_hertz),
    _gauge("train_gpu_power_watts", "Power drawn.", lambda gpu: gpu.power_watts),
    _gauge("train_gpu_power_limit_watts", "The power cap in force.", lambda gpu: gpu.power_limit_watts),
    _gauge("train_gpu_temperature_celsius", "Temperature of the die.", lambda gpu: gpu.temperature_celsius),
    throttle_active,
    throttle_seconds,
    lost,
    fault,
    _events("train_gpu_xid_events_total", "counter", "Xid events while we watched.", "xid", lambda gpu: gpu.xids),
    _events(
        "train_gpu_ecc_errors_total", "counter", "ECC errors: corrected or uncorrected.", "kind", lambda g: g.ecc_errors
    ),
    _events(
        "train_gpu_remapped_rows",
        "gauge",
        "Remapped memory rows: correctable, uncorrectable, pending or failed.",
        "kind",
        lambda gpu: gpu.remapped_rows,
    ),
)
