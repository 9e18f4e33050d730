"""At which line of the user's code is a rank? The innermost frame outside Python, torch and this package tells."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from train_exporter.model.snapshot import Frame, Process, Rank, Thread

_USER, _LIBRARY, _RUNTIME = range(3)
_RUNTIME_FILE = re.compile(
    r"^<(?!stdin|ipython|python-input)|^$|/train_exporter/|-packages/torch/|/torchinductor_|/bin/[^/.]+$"
    r"|/torch/(autograd|cuda|distributed|multiprocessing|nn|optim|utils|_\w+|serialization)(/|\.py)"
)
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")  # what follows a graph break in a compiled function


@lru_cache(maxsize=4096)
def _origin(file: str) -> int:
    if _RUNTIME_FILE.search(file):
        return _RUNTIME
    if "/site-packages/" in file or "/dist-packages/" in file:
        return _LIBRARY
    return _RUNTIME if re.search(r"/lib(64)?/python3\.\d+t?/", file) else _USER


def _innermost(frames: Iterable[Frame], origin: int) -> Frame | None:
    frame = next((frame for frame in frames if _origin(frame.file) == origin), None)
    return frame and replace(frame, function=_RESUMED.sub(r"\1", frame.function), file=frame.file.rpartition("/")[2])


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The user's innermost frame. Failing that a library's, since the user's trainer may be installed as a package."""
    return _innermost(frames, _USER) or _innermost(frames, _LIBRARY)


def worker_own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """A forked loader worker's stack without the frames that it inherited from its parent."""
    return list(takewhile(lambda frame: frame.function != "_worker_loop", frames))


def worker_frame(worker: Process, libraries: bool = False) -> Frame | None:
    thread = main_thread(worker)
    frames = worker_own_frames(thread.frames) if thread else []
    return user_frame(frames) if libraries else _innermost(frames, _USER)


def main_thread(process: Process | None, native_id: int | None = None) -> Thread | None:
    if process is None or not process.threads:
        return None
    by_id = {thread.native_id: thread for thread in process.threads}
    return by_id.get(native_id or process.pid) or by_id.get(process.pid) or process.threads[0]


def training_thread(rank: Rank) -> Thread | None:
    return main_thread(rank.process, rank.training_thread)


def awaited_worker(rank: Rank) -> tuple[int, Process] | None:
    """The id and process of the loader worker whose batch the rank is waiting for."""
    if rank.phase != "input":
        return None
    if rank.awaited_worker is not None and 0 <= rank.awaited_worker < len(rank.workers):
        return rank.awaited_worker, rank.workers[rank.awaited_worker]
    # A loader that takes batches in any order waits for all of its workers.
    return next(((number, worker) for number, worker in enumerate(rank.workers) if worker_frame(worker)), None)


def where_stopped(rank: Rank) -> Frame | None:
    if rank.failure is not None:
        return user_frame(rank.failure.frames)
    awaited, thread = awaited_worker(rank), training_thread(rank)
    in_worker = worker_frame(awaited[1]) if awaited and not rank.frozen else None
    return in_worker or user_frame(thread.frames if thread else ())


def where_time_goes(ranks: Sequence[Rank], peers: Sequence[Rank], in_workers: bool) -> dict[int, Frame | None]:
    """By rank, the line at which it or its workers spend the most time that its peers do not."""
    usual = _shares([peer.process for peer in peers if peer.process])
    return {rank.rank: _costliest_line(rank, usual, in_workers) for rank in ranks}


def _costliest_line(rank: Rank, usual: Mapping[Frame, float], in_workers: bool) -> Frame | None:
    own = _shares(rank.workers, in_workers=True) if in_workers else {}
    if not own:
        own = _shares([rank.process] if rank.process else [])
        own = {frame: max(share - usual.get(frame, 0.0), 0.0) for frame, share in own.items()}
    by_function: dict[tuple[str, str], float] = defaultdict(float)
    for frame, share in own.items():
        by_function[frame.function, frame.file] += share
    if max(by_function.values(), default=0.0) < 0.1:
        return None
    return max(own, key=lambda frame: (by_function[frame.function, frame.file], own[frame]))


def _shares(processes: Sequence[Process], in_workers: bool = False) -> dict[Frame, float]:
    profiled = [process for process in processes if process.profile]
    shares: dict[Frame, float] = defaultdict(float)
    for process in profiled:
        for spot in process.profile:
            if frame := user_frame(worker_own_frames(spot.frames) if in_workers else spot.frames):
                shares[frame] += spot.share / len(profiled)
    return shares
