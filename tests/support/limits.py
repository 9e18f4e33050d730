"""Real limits for a job: a memory cgroup below the test's own, and a small file system in the job's own namespace."""

import os
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.support.waiting import wait_for

_numbers = count()


@contextmanager
def memory_cgroup():
    """Yields the variable by which programs/limits_kit.py finds it. The job must end inside the block."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = "memory" in paths
    top = Path("/sys/fs/cgroup/memory" if v1 else "/sys/fs/cgroup")
    own = top / paths["memory" if v1 else ""].lstrip("/")
    own = own if own.is_dir() else top  # a container may be shown only its own part of the tree
    own = Path(os.environ.get("TEST_CGROUP", own))
    folder = own / f"train-exporter-test-{os.getpid()}-{next(_numbers)}"
    if not v1:
        _delegate_memory(own)
    folder.mkdir()
    try:
        yield {"KIT_CGROUP": str(folder)}
    finally:
        wait_for(lambda: _remove(folder), what=f"{folder} to be empty")


def _delegate_memory(own):
    """In v2 a cgroup with processes cannot pass a controller down, and those of others are not ours to move."""
    if "memory" not in (own / "cgroup.subtree_control").read_text().split():
        try:
            (own / "cgroup.subtree_control").write_text("+memory")
        except OSError as error:
            raise AssertionError(
                f"{own} cannot pass down its memory controller; name one that can in TEST_CGROUP"
            ) from error


def _remove(folder):
    try:
        folder.rmdir()
    except OSError:
        return False
    return True


def small_disk(mebibytes):
    """A `prefix` for a job, whose folder `disk` is then a tmpfs that nobody else sees and that ends with the job."""
    mount = f'mkdir disk && mount -t tmpfs -o size={mebibytes}m tmpfs disk && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "sh"]


def share_left(incident, began_at, ended_at):
    """How much of the time from the start of the growth to the failure was left at the warning."""
    return (ended_at - incident["detected_at"]) / (ended_at - began_at)
