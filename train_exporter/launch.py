"""Which job a process belongs to, and which rank its launcher says it is."""

from __future__ import annotations

import hashlib
import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass

_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SCHEDULER_JOB = ("TRAINING_JOB_NAME", "JOBSET_NAME", "TORCHX_JOB_ID")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Launch:
    key: str  # shared by the job's ranks on this node, across elastic restarts, and by nobody else
    launcher_pid: int | None
    job: str
    multi_node: bool
    scheduled: bool  # under Slurm or Kubernetes
    attempt: int


def _number(environ: Mapping[str, str], *names: str) -> int | None:
    values = (environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _in_slurm_step(environ: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, but its commands are not that step's tasks."""
    return "SLURM_JOB_ID" in environ and (_number(environ, "SLURM_STEP_NUM_TASKS") or 0) > 1


def claimed_rank(environ: Mapping[str, str]) -> int | None:
    return _number(environ, *_RANK, *(["SLURM_PROCID"] if _in_slurm_step(environ) else []))


def claimed_local_rank(environ: Mapping[str, str]) -> int | None:
    return _number(environ, *_LOCAL_RANK, *(["SLURM_LOCALID"] if _in_slurm_step(environ) else []))


def claimed_world_size(environ: Mapping[str, str]) -> int | None:
    return _number(environ, *_WORLD_SIZE)


def claimed_local_size(environ: Mapping[str, str]) -> int | None:
    return _number(environ, *_LOCAL_SIZE)


def identify(environ: Mapping[str, str]) -> Launch:
    """`environ` is the environment from before the user's code could change it."""
    key, launcher_pid = _key(environ)
    multi_node = _multi_node(environ)
    return Launch(
        key=key,
        launcher_pid=launcher_pid,
        job=job_name(environ, _script(), key, multi_node),
        multi_node=multi_node,
        scheduled="SLURM_JOB_ID" in environ or "KUBERNETES_SERVICE_HOST" in environ,
        attempt=_number(environ, "TORCHELASTIC_RESTART_COUNT") or 0,
    )


def _key(environ: Mapping[str, str]) -> tuple[str, int | None]:
    multiprocessing = sys.modules.get("multiprocessing.process")
    parent = multiprocessing.parent_process() if multiprocessing else None
    if "TORCHELASTIC_RUN_ID" in environ:
        pid = _first_ancestor_without("TORCHELASTIC_RUN_ID")
    elif mpi := next((name for name in _RANK[1:] if name in environ and not _in_slurm_step(environ)), None):
        pid = _first_ancestor_without(mpi)
    elif _in_slurm_step(environ):
        return f"slurm {environ['SLURM_JOB_ID']}.{environ.get('SLURM_STEP_ID')}", None
    elif "RANK" in environ and "MASTER_PORT" in environ:
        return f"rendezvous {_rendezvous(environ)}", None
    elif parent is not None:
        pid = parent.pid
    elif marker := next((name for name in ("LOCAL_RANK", "RANK") if name in environ), None):
        pid = _first_ancestor_without(marker)
    else:
        pid = os.getpid()
    # Containers that share the host's network share abstract sockets too, but not their pids.
    return f"process {pid} {_stat(pid)[19:20]} {_pid_namespace()}", pid


def _stat(pid: int) -> list[str]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def _pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def ancestors(pid: int) -> list[int]:
    found = []
    while (stat := _stat(pid)) and (pid := int(stat[1])) > 0:
        found.append(pid)
    return found


def _first_ancestor_without(variable: str) -> int:
    pid = os.getpid()
    for pid in ancestors(os.getpid()):
        try:
            with open(f"/proc/{pid}/environ", "rb") as file:
                if f"\0{variable}=".encode() not in b"\0" + file.read():
                    break
        except OSError:
            break
    return pid


def _rendezvous(environ: Mapping[str, str]) -> str:
    return f"{environ.get('MASTER_ADDR', '')}:{environ.get('MASTER_PORT', '')}"


def _multi_node(environ: Mapping[str, str]) -> bool:
    world_size, local_size = claimed_world_size(environ) or 1, claimed_local_size(environ)
    if local_size is not None:
        return world_size > local_size
    if _in_slurm_step(environ):
        return (_number(environ, "SLURM_STEP_NUM_NODES") or 1) > 1
    return world_size > 1 and environ.get("MASTER_ADDR", "localhost") not in _LOOPBACK


def _script() -> str:
    path = getattr(sys.modules.get("__main__"), "__file__", None) or "python"
    folder, name = os.path.split(os.path.splitext(path)[0])
    return os.path.basename(folder) if name == "__main__" else name


def job_name(environ: Mapping[str, str], script: str, key: str, multi_node: bool) -> str:
    """The same on every node of a job, and different for each run."""
    run_id = environ.get("TORCHELASTIC_RUN_ID", "none")
    if "SLURM_JOB_ID" in environ:
        name = f"{environ.get('SLURM_JOB_NAME', script)}-{environ['SLURM_JOB_ID']}"
        step = _number(environ, "SLURM_STEP_ID") or 0
        name += f".{step}" if 0 < step < 2**31 else ""  # Slurm's own steps have numbers above that
    elif scheduler_name := next((environ[name] for name in _SCHEDULER_JOB if environ.get(name)), None):
        name = scheduler_name
    elif "KUBERNETES_SERVICE_HOST" in environ and (pod_name := _kubernetes_job(environ, multi_node)):
        name = pod_name
    elif multi_node:
        shared = run_id if run_id != "none" else environ.get("PMIX_NAMESPACE") or _rendezvous(environ)
        name = f"{script}-{digest(shared)[:6]}"
    else:
        name = f"{script}-{digest(socket.gethostname() + key)[:6]}"
    return "".join(char if char.isprintable() else "?" for char in name[:200])


def _kubernetes_job(environ: Mapping[str, str], multi_node: bool) -> str | None:
    """The pod's name without its replica. On several nodes that is the first pod's, which all of them know."""
    host = environ.get("HOSTNAME", "")
    if multi_node:
        host = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR", "")
        host = environ.get("HOSTNAME", "") if host in _LOOPBACK else host
    if not re.match(r"[a-z]", host) or ":" in host:
        return None
    return re.sub(r"(-(master|worker|node|launcher))?(-\d+){1,2}$", "", host.partition(".")[0])


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
