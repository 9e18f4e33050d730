"""Joining and leaving process groups: who this rank is, and where it waits before any group exists."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

from train_exporter.board import layout
from train_exporter.launch.identity import claimed_local_rank, claimed_local_size, claimed_rank, claimed_world_size
from train_exporter.model.vocabulary import FINISHING, PEERS, STARTUP
from train_exporter.rank.probes import device, failures
from train_exporter.rank.probes.collectives import flight_recorder
from train_exporter.rank.probes.collectives.ledger import ledger_of
from train_exporter.rank.probes.compiling import uncompiled
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter


def publish_identity(recorder: Recorder, torch: Any, rank: int | None = None, world_size: int | None = None) -> None:
    """`rank` is given once the process joins a group; before that, its launcher's word is only a claim."""
    identity = {
        "joined": rank is not None,
        "rank": claimed_rank(os.environ) if rank is None else rank,
        "world_size": world_size or claimed_world_size(os.environ),
        "local_rank": claimed_local_rank(os.environ),
        "local_size": claimed_local_size(os.environ),
        "torch": str(getattr(torch, "__version__", ""))[:100],
    }
    recorder.board.write(layout.IDENTITY, identity)


def adopt_existing(exporter: Exporter) -> None:
    """Takes stock of the groups that exist, which for `start()` may have been made before it."""
    distributed = exporter.torch.distributed
    joined = distributed.is_available() and distributed.is_initialized()
    if joined and (recorder := exporter.activate(rank=distributed.get_rank())):
        publish_identity(recorder, exporter.torch, distributed.get_rank(), distributed.get_world_size())
        ledger = ledger_of(exporter, recorder)
        ledger.channels.clear_board()
        for group in list(distributed.distributed_c10d._world.pg_map):
            ledger.watch(group)
            ledger.channels.add_group(group)


