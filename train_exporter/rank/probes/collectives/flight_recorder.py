"""The status of the older NCCL backend's flight recorder: for each group, the number of the last op completed.

It is the last resort, for an op that has neither a result future nor a mark behind it. It exists from torch 2.5, and
reading it touches no device.
"""

from __future__ import annotations

import json
import os
from typing import Any

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def _release(torch: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def is_offered(torch: Any) -> bool:
    return hasattr(torch._C._distributed_c10d, "_dump_nccl_trace_json")


def switch_on(torch: Any) -> None:
    """Before the first group is made, which is when torch reads the size. The user's own value stands."""
    if is_offered(torch) and _release(torch) < (2, 11) and not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[_release(torch) < (2, 8)]] = "2000"


def completed(torch: Any) -> dict[str, int]:
    """By the backend's `uid`. A group is missing until its first op, and for good if the recorder is off."""
    groups = json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(False, False)).get("pg_status") or {}
    return {uid: int(numbers["last_completed_collective"]) for uid, numbers in groups.items()}
