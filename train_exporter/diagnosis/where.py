"""At which line of the user's code is a rank? The innermost frame outside Python, torch and this package tells."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from train_exporter.model.snapshot import Frame, Process, Rank, Thread
from train_exporter.model.wording import place

_USER, _LIBRARY, _RUNTIME = range(3)
_RUNTIME_FILE = re.compile(
    r"^<(?!stdin|ipython|python-input)|^$|/train_exporter/|-packages/torch/|/torchinductor_|/bin/[^/.]+$"
)
# Outside site-packages a folder named torch may be the user's. It is PyTorch's if the stack has one of these files.
_IN_TORCH_CHECKOUT = re.compile(
    r"(.*/torch/)(distributed/distributed_c10d|nn/modules/module|autograd/graph|optim/optimizer|cuda/(__init__|streams)"
    r"|utils/data/(dataloader|_utils/worker)|serialization|_tensor|_ops|multiprocessing/spawn|_dynamo/eval_frame)\.py$"
)
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")  # what follows a graph break in a compiled function
_NAMELESS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_ARGUMENT_PARSERS = ("absl", "click", "fire", "hydra", "jsonargparse", "typer", "tyro")  # they call a trainer's main
_MODULE_CALL = Frame("_call_impl", "<torch>", 0)


@lru_cache(maxsize=4096)
def _origin(file: str) -> int:
    if _RUNTIME_FILE.search(file):
        return _RUNTIME
    if "/site-packages/" in file or "/dist-packages/" in file:
        return _LIBRARY
    return _RUNTIME if re.search(r"/lib(64)?/python3\.\d+t?/", file) else _USER


def _origins(frames: Sequence[Frame]) -> list[int]:
    origins = [_origin(frame.file) for frame in frames]
    own = (frame.file for frame, origin in zip(frames, origins, strict=True) if origin == _USER)
    if torch := tuple(found[1] for file in own if "/torch/" in file and (found := _IN_TORCH_CHECKOUT.match(file))):
        return [_RUNTIME if f.file.startswith(torch) else origin for f, origin in zip(frames, origins, strict=True)]
    return origins


def _package(frame: Frame) -> str:
    return frame.file.rpartition("-packages/")[2].partition("/")[0]


def _named(frames: Sequence[Frame], index: int) -> Frame:
    """The frame as people would name it: a comprehension by the function around it, and the file without its folder."""
    frame = frames[index]
    around = (each.function for each in frames[index:] if each.file == frame.file and each.function not in _NAMELESS)
    return Frame(_RESUMED.sub(r"\1", next(around, frame.function)), frame.file.rpartition("/")[2], frame.line)


def _innermost(frames: Sequence[Frame], *wanted: int) -> Frame | None:
    origins = _origins(frames)
    return next((_named(frames, origins.index(origin)) for origin in wanted if origin in origins), None)


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The user's innermost frame. Failing that a library's, since the user's trainer may be installed as a package."""
    return _innermost(frames, _USER, _LIBRARY)


def users_own_frame(frames: Sequence[Frame]) -> Frame | None:
    return _innermost(frames, _USER)


def _telling(frames: Sequence[Frame], origins: Sequence[int]) -> tuple[list[int], int | None]:
    """The indices of the few frames that tell the story, innermost first, and that of the outermost call of a module.

    They are the innermost that is not Python's or torch's, the user's own, and the one that runs the model. Outside a
    model, that last is the innermost of the outermost package, which is the trainer if that is installed with pip.
    """
    named = [index for index, origin in enumerate(origins) if origin != _RUNTIME]
    own = [index for index in named if origins[index] == _USER]
    in_libraries = [i for i in named if (not own or i < own[0]) and _package(frames[i]) not in _ARGUMENT_PARSERS]
    call = max((index for index, frame in enumerate(frames) if frame.function == _MODULE_CALL.function), default=None)
    if call is not None and named and named[0] < call:
        caller = [index for index in named if index > call]
    else:
        caller = [index for index in in_libraries if _package(frames[index]) == _package(frames[in_libraries[-1]])]
    return sorted({*named[:1], *own[:1], *caller[:1]}), call


