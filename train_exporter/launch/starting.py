"""Finds, from outside, the processes of a command that are to become ranks and have not done so yet."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from train_exporter.launch.launchers import MPI_RANK, command_options, number
from train_exporter.model.snapshot import Launching
from train_exporter.system import procfs
from train_exporter.system.deadline import within

_TORCHRUN = re.compile(r"[/\0](torchrun|torch\.distributed\.(run|launch)|accelerate[-\0]launch)\0")
# These start the ranks on other machines or in containers, so that none need ever come here.
_REMOTE_STARTERS = {"ssh", "pdsh", "srun", "sbatch", "salloc", "docker", "podman", "kubectl"}
_RANK = ("RANK", *MPI_RANK)


class Starting(NamedTuple):
    pid: int
    rank: int | None = None  # as its launcher has numbered it
    world_size: int | None = None
    launching: Launching | None = None


class _Python(NamedTuple):
    command: str
    environ: Mapping[str, str]
    ancestors: list[int]


def starting_processes(root: int) -> list[Starting]:
    """Those that a launcher has numbered; or else a launcher that has started none; or else the outermost script."""
    try:
        pythons = within(0.5, ("tree", root), lambda: _pythons(root))
    except OSError:
        return []
    launchers = {pid for pid, each in pythons.items() if _TORCHRUN.search(each.command)}
    scripts = {pid: each for pid, each in pythons.items() if pid not in launchers}
    numbered: dict[int, Starting] = {}
    for pid, each in scripts.items():  # A rank's children inherit its number, and come after it.
        if (rank := number(each.environ, *_RANK)) is not None:
            world_size = number(each.environ, "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
            numbered.setdefault(rank, Starting(pid, rank, world_size))
    waiting = launchers.difference(*(each.ancestors for each in pythons.values()))
    found = list(numbered.values()) or [Starting(pid, launching=_launching(pid, pythons[pid])) for pid in waiting]
    return found if numbered else (found or [Starting(pid) for pid in scripts])[:1]


def _pythons(root: int) -> dict[int, _Python]:
    found = {}
    for pid in (root, *procfs.descendants(root, 256)):
        stat = procfs.stat(f"/proc/{pid}")
        if stat is not None and stat.name in _REMOTE_STARTERS:
            return {}
        if procfs.runs_python(pid):
            variables = (entry.partition("=") for entry in procfs.read_or_empty(f"/proc/{pid}/environ").split("\0"))
            command = "\0" + procfs.read_or_empty(f"/proc/{pid}/cmdline")
            found[pid] = _Python(command, {name: value for name, _, value in variables}, procfs.ancestors(pid))
    return found


def _launching(pid: int, launcher: _Python) -> Launching:
    names = "nnodes num_machines rdzv_endpoint rdzv_conf master_addr master_port main_process_ip main_process_port"
    given = command_options(pid, launcher.environ, names.split())
    host = given.get("master_addr") or given.get("main_process_ip")
    port = given.get("master_port") or given.get("main_process_port") or "29500"
    is_torchrun = "accelerate" not in launcher.command  # Accelerate may take the address from a file instead.
    address = given.get("rdzv_endpoint") or (f"{host or '127.0.0.1'}:{port}" if host or is_torchrun else "")
    timeout = re.search(r"(?:^|,)\s*(?:join_)?timeout=(\d{1,9})", given.get("rdzv_conf", ""))
    nodes = given.get("nnodes") or given.get("num_machines", "")
    launching = Launching(address[:200], nodes[:20])
    return replace(launching, timeout_seconds=float(timeout[1]), timeout_is_given=True) if timeout else launching
