"""Ordinary things that scripts do. Each case returns what it saw, which must be the same with us as without us."""

# ruff: noqa: E402
import faulthandler
import os
import signal

# The script sets these up before it imports torch.
terminations, children_reported = [], []
signal.signal(signal.SIGTERM, lambda *_: terminations.append(True))
faulthandler.register(signal.SIGTERM, file=(dump := open("dump", "w")), chain=True)  # noqa: SIM115

import collections.abc as abc
import copy
import enum
import inspect
import io
import itertools
import pickle
import re
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from kit import report
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, IterableDataset

import train_exporter


def case_no_child_or_sigchld():
    """This case comes first, so that its batch is what makes the process a rank."""
    signal.signal(signal.SIGCHLD, lambda *_: children_reported.append(True))
    list(DataLoader(torch.ones(1)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return children_reported, outcome(os.wait)


def case_threads():
    return [thread.name for thread in threading.enumerate()], threading.active_count()


def case_no_warning_at_a_fork():
    """From Python 3.12, `os.fork` warns if the kernel counts a second thread."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return len(seen)


def case_native_handler():
    signal.raise_signal(signal.SIGTERM)
    return terminations, os.path.getsize("dump") > 0


def case_alarms_in_short_epochs():
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    loader, caught = DataLoader(torch.ones(4), batch_size=4), 0
    for attempt in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005 + attempt * 5e-7)
            end = time.monotonic() + 5
            while time.monotonic() < end:
                list(loader)
        except TimeoutError:
            caught += 1
    return caught


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        yield self.epoch

    def __repr__(self):
        return f"Stream({self.epoch})"


def case_watch():
    watch, stream = train_exporter.watch, Stream()
    watched = watch(stream)
    watched.epoch = 5
    copied = copy.copy(watched)
    copied.epoch = 6
    with watch(io.StringIO("a\nb\n")) as file:
        lines = [next(file), file.readline()]
    generator = watch(number for number in range(3))
    return [
        [stream.epoch, list(watched), list(copied), list(DataLoader(watched, batch_size=None))],
        [list(pickle.loads(pickle.dumps(watched))), list(copy.deepcopy(watched)), repr(watched), vars(watched)],
        [lines, file.closed, next(generator), generator.send(None), iter(generator) is generator],
        [isinstance(watched, kind) for kind in (Stream, abc.Sized, abc.Iterator, abc.Hashable, abc.Callable)],
        [len(watch(iter(DataLoader(torch.ones(8))))), isinstance(watch(DataLoader([1])), DataLoader)],
        [watch([1, 2]) == [1, 2], bool(watch([])), 2 in watch([2]), watch([1]) + watch([2]), watch(range(5))[-1]],
        [outcome(lambda: len(watched))[0], outcome(lambda: hash(watch([])))[0], list(reversed(watch([1, 2])))],
    ]


def case_watch_under_other_libraries():
    watch = train_exporter.watch
    loader = watch(DataLoader([1, 2]))
    return [
        [list(branch) for branch in itertools.tee(watch(number for number in range(2)))],
        len(type(loader)(loader.dataset, batch_size=2)),  # as Lightning rebuilds a loader
        repr(watch(enum.Enum("Split", "TRAIN TEST"))),
    ]


def saves(tensor: torch.Tensor):
    torch.save(tensor, "/dev/null")
    return tensor


def case_torchscript_calls_save():
    return torch.jit.script(saves)(torch.ones(1)).item()


def case_signatures():
    return [
        [inspect.getfullargspec(function).args, inspect.getfullargspec(function).kwonlyargs]
        for function in (torch.load, torch.save, dist.init_process_group, dist.destroy_process_group, dist.new_group)
    ]


def case_whom_a_warning_of_load_names():
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), file := io.BytesIO())
    file.seek(0)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.load(file, weights_only=False)
    return [warning.filename for warning in seen]


def case_whole_graph():
    def function(tensor):
        with train_exporter.phase("forward"):
            tensor = tensor.sin()
        train_exporter.step(samples=4)
        return sum(tensor + number for number in train_exporter.watch([1, 2]))

    return torch.compile(function, fullgraph=True, backend="eager")(torch.ones(1)).item()


def case_phase_as_a_decorator_in_a_whole_graph():
    class Model(torch.nn.Module):
        @train_exporter.phase("forward")
        def forward(self, tensor):
            return tensor.sin()

    return torch.compile(Model(), fullgraph=True, backend="eager")(torch.ones(1)).item()


def case_phase_in_a_compiled_branch():
    def branch(tensor):
        with train_exporter.phase("branch"):
            return tensor.sin()

    def function(tensor):
        return torch.cond(tensor.sum() > 0, branch, lambda tensor: tensor.cos(), (tensor,))

    return torch.compile(function, backend="eager")(torch.ones(1)).item()


def case_watch_in_compiled_code():
    def function(given):
        return sum(tensor.sin() for tensor in [*given, *train_exporter.watch([torch.ones(1)])]) + len(given)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        total = torch.compile(function, backend="eager")(train_exporter.watch([torch.ones(1)]))
    return total.item(), [str(warning.message) for warning in seen]


def case_tensors_of_ops_awaited_through_futures():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with ThreadPoolExecutor(1) as side:
        return few_tensors_stay_alive(), side.submit(few_tensors_stay_alive).result()


def few_tensors_stay_alive():
    storages, most = [], 0
    for _ in range(60):
        shard = torch.ones(1000)
        storages.append(StorageWeakRef(shard.untyped_storage()))
        dist.all_reduce(shard, async_op=True).get_future().wait()
        del shard
        most = max(most, sum(not storage.expired() for storage in storages))
    return most < 10  # gloo's own threads hold a few for a moment


def case_tracebacks():
    def broken():
        yield {}["key"]

    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    return [
        outcome(mistake)
        for mistake in (
            lambda: dist.all_reduce(torch.ones(2, dtype=torch.uint16)),
            lambda: dist.all_reduce(torch.ones(2), async_op=True).wait("no timeout"),
            lambda: dist.group.WORLD.monitored_barrier(timedelta(1), "no flag"),
            lambda: dist.init_process_group("gloo"),
            lambda: dist.destroy_process_group("no group"),
            lambda: torch.ones(2).sum().backward(),
            lambda: list(DataLoader([None])),
            lambda: list(train_exporter.watch(broken())),
            lambda: train_exporter.watch([]).missing,
            lambda: setattr(train_exporter.watch([]), "missing", 1),
            lambda: signal.raise_signal(signal.SIGALRM),
            lambda: sys.exit(0),
            lambda: torch.load("missing"),
            lambda: torch.save(lambda: None, io.BytesIO()),
            lambda: signal.raise_signal(signal.SIGINT),
            lambda: signal.signal(signal.SIGKILL, print),
        )
    ]


def case_traceback_of_a_worker():
    class Broken(IterableDataset):
        def __iter__(self):
            raise LookupError

    try:
        list(DataLoader(Broken(), num_workers=1))
    except LookupError as error:
        return re.findall(r", in (\w+)", str(error))


def outcome(action):
    """The type of what `action` raises, and the functions in its traceback, without the dispatcher's own."""
    try:
        return ["returned", action()]
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        return [type(error).__name__, [frame.name for frame in frames if not frame.filename.endswith("_ops.py")]]


if __name__ == "__main__":
    report("cases", {name: outcome(case) for name, case in list(globals().items()) if name.startswith("case_")}, 0)
