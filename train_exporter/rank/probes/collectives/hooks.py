"""Sees every op of a process group through torch's own hooks, which exist from torch 2.14."""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

from train_exporter.model.vocabulary import BARRIER, OPS, RECV, SEND
from train_exporter.rank.probes.collectives.op import size_of

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter
    from train_exporter.rank.probes.collectives.ledger import Ledger

_HOOK_ID = 0x7452_4149_4E45  # any number that other tools are unlikely to choose
_SCATTER = OPS.index("scatter")
# torch's names add suffixes such as _BASE and _COALESCED. A name comes before the shorter ones that begin it.
_PREFIXES = {op.replace("_", "").upper(): OPS.index(op) for op in sorted(OPS, key=len, reverse=True)}


def are_offered(torch: Any) -> bool:
    return hasattr(torch.distributed.ProcessGroup, "register_pre_hook")


class Hooks:
    def __init__(self, exporter: Exporter, ledger: Ledger) -> None:
        self._exporter, self._ledger = exporter, ledger
        self._groups: dict[int, Any] = {}
        # By the value of torch's enum. None is for what is no op, such as the split of a group.
        self._kinds: dict[int, int | None] = {}
        for name, member in exporter.torch._C._distributed_c10d.HookOpName.__members__.items():
            kinds = (kind for prefix, kind in _PREFIXES.items() if name.replace("_", "").startswith(prefix))
            self._kinds[member.value] = next(kinds, None)

    def add(self, group: Any) -> None:
        if (known := self._groups.get(id(group))) is not None and known() is group:
            return
        exporter, ledger, kinds, calling = self._exporter, self._ledger, self._kinds, self._ledger.calling
        # The group holds its hooks in C++, where the garbage collector could not break a cycle.
        self._groups[id(group)] = weak_group = weakref.ref(group)
        recorder, find = ledger.recorder, ledger.channels.find

        def before(call: Any) -> None:
            try:
                if exporter.recorder is not recorder or (kind := kinds[call.name.value]) is None:
                    return
                tensors = call.output_tensors if kind in (RECV, _SCATTER) else call.input_tensors
                tensor = tensors[0] if tensors else None
                channel = find(weak_group(), getattr(call, "device", None) if kind == BARRIER else tensor)
                if channel is not None:
                    peer = channel.global_rank(call.root) if kind >= SEND else -1
                    ledger.begin(channel, kind, size_of(tensors), peer, call.async_op, tensor)
            except Exception as error:
                exporter.failed("collectives", error)

        def after(call: Any) -> None:  # torch skips this if the call raises
            try:
                if (op := calling.pop(get_ident(), None)) is not None:
                    ledger.launched(op, call.work)
            except Exception as error:
                exporter.failed("collectives", error)

        group.register_pre_hook(_HOOK_ID, before)
        group.register_post_hook(_HOOK_ID, after)

    def remove(self, group: Any) -> None:
        """With None, from all groups."""
        for key in list(self._groups) if group is None else [id(group)]:
            weak_group = self._groups.pop(key, None)
            # torch reads a group's hooks with no lock. Where a side thread may be calling, they stay and do nothing.
            if weak_group is not None and (hooked := weak_group()) is not None and not self._ledger.has_side_threads:
                hooked.unregister_pre_hook(_HOOK_ID)
                hooked.unregister_post_hook(_HOOK_ID)
