"""Python functions that we register as kernels in torch's dispatcher. Each passes its call on to the real kernel.

Before torch 2.14 they are the only way to see the ops that C++ calls, such as DDP's. On every release they are the only
way to see the wait for a functional collective.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from train_exporter.model.vocabulary import BARRIER, OPS, SEND
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.collectives.guard import guarded
from train_exporter.rank.probes.collectives.op import size_of
from train_exporter.rank.probes.collectives.waits import observe_tensor_wait
from train_exporter.rank.wrapping import hide_our_frames


class Kernels:
    def __init__(self, context: Context, calls: Calls) -> None:
        self._context, self._calls = context, calls
        self._undo: list[Callable[[], None]] = []

    def register_for_waits(self) -> None:
        namespace, names = torch_compat.FUNCTIONAL_WAITS
        for name in names:
            if operator := getattr(getattr(self._context.torch.ops, namespace), name, None):
                self._undo.append(torch_compat.register_kernel(namespace, name, self._wait_kernel(operator.default)))

    def register_for_ops(self) -> None:
        for op, (data_index, names) in torch_compat.OPERATORS.items():
            for name in names.split():
                kernel = self._op_kernel(getattr(self._context.torch.ops.c10d, name).default, OPS.index(op), data_index)
                self._undo.append(torch_compat.register_kernel("c10d", name, kernel))

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _op_kernel(self, operator: Any, kind: int, data_index: int) -> Callable[..., Any]:
        context, calls, find = self._context, self._calls, self._calls.tracker.communicators.find
        # The dispatcher passes groups and Work objects boxed, as script objects.
        unbox_group, unbox_work = context.torch.distributed.ProcessGroup.unbox, torch_compat.WORK.get().unbox
        index_of = {name: index for index, name in enumerate(torch_compat.argument_names(operator))}
        group_index, peer_index = index_of["process_group"], index_of.get("dst") or index_of.get("src")
        # An op is asynchronous if this argument is left at its default. Before torch 2.7, most ops do not have it.
        async_index = index_of.get("async_op") or index_of.get("asyncOp") or len(index_of)
        redispatch, below = operator.redispatch, torch_compat.keys_below_our_kernels()

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                tensors = _flat(args[data_index])
                tensor = tensors[0] if tensors else None
                communicator = find(unbox_group(args[group_index]), tensor)
                if communicator is not None and not (tensors and tensors[0].is_meta):
                    has_peer = kind >= SEND and peer_index is not None
                    peer = communicator.global_ranks.get(args[peer_index or 0], -1) if has_peer else -1
                    is_async = len(args) <= async_index or args[async_index]
                    calls.began(communicator, kind, 0 if kind == BARRIER else size_of(tensors), peer, is_async, tensor)
            except Exception as error:
                context.failed("collectives", error)
            try:
                result = redispatch(keys & below, *args, **kwargs)
            except BaseException as error:
                calls.raised(get_ident())
                hide_our_frames(error)
                raise
            try:
                boxed = result[1] if type(result) is tuple else result
                if get_ident() in calls.running:
                    calls.returned(None if boxed is None else unbox_work(boxed))
            except Exception as error:
                context.failed("collectives", error)
            return result

        return kernel

    def _wait_kernel(self, operator: Any) -> Callable[..., Any]:
        redispatch, below = operator.redispatch, torch_compat.keys_below_our_kernels()

        def pass_on(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return redispatch(keys & below, *args, **kwargs)

        return guarded(self._context, pass_on, observe_tensor_wait)


def _flat(value: Any) -> list[Any]:
    """An operator's data is a tensor, a list of them, or a list of lists."""
    if type(value) is not list:
        return [value]
    return [tensor for part in value for tensor in part] if value and type(value[0]) is list else value
