"""Finds the launcher that started this process, from its environment and its ancestors."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from train_exporter.system import procfs

LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
MPI_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_OPTIONS = ("nnodes", "rdzv_backend", "rdzv_endpoint", "control_port")  # the last is MPICH's, the rest torchrun's

Kind = Literal["torchrun", "deepspeed", "mpi", "slurm", "other"]


@dataclass(frozen=True)
class Launcher:
    kind: Kind
    key: str  # shared by the job's ranks on this node, across elastic restarts, and by nobody else
    pid: int | None = None
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def may_resize(self) -> bool:
        least, _, most = self.options.get("nnodes", "").partition(":")
        return bool(most) and least != most


def number(environ: Mapping[str, str], *names: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    values = (environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 20), None)


def in_slurm_step(environ: Mapping[str, str]) -> bool:
    """Whether srun started several tasks. SLURM_PROCID cannot tell, since a batch script's commands have it too."""
    return "SLURM_JOB_ID" in environ and (number(environ, "SLURM_STEP_NUM_TASKS") or 0) > 1


def mpi_rank_variable(environ: Mapping[str, str]) -> str | None:
    return next((name for name in MPI_RANK if name in environ), None)


def find_launcher(environ: Mapping[str, str]) -> Launcher:
    """When one launcher starts another, as srun may start torchrun, this returns the inner one."""
    if "TORCHELASTIC_RUN_ID" in environ:
        return _process("torchrun", _first_ancestor_without("TORCHELASTIC_RUN_ID"), environ)
    if "CROSS_RANK" in environ:
        return _process("deepspeed", _first_ancestor_without("CROSS_RANK"), environ)
    mpi = mpi_rank_variable(environ)
    # srun can set MPI's rank too, but only mpirun says how many ranks are local.
    if mpi and (not in_slurm_step(environ) or "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALNRANKS" in environ):
        return _process("mpi", _first_ancestor_without(mpi), environ)
    allocation = environ.get("SLURM_JOB_ID", "")
    if in_slurm_step(environ):
        return Launcher("slurm", f"slurm {allocation}.{environ.get('SLURM_STEP_ID')}")
    if "RANK" in environ and "MASTER_PORT" in environ:
        return Launcher("other", f"rendezvous {environ.get('MASTER_ADDR', '')}:{environ['MASTER_PORT']} {allocation}")
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing and (parent := multiprocessing.parent_process()):
        return _process("other", parent.pid, environ)
    marker = next((name for name in ("LOCAL_RANK", "RANK") if name in environ), None)
    return _process("other", _first_ancestor_without(marker) if marker else os.getpid(), environ)


def _process(kind: Kind, pid: int, environ: Mapping[str, str]) -> Launcher:
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    stat = procfs.stat_or_none(pid)  # the start time tells the launcher from a later process with the same pid
    # Containers that share the host's network share abstract sockets too, but not their pids.
    key = f"process {pid} {stat.started if stat else ''} {namespace}"
    return Launcher(kind, key, pid, command_options(pid, environ, _OPTIONS) if kind in ("torchrun", "mpi") else {})


def command_options(pid: int, environ: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """The launcher's options, from its command line or else from the PET_* variables that torchrun reads."""
    line, found = procfs.read_or_empty(f"/proc/{pid}/cmdline"), {}
    for name in names:
        given = re.search(rf"\0--{name.replace('_', '[-_]')}[=\0]([^\0]*)", line)
        value = given[1] if given else environ.get(f"PET_{name.upper()}")
        if value:
            found[name] = value
    return found


def _first_ancestor_without(variable: str) -> int:
    """A launcher sets `variable` for its ranks but not for itself, so it is the nearest ancestor that lacks it."""
    pid = os.getpid()
    for pid in procfs.ancestors(os.getpid()):
        if f"\0{variable}=" not in "\0" + procfs.read_or_empty(f"/proc/{pid}/environ"):
            break
    return pid
