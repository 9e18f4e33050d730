"""Sees every op of a process group through torch's own hooks, which exist from torch 2.14."""

import atexit
import weakref
from typing import Any

from train_exporter.model.vocabulary import BARRIER, OPS, RECV, SEND
from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.collectives.op import size_of
from train_exporter.rank.torch_compat import HOOK_OP_NAMES
from train_exporter.rank.weak_table import WeakTable

_HOOK_ID = 0x7452_4149_4E45  # any number that other tools are unlikely to choose
_SIZED_BY_OUTPUT = (RECV, OPS.index("scatter"))  # this rank's data is what it receives
_hooked: WeakTable[bool] = WeakTable()  # every group that has our hooks, also after `stop()`


def are_offered(torch: Any) -> bool:
    return hasattr(torch.distributed.ProcessGroup, "register_pre_hook")


def _kind_of(name: str) -> int | None:
    """torch's names are like ALLGATHER_BASE. Those that match none of ours, such as SPLIT, are not ops."""
    matches = [op for op in OPS if name.replace("_", "").startswith(op.replace("_", "").upper())]
    return OPS.index(max(matches, key=len)) if matches else None


def _unregister(group: Any) -> None:
    _hooked.discard(group)
    group.unregister_pre_hook(_HOOK_ID)
    group.unregister_post_hook(_HOOK_ID)


@atexit.register
def _unregister_all() -> None:
    """torch frees a group that the script never destroyed after Python has shut down, and a hook in it segfaults."""
    for group in _hooked:
        _unregister(group)


class Hooks:
    def __init__(self, context: Context, calls: Calls) -> None:
        self._context, self._calls = context, calls
        self._groups: WeakTable[bool] = WeakTable()
        self._kinds = {member.value: _kind_of(name) for name, member in HOOK_OP_NAMES.get().__members__.items()}

    def add(self, group: Any) -> None:
        if self._groups.get(group):
            return
        self._groups.put(group, True)
        _hooked.put(group, True)
        # The group holds its hooks in C++, so a strong reference would make a cycle that Python cannot collect.
        weak_group = weakref.ref(group)
        context, calls, kinds = self._context, self._calls, self._kinds
        recorder, find = calls.recorder, calls.tracker.communicators.find

        def before(call: Any) -> None:
            try:
                if context.recorder is not recorder or (kind := kinds[call.name.value]) is None:
                    return
                tensors = call.output_tensors if kind in _SIZED_BY_OUTPUT else call.input_tensors
                tensor = tensors[0] if tensors else None
                communicator = find(weak_group(), getattr(call, "device", None) if kind == BARRIER else tensor)
                if communicator is not None:
                    peer = communicator.global_ranks.get(call.root, -1) if kind >= SEND else -1
                    calls.began(communicator, kind, size_of(tensors), peer, call.async_op, tensor)
            except Exception as error:
                context.failed("collectives", error)

        def after(call: Any) -> None:  # torch skips this if the call raises
            try:
                calls.returned(call.work)
            except Exception as error:
                context.failed("collectives", error)

        group.register_pre_hook(_HOOK_ID, before)
        group.register_post_hook(_HOOK_ID, after)

    def remove(self, group: Any) -> None:
        """Removes our hooks from a group, or with None from all groups."""
        for hooked in [each for each in self._groups if group is None or each is group]:
            self._groups.discard(hooked)
            # torch reads a group's hooks without a lock, so removing them could crash a side thread that is in a call.
            # They then stay until Python exits, and do nothing.
            if not self._calls.has_side_threads:
                _unregister(hooked)
