"""Which job a process belongs to, and which rank its launcher says it is."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from train_exporter.launch.job_names import job_name
from train_exporter.launch.launchers import LOOPBACK, MPI_RANK, Launcher, find_launcher, in_slurm_step, number


@dataclass(frozen=True)
class Launch:
    key: str  # shared by the job's ranks on this node, across elastic restarts, and by nobody else
    launcher_pid: int | None
    job: str
    multi_node: bool
    scheduled: bool  # whether the job runs under Slurm or Kubernetes
    attempt: int  # how many times torchrun or Slurm has restarted the job
    name_agreed: bool = True  # False if other nodes may give the job another name


def claimed_rank(environ: Mapping[str, str]) -> int | None:
    return number(environ, "RANK", *MPI_RANK, *(["SLURM_PROCID"] if in_slurm_step(environ) else []))


def claimed_local_rank(environ: Mapping[str, str]) -> int | None:
    slurm = ["SLURM_LOCALID"] if in_slurm_step(environ) else []
    return number(environ, "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", *slurm)


def claimed_world_size(environ: Mapping[str, str]) -> int | None:
    return number(environ, "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def claimed_local_size(environ: Mapping[str, str]) -> int | None:
    return number(environ, "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def identify(environ: Mapping[str, str], joining: str = "", script: str = "") -> Launch:
    """Finds this process's job from its environment at start-up, and the HOST:PORT of the store it is `joining`."""
    launcher = find_launcher(environ)
    if joining and launcher.pid == os.getpid() and not _starts_own_ranks(environ):
        # Ranks that were started by hand, with their numbers as arguments, share nothing but this address.
        host, _, port = joining.rpartition(":")
        environ = {**environ, "RANK": "0", "MASTER_ADDR": host or "localhost", "MASTER_PORT": port}
        launcher = find_launcher(environ)
    multi_node = _multi_node(environ, launcher)
    job, name_agreed = job_name(environ, launcher, script or _script(), multi_node)
    return Launch(
        key=launcher.key,
        launcher_pid=launcher.pid,
        job=job,
        multi_node=multi_node,
        scheduled="SLURM_JOB_ID" in environ or "KUBERNETES_SERVICE_HOST" in environ,
        attempt=sum(number(environ, name) or 0 for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")),
        name_agreed=name_agreed,
    )


def _starts_own_ranks(environ: Mapping[str, str]) -> bool:
    """Whether this process starts the other ranks, as Lightning's rank 0 does. They then take it as their launcher."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    has_children = multiprocessing is not None and bool(multiprocessing._children)
    return has_children or os.environ.get("LOCAL_RANK") != environ.get("LOCAL_RANK")


def _multi_node(environ: Mapping[str, str], launcher: Launcher) -> bool:
    world_size, local_size = claimed_world_size(environ) or 1, claimed_local_size(environ)
    if local_size is not None:
        return world_size > local_size or launcher.may_resize
    if in_slurm_step(environ):
        return (number(environ, "SLURM_STEP_NUM_NODES") or 1) > 1
    if "SM_HOSTS" in environ:  # SageMaker lists the hosts in JSON
        return "," in environ["SM_HOSTS"]
    return world_size > 1 and environ.get("MASTER_ADDR", "localhost") not in LOOPBACK


def _script() -> str:
    path = getattr(sys.modules.get("__main__"), "__file__", None) or "python"
    folder, name = os.path.split(os.path.splitext(path)[0])
    return os.path.basename(folder) if name == "__main__" else name
