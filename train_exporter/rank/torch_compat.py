"""Every private name of PyTorch that we use, for torch 2.4 to 2.16. Look here first when a release breaks a probe.

Names are looked up when a probe needs them, so one that has gone disables only that probe. `doctor` reports it.
"""

import json
import sys
from collections.abc import Callable
from functools import reduce
from types import CodeType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Private:
    """An attribute of a module that has been imported, written as "module:dotted.path"."""

    def __init__(self, path: str) -> None:
        self.module, _, attributes = path.partition(":")
        *self._parents, self.name = attributes.split(".")

    @property
    def owner(self) -> Any:
        return reduce(getattr, self._parents, sys.modules[self.module])

    def exists(self) -> bool:
        return hasattr(self.owner, self.name)

    def get(self) -> Any:
        return getattr(self.owner, self.name)


# Autograd and optimizers.

RUN_BACKWARD = Private("torch.autograd.graph:_engine_run_backward")  # both `backward` and `grad` call it
CURRENT_GRAPH_TASK = Private("torch._C:_current_graph_task_id")  # returns -1 outside a backward pass
INIT_OPTIMIZER_STATE = Private("torch.distributed.checkpoint.state_dict:_init_optim_state")
# A frame of one of these functions is one call of a module, or of a compiled function.
FORWARD_CALLS = frozenset({"_wrapped_call_impl", "compile_wrapper"})


def has_made_optimizer(kind: type) -> bool:
    """`kind` is `torch.optim.Optimizer`. Its constructor wraps the subclass's `step`, and marks that as hooked."""
    return hasattr(vars(kind).get("step"), "hooked") or any(map(has_made_optimizer, type.__subclasses__(kind)))


# The loss, the gradient norm and loss scalers.

DISABLE_TORCH_FUNCTION = Private("torch._C:DisableTorchFunction")  # a context manager, for modes and subclasses alike
IS_VIEW = Private("torch:Tensor._is_view")
TOTAL_NORM = Private("torch.nn.utils.clip_grad:_get_total_norm")  # from torch 2.6; `clip_grad_norm_` calls it
ENGINE_UPDATE = Private("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step")


def plain_tensor(tensor: Any) -> Any:
    """Returns the tensor that holds the data, which for a DTensor is its local one. None if Python code makes it up."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    # The result of a functional collective is that collective's buffer, which may still be filling.
    if type(tensor).__name__ == "AsyncCollectiveTensor" and tensor.completed:
        tensor = tensor.elem
    return tensor if type(tensor).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__ else None


def is_partial(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and any(each.is_partial() for each in value._spec.placements)


def scale_of(scaler: Any) -> Any:
    return scaler._scale


def overflow_flag(scaler: Any, optimizer: Any) -> Any:
    """Returns the tensor by which `scaler.step(optimizer)` has decided, or None if there are several."""
    flags = scaler._per_optimizer_states.get(id(optimizer), {}).get("found_inf_per_device", {})
    return next(iter(flags.values())) if len(flags) == 1 else None


def skips_by_itself(optimizer: Any) -> bool:
    """A fused optimizer is called even after an overflow, so that the scaler need not wait for the device."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def engine_scale(engine: Any) -> Any:
    """Returns the loss scale of a DeepSpeed engine, or None."""
    return getattr(getattr(engine.optimizer, "loss_scale_config", engine.optimizer), "cur_scale", None)


# DataLoader. The functions take its iterator.

LOADER_NEXT = Private("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__")
CREATE_FETCHER = Private("torch.utils.data.dataloader:_DatasetKind.create_fetcher")


def worker_pids(iterator: Any) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def awaited_worker(iterator: Any) -> int | None:
    """Returns the id of the worker that owes the next batch. With `in_order=False` (torch 2.6), none does."""
    task = iterator._task_info.get(iterator._rcvd_idx) if getattr(iterator, "_in_order", True) else None
    return task[0] if task else None


def batching(iterator: Any) -> tuple[Any, Any]:
    """Returns the sampler and the collate function. The latter is None if the loader does not form batches itself."""
    return iterator._index_sampler, iterator._collate_fn if iterator._auto_collation else None


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


# Checkpoints. These make the context managers in which `torch.save` and `torch.load` do their work.

OPEN_FILE = Private("torch.serialization:_open_file_like")
OPEN_ZIP_WRITER = Private("torch.serialization:_open_zipfile_writer")

# torch.compile.

COMPILE_CALLBACKS = Private("torch._dynamo:callback_handler")
COMPILE_LOG = Private("torch._dynamo.utils:get_compilation_metrics")


def compiled_functions() -> list[tuple[str, str, int]]:
    """The name, file and first line of the function of each recent compilation, oldest first."""
    named = (each for each in COMPILE_LOG.get()() if getattr(each, "co_name", None))  # a backward graph has no name
    return [(each.co_name[:100], each.co_filename[-300:], each.co_firstlineno) for each in named]


