"""All use of torch's private flight recorders. Gloo's exists since 2.8; NCCL's has had a status since 2.5.

A status is three integers for each group and touches no device. NCCL's entries query CUDA events while holding the
GIL, so they are read only with `device_timing`.
"""

from __future__ import annotations

import json
import os
from typing import Any

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
# Longer names first, as they contain the shorter ones.
_OP_NAMES = (
    ("barrier", "barrier"),
    ("reducescatter", "reduce_scatter"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("alltoall", "all_to_all"),
    *((name, name) for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv")),
)


def _release(torch: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def switch_on(torch: Any, device_timing: bool) -> None:
    """Before the first group is made, which is when torch reads these. The user's own values stand."""
    if not any(hasattr(torch._C._distributed_c10d, dump) for dump in _DUMPS.values()):
        return  # it would record, at a cost for each op, what we cannot read
    if _release(torch) < (2, 11) and not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[_release(torch) < (2, 8)]] = "2000"
    if device_timing:
        os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def has_status(torch: Any, backend: str) -> bool:
    default = "2000" if _release(torch) >= (2, 11) else "0"
    size = next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), default)
    return size.strip() != "0" and hasattr(torch._C._distributed_c10d, _DUMPS[backend])


def numbers_transfers(torch: Any) -> bool:
    """Older releases count a batch of sends and receives as a collective, so their status is not relied on for any."""
    return _release(torch) >= (2, 6)


def status(torch: Any, backend: str) -> dict[str, tuple[int, int]]:
    """The numbers of the last op enqueued and the last completed, by the backend's `uid`."""
    groups = _dump(torch, backend, entries=False).get("pg_status") or {}
    return {
        uid: (int(numbers["last_enqueued_collective"]), int(numbers["last_completed_collective"]))
        for uid, numbers in groups.items()
    }


def entries(torch: Any, backend: str) -> list[dict[str, Any]]:
    """Holds the GIL for tens of milliseconds."""
    return list(_dump(torch, backend, entries=True).get("entries") or ())


def _dump(torch: Any, backend: str, entries: bool) -> Any:
    return json.loads(getattr(torch._C._distributed_c10d, _DUMPS[backend])(entries, False))


def op_name(entry: dict[str, Any]) -> str:
    title = entry["profiling_name"].partition(":")[2].replace("_", "").lower()
    return next((name for mark, name in _OP_NAMES if mark in title), "unknown")
