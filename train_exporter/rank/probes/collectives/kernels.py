"""Python kernels in torch's dispatcher. All use of the dispatcher is here.

Before torch 2.14 they are the only way to see the ops that C++ issues, such as DDP's. On every release, they are the
only way to see the wait for a functional collective.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import COMPILING
from train_exporter.model.vocabulary import BARRIER, OPS, SEND
from train_exporter.rank.probes.collectives.op import size_of
from train_exporter.rank.probes.collectives.waits import wait_for_tensor

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter
    from train_exporter.rank.probes.collectives.ledger import Ledger

# By our name: the argument that holds this rank's data, and the dispatcher's names.
_OPERATORS = {
    "all_reduce": (0, "allreduce_ allreduce_coalesced_"),
    "all_gather": (1, "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_"),
    "reduce_scatter": (1, "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
    "broadcast": (0, "broadcast_"),
    "barrier": (0, "barrier"),
    "all_to_all": (1, "alltoall_ alltoall_base_"),
    "reduce": (0, "reduce_"),
    "gather": (1, "gather_"),
    "scatter": (0, "scatter_"),
    "send": (0, "send"),
    "recv": (0, "recv_ recv_any_source_"),
}
_WAITS = ("wait_tensor", "wait_tensors")


class Kernels:
    def __init__(self, exporter: Exporter, ledger: Ledger, for_ops: bool) -> None:
        self._exporter, self._ledger = exporter, ledger
        self._torch = torch = exporter.torch
        self._key = torch._C.DispatchKey.BackendSelect  # every call passes it, inference mode included
        self._below = torch._C._dispatch_keyset_full_after(self._key)
        self._libraries: list[Any] = []
        for name in _WAITS:
            if operator := getattr(torch.ops._c10d_functional, name, None):
                self._register("_c10d_functional", name, self._wait_kernel(operator.default))
        for op, (data_index, names) in _OPERATORS.items() if for_ops else ():
            for name in names.split():
                operator = getattr(torch.ops.c10d, name).default
                self._register("c10d", name, self._op_kernel(operator, OPS.index(op), data_index))

    def _register(self, namespace: str, name: str, kernel: Callable[..., Any]) -> None:
        native, qualified = self._torch._C, f"{namespace}::{name}"
        if not native._dispatch_has_kernel_for_dispatch_key(qualified, self._key):  # else another tool has the key
            # torch.library.Library would walk the stack and read source files.
            self._libraries.append(library := native._dispatch_library("IMPL", namespace, "", __file__, 0))
            library.impl(qualified, self._key, kernel, True)

    def close(self) -> None:
        while self._libraries:
            self._libraries.pop().reset()

    def _op_kernel(self, operator: Any, kind: int, data_index: int) -> Callable[..., Any]:
        c10d, ledger, exporter = self._torch._C._distributed_c10d, self._ledger, self._exporter
        index_of = {argument.name: index for index, argument in enumerate(operator._schema.arguments)}
        group_index, peer_index = index_of["process_group"], index_of.get("dst") or index_of.get("src")
        # Before torch 2.7 most ops are asynchronous, and Python waits for them. A default is left out of the call.
        async_index = index_of.get("async_op") or index_of.get("asyncOp") or len(index_of)
        redispatch, below = operator.redispatch, self._below

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                tensors = _flat(args[data_index])
                tensor = tensors[0] if tensors else None
                channel = ledger.channels.find(c10d.ProcessGroup.unbox(args[group_index]), tensor)
                if channel is not None and not (tensors and tensors[0].is_meta):
                    peer = channel.global_rank(args[peer_index]) if kind >= SEND and peer_index else -1
                    is_async = len(args) <= async_index or args[async_index]
                    ledger.begin(channel, kind, 0 if kind == BARRIER else size_of(tensors), peer, is_async, tensor)
            except Exception as error:
                exporter.failed("collectives", error)
            try:
                result = redispatch(keys & below, *args, **kwargs)
            except BaseException:
                ledger.call_failed(get_ident())
                raise
            try:
                if (op := ledger.calling.pop(get_ident(), None)) is not None:
                    boxed = result[1] if type(result) is tuple else result
                    ledger.launched(op, None if boxed is None else c10d.Work.unbox(boxed))
            except Exception as error:
                exporter.failed("collectives", error)
            return result

        return kernel

    def _wait_kernel(self, operator: Any) -> Callable[..., Any]:
        exporter, ledger, below, redispatch = self._exporter, self._ledger, self._below, operator.redispatch

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if ledger.slots[COMPILING]:
                return redispatch(keys & below, *args, **kwargs)
            return wait_for_tensor(exporter, ledger, lambda: redispatch(keys & below, *args, **kwargs))

        return kernel


def _flat(value: Any) -> list[Any]:
    if type(value) is not list:
        return [value]
    return [tensor for part in value for tensor in part] if value and type(value[0]) is list else value
