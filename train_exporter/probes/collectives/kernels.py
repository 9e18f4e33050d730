"""Dispatcher kernels, the only hooks that see the collectives that C++ issues. All use of the dispatcher is here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import COMPILING
from train_exporter.board.vocabulary import OPS, SEND
from train_exporter.probes.collectives.op import Op, payload

if TYPE_CHECKING:
    from train_exporter.probes.collectives.ledger import Ledger
    from train_exporter.probes.exporter import Exporter

# The dispatcher's name, ours, and the argument that holds this rank's data. Torch's C++ issues no others.
_OPERATORS = (
    ("allreduce_", "all_reduce", 0),
    ("allreduce_coalesced_", "all_reduce", 0),
    ("broadcast_", "broadcast", 0),
    ("allgather_", "all_gather", 1),
    ("_allgather_base_", "all_gather", 1),
    ("allgather_into_tensor_coalesced_", "all_gather", 1),
    ("_reduce_scatter_base_", "reduce_scatter", 1),
    ("reduce_scatter_tensor_coalesced_", "reduce_scatter", 1),
    ("alltoall_base_", "all_to_all", 1),
    ("send", "send", 0),
    ("recv_", "recv", 0),
)
_WAIT = "_c10d_functional::wait_tensor"


class Kernels:
    def __init__(self, exporter: Exporter, ledger: Ledger, issued: Callable[[Op], None]) -> None:
        self._exporter, self._ledger, self._issued = exporter, ledger, issued
        self._torch = torch = exporter.torch
        self._key = torch._C.DispatchKey.BackendSelect  # every call passes it, inference mode included
        self._below = torch._C._dispatch_keyset_full_after(self._key)
        self._libraries: dict[str, Any] = {}
        self._retired: deque[Any] = deque(maxlen=64)
        self.calls: dict[str, int] = {}
        self.inside = 0
        self._unpollable: list[Op] = []
        self._kernels = {_WAIT: self._wait_kernel()}
        for name, op, data_index in _OPERATORS:
            if hasattr(torch.ops.c10d, name):
                self._kernels[f"c10d::{name}"] = self._op_kernel(name, OPS.index(op), data_index)

    def register_all(self) -> None:
        for name, kernel in self._kernels.items():
            if name not in self._libraries:
                # torch.library.Library would walk the stack and read source files each time.
                library = self._torch._C._dispatch_library("IMPL", name.partition("::")[0], "", __file__, 0)
                library.impl(name, self._key, kernel, True)
                self._libraries[name] = library

    def drop_taken(self) -> None:
        """Leaves alone the operators for which another tool has a kernel under our key."""
        for name in list(self._kernels):
            if self._torch._C._dispatch_has_kernel_for_dispatch_key(name, self._key):
                del self._kernels[name]

    def unregister(self, names: Iterable[str] | None = None) -> None:
        """Only while no thread is inside one of these operators."""
        for name in list(self._libraries if names is None else names):
            if (library := self._libraries.pop(name, None)) is not None:
                if keep := getattr(self._torch._C, "_dispatch_get_computed_kernel_for_dispatch_key", None):
                    # A thread that has just looked the kernel up, and now waits for the GIL, still needs it.
                    self._retired.append(keep(name, self._key))
                library.reset()

    def close(self) -> None:
        self.unregister()
        self._retired.clear()  # they refer back to us through C++, where the garbage collector cannot follow

    def _op_kernel(self, name: str, kind: int, data_index: int) -> Callable[..., Any]:
        c10d, ledger, exporter = self._torch._C._distributed_c10d, self._ledger, self._exporter
        operator, qualified = getattr(self._torch.ops.c10d, name).default, f"c10d::{name}"
        group_index = [argument.name for argument in operator._schema.arguments].index("process_group")
        redispatch, below, calls = operator.redispatch, self._below, self.calls

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            calls[qualified] = calls.get(qualified, 0) + 1
            if get_ident() in ledger.calling or ledger.slots[COMPILING]:
                return redispatch(keys & below, *args, **kwargs)
            op, result, succeeded = None, None, False
            try:
                size, tensor = payload(args[data_index])
                channel = ledger.channels.find(c10d.ProcessGroup.unbox(args[group_index]), tensor)
                if channel is not None and not getattr(tensor, "is_meta", False):
                    ledger.sweep(monotonic())
                    peer = channel.global_rank(args[group_index + 1]) if kind >= SEND else -1
                    op = ledger.begin(channel, kind, size, peer)
                    if op.foreground and channel.runs_ahead:
                        ledger.block(op, op.began, False)
            except Exception as error:
                exporter.failed("collectives", error)
            self.inside += 1
            try:
                result = redispatch(keys & below, *args, **kwargs)
                succeeded = True
                return result
            finally:
                self.inside -= 1
                if op is not None:
                    try:
                        self._returned(op, result, succeeded)
                    except Exception as error:
                        exporter.failed("collectives", error)

        return kernel

    def _returned(self, op: Op, result: Any, succeeded: bool) -> None:
        ledger = self._ledger
        if op.foreground:
            ledger.unblock(False)
        ledger.returned(op)
        if not succeeded:
            ledger.drop(op)
            return
        boxed = None if op.channel.runs_ahead else result[1] if type(result) is tuple else result
        work = None if boxed is None else self._torch._C._distributed_c10d.Work.unbox(boxed)
        ledger.launched(op, work, from_python=False)
        if work is not None and op.work is None and op in ledger.pending:
            self._unpollable.append(op)
        self._issued(op)

    def _wait_kernel(self) -> Callable[..., Any]:
        ledger, below, calls = self._ledger, self._below, self.calls
        redispatch = self._torch.ops._c10d_functional.wait_tensor.default.redispatch

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            calls[_WAIT] = calls.get(_WAIT, 0) + 1
            # The tensor does not say which op made it; the oldest is the one that holds things up.
            ops = [*self._unpollable, *(op for op in list(ledger.by_work.values()) if op.work is not None)]
            op = min(ops, key=lambda op: op.began, default=None)
            if op is None or not op.foreground or ledger.slots[COMPILING]:
                return redispatch(keys & below, *args, **kwargs)
            entered = ledger.block(op, op.began, True)
            self.inside += 1
            try:
                result = redispatch(keys & below, *args, **kwargs)
            finally:
                self.inside -= 1
                ledger.unblock(entered)
            with self._exporter.guard("collectives"):
                ledger.sweep(now := monotonic())
                while self._unpollable:
                    ledger.finish(self._unpollable.pop(), now)
                for other in ops:
                    other.waited = other not in ledger.pending
            return result

        return kernel
