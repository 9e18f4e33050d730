"""A synthetic NCCL for machines without a GPU, modelled on ProcessGroupNCCL.cpp and FlightRecorderDetail.hpp.

It sits below all that the exporter hooks: in the dispatcher's CPU kernels, which DDP's reducer reaches too, and behind
the real ProcessGroup. Calls return at once. What runs the ops, and when, is for a subclass to say.
"""

import json
import os
import queue
import threading
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch

c10d = torch._C._distributed_c10d


@dataclass(eq=False)
class Launched:
    backend: "Backend"
    number: int
    entry: dict
    run: object  # does the op on the backend underneath
    seconds: float | None = None  # set once it has run


class Backend:
    """What ProcessGroupNCCL shows to Python, and its counters."""

    supports_coalescing = True

    def __init__(self, real, uid):
        self.real, self.uid = real, uid
        self.collectives = self.transfers = 0
        self.enqueued = self.completed = -1
        self.batch = None
        self.connected = False

    def name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.collectives

    def __getattr__(self, name):
        return getattr(self.real, name)


class Nccl:
    def __init__(self, recorder=True):
        self.recorder, self.capturing, self.dumps = recorder, False, []
        self.blocking_wait = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self.open, self._entries, self._recorded, self._backends = [], [], {}, {}
        self._undo = ExitStack()
        self._get_backend, allreduce, wait = c10d.ProcessGroup._get_backend, c10d.ProcessGroup.allreduce, c10d.Work.wait

        def null_unless_async(group, tensors, options):  # since torch 2.8
            work = allreduce(group, tensors, options)
            return work if self.blocking_wait or getattr(options, "asyncOp", True) else None

        for owner, name, value in (
            (c10d.ProcessGroup, "_get_backend", lambda group, device: self.backend(group)),
            (c10d.ProcessGroup, "allreduce", null_unless_async),
            (c10d.ProcessGroup, "_start_coalescing", lambda group, device: setattr(self.backend(group), "batch", [])),
            (c10d.ProcessGroup, "_end_coalescing", lambda group, device: self._end_batch(self.backend(group))),
            (c10d.Work, "wait", lambda work, *args: (self.blocking_wait and self.synchronize()) or wait(work, *args)),
            (c10d, "_dump_nccl_trace_json", self._dump),
            (torch.cuda.CUDAGraph, "capture_begin", lambda graph: setattr(self, "capturing", True)),
            (torch.cuda.CUDAGraph, "capture_end", lambda graph: setattr(self, "capturing", False)),
        ):
            self._undo.enter_context(mock.patch.object(owner, name, value, create=True))
        library = torch.library.Library("c10d", "IMPL")
        self._undo.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for name in ("allreduce_", "broadcast_", "allgather_", "barrier", "send", "recv_"):
                library.impl(name, getattr(self, f"_{name.rstrip('_')}"), "CPU")

    def remove(self):
        self._undo.close()

    def connect(self):
        """The lazy set-up of a communicator, inside a group's first call."""

    def start(self, launched):
        """An op has been put on the stream."""

    def synchronize(self):
        """The host waits for the stream."""

    def backend(self, group):
        if group.group_name not in self._backends:
            real = self._get_backend(group, torch.device("cpu"))
            self._backends[group.group_name] = Backend(real, uid=len(self._backends) + 7)  # ids are the process's own
        return self._backends[group.group_name]

    def retire(self):
        """One pass of the watchdog."""
        for launched in [launched for launched in self.open if launched.seconds is not None]:
            launched.entry["retired"] = True
            if os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1":
                launched.entry["duration_ms"] = launched.seconds * 1000
            launched.backend.completed = launched.number
            self.open.remove(launched)

    def _allreduce(self, tensors, group, *options):
        copy = tensors[0].clone()  # the caller reads the tensor at once, where a stream would make it wait
        self._collective(group, "all_reduce", lambda real: real.allreduce([copy]))
        return tensors, _work(tensors).boxed()

    def _broadcast(self, tensors, group, root, *options):
        self._collective(group, "broadcast", lambda real: real.broadcast(tensors[0], root), result_needed=True)
        return tensors, _work(tensors).boxed()

    def _allgather(self, outputs, inputs, group, *options):
        self._collective(group, "all_gather", lambda real: real.allgather(outputs, inputs), result_needed=True)
        return outputs, _work(inputs).boxed()

    def _barrier(self, tensor, group, *options):
        self._collective(group, "all_reduce_barrier", lambda real: real.allreduce([torch.ones(1)]), result_needed=True)
        return _work([]).boxed()

    def _send(self, tensors, group, peer, tag):
        return self._transfer(group, f"send ->{peer}", lambda real: real.send(tensors, peer, tag))

    def _recv(self, tensors, group, peer, tag):
        return self._transfer(group, f"recv <-{peer}", lambda real: real.recv(tensors, peer, tag))

    def _collective(self, group, title, run, result_needed=False):
        backend = self.backend(c10d.ProcessGroup.unbox(group))
        backend.collectives += 1
        self._connect(backend)
        if not self.capturing:
            self._enqueue(backend, backend.collectives, self._record(backend, title, False), [run])
        if result_needed:
            self.synchronize()

    def _transfer(self, group, title, run):
        backend = self.backend(c10d.ProcessGroup.unbox(group))
        backend.transfers += not backend.batch  # once for a whole batch
        self._connect(backend)
        entry = self._record(backend, title, True)
        if backend.batch is not None:
            backend.batch.append(run)  # and its entry is never retired
        elif not self.capturing:
            self._enqueue(backend, backend.transfers, entry, [run])
        return _work([]).boxed()

    def _end_batch(self, backend):
        runs, backend.batch = backend.batch, None
        self._enqueue(backend, backend.transfers, self._record(backend, "coalesced", False), runs)
        return _work([])

    def _connect(self, backend):
        if not backend.connected:
            self.connect()
            backend.connected = True

    def _record(self, backend, title, is_p2p):
        entry = {
            "record_id": len(self._entries),
            "pg_id": backend.uid,
            "collective_seq_id": backend.collectives,
            "p2p_seq_id": backend.transfers,
            "profiling_name": f"nccl:{title}",
            "is_p2p": is_p2p,
            "retired": False,
        }
        if self.recorder:
            self._entries.append(entry)
            self._recorded[backend.uid] = backend
        return entry

    def _enqueue(self, backend, number, entry, runs):
        def run():
            for work in [each(backend.real) for each in runs]:
                work.wait()

        launched = Launched(backend, number, entry, run)
        if not self.blocking_wait:  # which has no watchdog
            backend.enqueued = number
            self.open.append(launched)
        self.start(launched)

    def _dump(self, include_collectives, only_active):
        self.dumps.append(include_collectives)
        status = {
            str(uid): {
                "last_enqueued_collective": str(backend.enqueued),
                "last_started_collective": "-1",
                "last_completed_collective": str(backend.completed),
            }
            for uid, backend in list(self._recorded.items())
        }
        entries = {"entries": self._entries[-2000:]} if include_collectives and self._entries else {}
        return json.dumps({**entries, "pg_config": {}, "pg_status": status, "version": "2.10"}).encode()


def _work(result):
    """NCCL marks an op's future complete when it enqueues it."""
    future = torch.futures.Future()
    future.set_result(result)
    return c10d._create_work_from_future(future)


class OverGloo(Nccl):
    """A thread is the stream: it runs each op on real gloo, so an op ends only once the peers have reached it."""

    def __init__(self):
        super().__init__()
        self._stream = queue.Queue()
        for target in (self._run_stream, self._watch):
            threading.Thread(target=target, daemon=True).start()

    def start(self, launched):
        self._stream.put(launched)

    def synchronize(self):
        while self._stream.unfinished_tasks:
            os.sched_yield()  # CUDA spins

    def item(self, tensor):
        self.synchronize()
        return tensor.item()

    def _run_stream(self):
        while True:
            launched = self._stream.get()
            began = time.monotonic()
            launched.run()
            launched.seconds = time.monotonic() - began
            self._stream.task_done()

    def _watch(self):
        while True:
            time.sleep(0.1)
            self.retire()