def uncompiled(function: Function) -> Function:
    """Stops dynamo from tracing into a function, as `torch.compiler.disable` does, without its slow import."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def compile_instead(wrapper: Any, original: Callable[..., Any]) -> None:
    """Makes `torch.compile(wrapper)` compile `original`. It is not for methods, which old releases would unbind."""
    wrapper._torchdynamo_orig_callable, wrapper._torchdynamo_wrapper_id = original, id(wrapper)


def dynamo_tracer() -> Any:
    """None unless dynamo is now tracing on this thread."""
    return getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)


def is_tracing_whole_graph() -> bool:
    """Whether dynamo is now tracing code that it cannot break: under `fullgraph=True`, or a body as of `torch.cond`."""
    if (tracer := dynamo_tracer()) is None:
        return False
    in_body = len(getattr(getattr(tracer, "output", None), "tracers", ())) > 1
    breaks_raise = getattr(sys.modules["torch._dynamo.utils"], "_get_error_on_graph_break", bool)  # from torch 2.9
    return bool(getattr(tracer, "one_graph", True) or in_body or breaks_raise())


def never_compile(code: CodeType, with_callees: bool) -> None:
    """Stops dynamo from compiling frames of this code. Before torch 2.7, its callees cannot be included."""
    native = sys.modules["torch._C"]._dynamo.eval_frame
    if with_callees and hasattr(native, "set_code_exec_strategy"):
        native.set_code_exec_strategy(code, native._FrameExecStrategy(*[native._FrameAction.SKIP] * 2))
    else:
        sys.modules["torch._dynamo"].eval_frame.skip_code(code)


# Process groups.

C10D = "torch.distributed.distributed_c10d"
ALL_GROUPS = Private(f"{C10D}:_world.pg_map")
GROUP_RANKS = Private(f"{C10D}:_world.pg_group_ranks")  # for each group, a map from global ranks to its own
GROUP_NAMES = Private(f"{C10D}:_world.pg_names")
NEW_GROUP = Private(f"{C10D}:_new_group_with_tag")
REGISTER_GROUP = Private(f"{C10D}:_register_process_group")  # every way of making a group calls it, splits too
ABORT_GROUP = Private(f"{C10D}:_abort_process_group")  # from torch 2.6
START_COALESCING = Private(f"{C10D}:ProcessGroup._start_coalescing")
END_COALESCING = Private(f"{C10D}:ProcessGroup._end_coalescing")
BROADCAST_BUFFERS = Private("torch.nn.parallel.distributed:DistributedDataParallel._distributed_broadcast_coalesced")
WORK = Private("torch._C:_distributed_c10d.Work")
HOOK_OP_NAMES = Private("torch._C:_distributed_c10d.HookOpName")  # from torch 2.14
UNWAITED_FUNCTIONAL_OPS = Private("torch._C:_distributed_c10d._get_work_registry_size")
FLIGHT_RECORDER_DUMP = Private("torch._C:_distributed_c10d._dump_nccl_trace_json")  # from torch 2.5
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"
# While a thread is inside a collective's call, its innermost Python frame is in one of these packages.
COLLECTIVE_CALLERS = ("torch.distributed", "torch.autograd", "torch.nn.parallel", "torch._ops")


def backends(group: Any) -> dict[str, Any]:
    """Returns a group's backend for each type of device, with the CPU's last."""
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return {device.type: group._get_backend(device) for device in devices}


def sequence_number(backend: Any) -> int:
    """Returns the backend's own count of its ops, or 0 if it keeps none."""
    try:
        return int(backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def timeout_seconds(backend: Any) -> float:
    """Returns the timeout in force, or 0 if the backend does not show it."""
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return 0.0 if timeout is None else float(timeout.total_seconds())


def last_completed_ops() -> dict[str, int]:
    """Returns the flight recorder's last completed sequence number for each backend's `uid`."""
    status = json.loads(FLIGHT_RECORDER_DUMP.get()(False, False)).get("pg_status") or {}
    return {uid: int(numbers["last_completed_collective"]) for uid, numbers in status.items()}


def sparse_bytes(tensor: Any) -> int:
    return int(tensor._values().nbytes + tensor._indices().nbytes)


# The dispatcher.

# For each of our op names: the index of the argument that holds this rank's data, and the operators in `c10d`.
OPERATORS = {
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
FUNCTIONAL_WAITS = ("_c10d_functional", ("wait_tensor", "wait_tensors"))  # the namespace, and its operators


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def keys_below_our_kernels() -> Any:
    native = sys.modules["torch._C"]
    return native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)


def register_kernel(namespace: str, name: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Runs `kernel` for each call of an operator, unless another tool has a kernel there. Returns the undo."""
    native, operator = sys.modules["torch._C"], f"{namespace}::{name}"
    key = native.DispatchKey.BackendSelect  # every call passes this key, even in inference mode
    if native._dispatch_has_kernel_for_dispatch_key(operator, key):
        return lambda: None
    # The public torch.library.Library walks the stack and reads source files each time that one is made.
    library = native._dispatch_library("IMPL", namespace, "", __file__, 0)
    library.impl(operator, key, kernel, True)
    return library.reset  # type: ignore[no-any-return]


# CUDA. The public equivalents build Stream and device objects, which is too slow to do for every op.

CURRENT_STREAM = Private("torch._C:_cuda_getCurrentRawStream")
IS_CAPTURING = Private("torch._C:_cuda_isCurrentStreamCapturing")
EXCHANGE_DEVICE = Private("torch._C:_cuda_exchangeDevice")
RESTORE_DEVICE = Private("torch._C:_cuda_maybeExchangeDevice")  # creates no context on the device
HAS_CONTEXT = Private("torch._C:_cuda_hasPrimaryContext")
