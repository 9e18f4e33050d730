"""Sets up the following of a rank's ops when it first has a process group, and takes it down again."""

from time import monotonic
from typing import Any

from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives import hooks
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.collectives.kernels import Kernels
from train_exporter.rank.probes.collectives.polling import Poller
from train_exporter.rank.probes.cuda.clock import DeviceClock
from train_exporter.rank.recorder import Recorder


class Observer:
    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._calls = calls = Calls(context, recorder)
        self.communicators = calls.tracker.communicators
        self._poller = Poller(calls)
        self._hooks = hooks.Hooks(context, calls) if hooks.are_offered(context.torch) else None
        kernels = Kernels(context, calls)
        with context.guard("collectives"):
            kernels.register_for_waits()
            if self._hooks is None:
                kernels.register_for_ops()
        recorder.parts |= {Observer: self, Calls: calls}
        recorder.tasks.append(("collectives", self._poller.poll))
        recorder.on_close += lambda: self.before_destroy(None), kernels.remove
        recorder.on_fork.append(kernels.remove)

    def watch(self, group: Any) -> None:
        """Hooks are added to each group. Kernels see all groups without this."""
        if self._hooks is not None and self.communicators.is_supported(group):
            self._hooks.add(group)

    def before_destroy(self, group: Any) -> None:
        """Collects the last results of a group that is about to be destroyed. None stands for all groups."""
        self._poller.finish_completed(monotonic())
        if clock := self._calls.recorder.part(DeviceClock):
            clock.flush(keep_timing=True)
        if self._hooks is not None:
            self._hooks.remove(group)
        self.release(group)

    def release(self, group: Any) -> None:
        """Drops our references to a group and its ops. This calls neither torch nor CUDA, so it suits an abort too."""
        tracker = self._calls.tracker
        self.communicators.remove(None if group is None else id(group))
        self._calls.device_ops.latest = tracker.last_in_backward = None
        for op in list(tracker.pending):
            if op.communicator.backend is not None:
                continue
            if op.communicator.on_gpu and op.is_done:
                # NCCL runs what it has queued before it shuts down, so the op is counted. It may still hang there.
                tracker.finish(op, monotonic(), completed=False)
            else:
                tracker.drop(op)
        self._poller.publish(monotonic())


def observer_of(context: Context, recorder: Recorder) -> Observer:
    return recorder.part(Observer) or Observer(context, recorder)
