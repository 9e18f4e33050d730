"""Learns of completions from the older NCCL backend's flight recorder, which notes each group's last completed op.

This is the last resort, for an op that has neither a result future nor a mark behind it. It touches no GPU.
"""

import os
from collections.abc import Callable
from time import thread_time
from typing import Any

from train_exporter.rank import torch_compat
from train_exporter.rank.probes.collectives.communicators import Communicator

_SIZE_VARIABLE, _SIZE_VARIABLE_BEFORE_2_8 = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
# A dump holds the GIL and spells out every group's members, so the longer it takes, the less often we ask for one.
_GIL_SHARE, _LONGEST_PERIOD_SECONDS = 0.002, 1.0


def switch_on(torch: Any) -> None:
    """The recorder is off by default before torch 2.11. torch reads its size when the first group is made."""
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    set_by_user = _SIZE_VARIABLE in os.environ or _SIZE_VARIABLE_BEFORE_2_8 in os.environ
    if torch_compat.FLIGHT_RECORDER_DUMP.exists() and release < (2, 11) and not set_by_user:
        os.environ[_SIZE_VARIABLE if release >= (2, 8) else _SIZE_VARIABLE_BEFORE_2_8] = "2000"


class FlightRecorder:
    def __init__(self) -> None:
        self._is_offered = torch_compat.FLIGHT_RECORDER_DUMP.exists()
        self._awaited: dict[Communicator, tuple[str, int]] = {}  # the backend's uid, and its latest sequence number
        self._completed: dict[str, int] = {}  # by uid, as of the last dump
        self._next_dump_at = 0.0

    def completion_check(self, communicator: Communicator) -> Callable[[], bool] | None:
        """Follows the op just launched. Sends and receives share the recorder's counter, and make it ambiguous."""
        uid = getattr(communicator.backend, "uid", None) if communicator.backend_name == "nccl" else None
        if not self._is_offered or uid is None or communicator.peers:
            return None
        key, sequence = self._awaited[communicator] = str(uid), torch_compat.sequence_number(communicator.backend)
        return lambda: self._completed.get(key, -1) >= sequence

    def refresh(self, now: float, is_safe: Callable[[], bool]) -> list[Communicator]:
        """Takes a dump if one is needed and due. Returns the communicators that it turned out to be useless for."""
        behind = {
            communicator: uid
            for communicator, (uid, sequence) in list(self._awaited.items())
            if communicator.backend is not None
            and communicator.ends_visible
            and self._completed.get(uid, -1) < sequence
        }
        if not behind or now < self._next_dump_at or not is_safe():
            return []
        began = thread_time()
        self._completed = torch_compat.last_completed_ops()
        self._next_dump_at = now + min((thread_time() - began) / _GIL_SHARE, _LONGEST_PERIOD_SECONDS)
        return [each for each, uid in behind.items() if uid not in self._completed or each.peers]
