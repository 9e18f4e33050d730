"""Works out which GPU a rank uses without creating a CUDA context. When in doubt, it names no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GpuChoice:
    """What a rank has told us about its GPU."""

    uuid: str | None = None  # known once torch has chosen a device; it may lack the prefix "GPU-"
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES: None is unset, and "" hides every GPU
    device_order: str | None = None  # CUDA_DEVICE_ORDER
    local_rank: int | None = None

    @property
    def hides_all(self) -> bool:
        return not self.uuid and self.visible_devices is not None and self.visible_devices.strip() in ("", "-1")


@dataclass(frozen=True, slots=True)
class Installed:
    """One of the node's GPUs. Lists of these are in NVML's order, which is that of the PCI bus."""

    uuid: str | None  # None if it cannot be read
    name: str = ""
    partitioned: bool = False  # MIG is on


def chosen_uuid(choice: GpuChoice, installed: Sequence[Installed]) -> str | None:
    """The UUID of the rank's GPU, or None. A UUID that starts with "MIG-" may name a partition of a GPU."""
    if choice.uuid:
        bare = choice.uuid.lower().removeprefix("gpu-").removeprefix("mig-")
        return next((gpu.uuid for gpu in installed if gpu.uuid == f"GPU-{bare}"), f"MIG-{bare}")
    visible = _visible(choice, installed)
    if len(visible) == 1:
        return visible[0]
    # Launchers expect a rank to take the device of its local rank.
    rank = choice.local_rank
    return visible[rank] if rank is not None and 0 <= rank < len(visible) else None


def _visible(choice: GpuChoice, installed: Sequence[Installed]) -> list[str | None]:
    """CUDA's devices in its order, with None for each that cannot be identified."""
    # CUDA's order can differ from NVML's: it puts the fastest GPU first, skips unreadable ones and counts MIG parts.
    same_order = all(gpu.uuid and not gpu.partitioned for gpu in installed) and (
        choice.device_order == "PCI_BUS_ID" or len({gpu.name for gpu in installed}) == 1
    )
    by_index = [gpu.uuid if same_order else None for gpu in installed]
    if choice.visible_devices is None:
        return by_index
    visible: list[str | None] = []
    entries = [entry.strip() for entry in choice.visible_devices.split(",")]
    for entry in entries:
        prefix = entry.removeprefix("MIG-").partition("/")[0]  # older drivers write MIG-GPU-<uuid>/<gi>/<ci>
        matches = [gpu.uuid for gpu in installed if gpu.uuid and gpu.uuid.startswith(prefix)]
        if entry.isdecimal() and len(entry) < 6 and int(entry) < len(installed):
            visible.append(by_index[int(entry)])
        elif prefix.startswith("GPU-") and len(matches) == 1:
            visible.append(matches[0])
        elif entry.startswith("MIG-") and not prefix.startswith("GPU-"):
            visible.append(entry)
        elif prefix.startswith("GPU-") and not all(gpu.uuid for gpu in installed):
            visible.append(None)  # the entry may name a GPU whose UUID we cannot read
        else:
            break  # CUDA ignores an invalid entry and all after it
    # CUDA refuses a list that names a device twice. Instances of one GPU are different devices.
    return [] if len(set(entries[: len(visible)])) < len(visible) else visible