def install(exporter: Exporter, torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    join, destroy = c10d.init_process_group, c10d.destroy_process_group

    @uncompiled
    @wraps(join)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[str, Any] = {}
        address, rank, world_size, timeout = "", None, None, None
        with suppress(TypeError, ValueError, AttributeError):  # torch will say what is wrong
            arguments = inspect.signature(join).bind_partial(*args, **kwargs).arguments
            address = _address(arguments)
            rank, world_size = _place(arguments)
        alone = arguments.get("world_size") == 1 or address == ":"
        if (recorder := exporter.activate("" if alone else address, rank)) is None or c10d.is_initialized():
            return join(*args, **kwargs)
        with exporter.guard("collectives"):
            publish_identity(recorder, torch, rank, world_size)
            timeout = _prepare_to_join(exporter, recorder, arguments)
        with _rendezvous(recorder, "init_process_group", address, timeout):
            result = join(*args, **kwargs)
        with exporter.guard("collectives"):
            adopt_existing(exporter)
        return result

    @uncompiled
    @wraps(destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        subgroup = None if group is c10d.GroupMember.WORLD else group
        # Called from `finally`, this is where a crash first shows: peers fail as soon as the group is gone.
        error = sys.exc_info()[1] if subgroup is None else None
        if (recorder := exporter.recorder) is not None:
            with exporter.guard("collectives"):
                _leave(recorder, subgroup, error)
        result = destroy(*args, **kwargs)  # on NCCL this may hang, and the exception then stands
        if recorder is not None and error is not None:
            with exporter.guard("lifecycle"):
                failures.record_exception(recorder, error, caught=True)
        return result

    exporter.patches.replace_everywhere(c10d, "init_process_group", init_process_group)
    exporter.patches.replace_everywhere(c10d, "destroy_process_group", destroy_process_group)
    _watch_aborts(exporter, c10d)
    _watch_new_groups(exporter, c10d)  # last, since it alone needs a private name


def _watch_aborts(exporter: Exporter, c10d: Any) -> None:
    """A job that recovers in place aborts its groups, whose open ops then never complete."""
    if (abort := getattr(c10d, "_abort_process_group", None)) is None:  # before torch 2.6
        return

    @wraps(abort)
    def _abort_process_group(*args: Any, **kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        subgroup = None if group is c10d.GroupMember.WORLD else group
        result = abort(*args, **kwargs)
        if (recorder := exporter.recorder) is not None and recorder.ledger is not None:
            with exporter.guard("collectives"):
                recorder.ledger.let_go(subgroup)
        return result

    exporter.patches.replace_everywhere(c10d, "_abort_process_group", _abort_process_group)


def _watch_new_groups(exporter: Exporter, c10d: Any) -> None:
    new_group = c10d._new_group_with_tag

    @uncompiled
    @wraps(new_group)
    def _new_group_with_tag(*args: Any, **kwargs: Any) -> Any:
        if (recorder := exporter.recorder) is None:
            return new_group(*args, **kwargs)
        timeout = args[1] if len(args) > 1 else kwargs.get("timeout")
        with _rendezvous(recorder, "new_group", "", timeout):
            group = new_group(*args, **kwargs)
        with exporter.guard("collectives"):
            ledger_of(exporter, recorder).channels.add_group(group)
        return group

    exporter.patches.replace_everywhere(c10d, "_new_group_with_tag", _new_group_with_tag)
    register = c10d._register_process_group

    @wraps(register)
    def _register_process_group(name: str, group: Any) -> Any:  # every way of making a group comes here, splits too
        if (recorder := exporter.recorder) is not None:
            with exporter.guard("collectives"):
                ledger_of(exporter, recorder).watch(group)
        return register(name, group)

    exporter.patches.replace(c10d, "_register_process_group", _register_process_group)


def _address(arguments: dict[str, Any]) -> str:
    url = urlsplit(arguments.get("init_method") or "env://")
    if arguments.get("store") is not None:
        return ""
    if url.scheme == "env":
        return f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"[:200]
    return str(url.netloc or url.path)[-200:]


def _place(arguments: dict[str, Any]) -> tuple[int | None, int | None]:
    """The rank and the world size."""
    url = urlsplit(arguments.get("init_method") or "env://")
    query = {name: int(values[0]) for name, values in parse_qs(url.query).items() if values[0].isdecimal()}
    rank, world_size = (
        int(arguments[name]) if arguments.get(name, -1) >= 0 else query.get(name) for name in ("rank", "world_size")
    )
    return claimed_rank(os.environ) if rank is None else rank, world_size


def _prepare_to_join(exporter: Exporter, recorder: Recorder, arguments: dict[str, Any]) -> Any:
    """Returns the timeout that will apply."""
    torch = exporter.torch
    device.publish_hints(recorder)
    flight_recorder.switch_on(torch)
    recorder.slots[layout.LEFT_GROUP_AT] = 0
    recorder.board.write(layout.FAILURE, None)  # the script has caught it, and tries again
    if recorder.undeclared_base == FINISHING:
        recorder.set_base(STARTUP, monotonic())
    constants, backend = torch.distributed.constants, str(arguments.get("backend"))
    default = constants.default_pg_nccl_timeout if backend == "nccl" else constants.default_pg_timeout
    return arguments.get("timeout") or default


@contextmanager
def _rendezvous(recorder: Recorder, call: str, address: str, timeout: Any) -> Iterator[None]:
    recorder.rendezvous_calls += 1
    now = monotonic()
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else None
    done = {"number": recorder.rendezvous_calls}
    recorder.board.write(layout.RENDEZVOUS, {**done, "call": call, "address": address, "at": now, "timeout": seconds})
    entered = recorder.base != STARTUP and recorder.enter(PEERS, now)
    recorder.making_group = True
    try:
        yield
        recorder.slots[layout.PROGRESS_AT] = monotonic()
    finally:
        recorder.making_group = False
        recorder.board.write(layout.RENDEZVOUS, done)
        if entered:
            recorder.leave(monotonic())


def _leave(recorder: Recorder, subgroup: Any, error: BaseException | None) -> None:
    if recorder.ledger is not None:
        recorder.ledger.forget(subgroup)
    if subgroup is None:
        if error is not None:
            failures.record_exception(recorder, error)
        else:
            recorder.slots[layout.PROGRESS_AT] = monotonic()
        recorder.slots[layout.LEFT_GROUP_AT] = now = monotonic()
        recorder.set_base(FINISHING, now)