def trail(frames: Sequence[Frame]) -> str:
    """Such as "forward (model.py:60), called from estimate_loss (train.py:224)". Empty if no frame can be named."""
    origins = _origins(frames)
    indices = _telling(frames, origins)[0]
    if not indices:
        return ""
    main = origins.index(_USER) if _USER in origins else indices[0]
    inner = "".join(f", inside {place(_named(frames, index))}" for index in reversed(indices) if index < main)
    outer = "".join(f", called from {place(_named(frames, index))}" for index in indices if index > main)
    return place(_named(frames, main)) + inner + outer


def nameable_frames(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """A stack with the same `trail`, but with no other frame and none of the user's folders."""
    origins = _origins(frames)
    indices, call = _telling(frames, origins)
    kept = {index: _named(frames, index) for index in indices}
    for index, frame in kept.items():
        if origins[index] == _LIBRARY:
            kept[index] = replace(frame, file=f".../site-packages/{_package(frames[index])}/{frame.file}")
    if call is not None and indices and indices[0] < call:
        kept[call] = _MODULE_CALL
    return tuple(kept[index] for index in sorted(kept))


def worker_own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """A forked loader worker's stack without the frames that it inherited from its parent."""
    return list(takewhile(lambda frame: frame.function != "_worker_loop", frames))


def child_own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The same for any other child that multiprocessing has forked."""
    return list(takewhile(lambda frame: frame.function != "_bootstrap", frames))


def worker_frame(worker: Process, libraries: bool = False) -> Frame | None:
    thread = main_thread(worker)
    frames = worker_own_frames(thread.frames) if thread else []
    return user_frame(frames) if libraries else users_own_frame(frames)


def main_thread(process: Process | None, native_id: int | None = None) -> Thread | None:
    if process is None or not process.threads:
        return None
    # A thread that is just being started has no frames yet, and still carries the id of the one that starts it.
    by_id = {thread.native_id: thread for thread in sorted(process.threads, key=lambda thread: bool(thread.frames))}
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
        return None if rank.failure.lost_worker else user_frame(rank.failure.frames)
    awaited, thread = awaited_worker(rank), training_thread(rank)
    frames = thread.frames if thread else ()
    # If the rank itself is in none of the user's code, the whole trainer is a package, so its worker's line counts.
    in_worker = worker_frame(awaited[1], not users_own_frame(frames)) if awaited and not rank.frozen else None
    return in_worker or user_frame(frames)


def where_time_goes(ranks: Sequence[Rank], peers: Sequence[Rank], in_workers: bool) -> dict[int, Frame | None]:
    """By rank, the line at which it or its workers spend the most time that its peers do not."""
    usual = _shares([peer.process for peer in peers if peer.process])
    return {rank.rank: _costliest_line(rank, usual, in_workers) for rank in ranks}


def _costliest_line(rank: Rank, usual: Mapping[Frame, float], in_workers: bool) -> Frame | None:
    own = _shares(rank.workers, in_workers=True) if in_workers else {}
    if not own:
        own = _shares([rank.process] if rank.process else [])
        own = {frame: max(share - usual.get(frame, 0.0), 0.0) for frame, share in own.items()}
    return next((line for line, _ in _by_function(own)), None)


def busiest_lines(processes: Sequence[Process], in_workers: bool) -> list[tuple[Frame, float]]:
    return _by_function(_shares(processes, in_workers))


def _by_function(shares: Mapping[Frame, float]) -> list[tuple[Frame, float]]:
    """Each function that takes a tenth of the time or more, as its costliest line and its share, the largest first."""
    functions = defaultdict(list)
    for frame in shares:
        functions[frame.function, frame.file].append(frame)
    found = [(max(lines, key=shares.__getitem__), sum(map(shares.__getitem__, lines))) for lines in functions.values()]
    return sorted((each for each in found if each[1] >= 0.1), key=lambda each: -each[1])


def _shares(processes: Sequence[Process], in_workers: bool = False) -> dict[Frame, float]:
    profiled = [process for process in processes if process.profile]
    shares: dict[Frame, float] = defaultdict(float)
    for process in profiled:
        for spot in process.profile:
            if frame := user_frame(worker_own_frames(spot.frames) if in_workers else spot.frames):
                shares[frame] += spot.share / len(profiled)
    return shares
