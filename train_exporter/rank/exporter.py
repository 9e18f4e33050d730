"""The exporter in one process: installs the probes, and makes the process a rank once it acts like one."""

from __future__ import annotations

import atexit
import os
import resource
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.launch.identity import identify
from train_exporter.model.vocabulary import PROBES
from train_exporter.rank import signals
from train_exporter.rank.housekeeping import Housekeeper
from train_exporter.rank.patching import Patches
from train_exporter.rank.probes import backward, checkpoints, compiling, device, endings, garbage, groups, loader, steps
from train_exporter.rank.probes.collectives import waits
from train_exporter.rank.probes.cuda import clock, graphs
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.watcher_connection import WatcherConnection
from train_exporter.settings import Settings, load, misspelt_variables
from train_exporter.system.descriptors import above_stdio
from train_exporter.system.sockets import RUN_VARIABLE
from train_exporter.system.terminal import warn

_SPARE_DESCRIPTORS = 32
_TORCH_PROBES = (
    ("lifecycle", signals.install),
    ("compile", compiling.install),
    ("steps", steps.install),
    ("backward", backward.install),
    ("loader", loader.install),
    ("collectives", groups.install),
    ("collectives", waits.install),
    ("device", graphs.install),
    ("device", clock.install),
    ("checkpoints", checkpoints.install),
)
_TRACE_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def _tracing() -> bool:
    if not any(os.environ.get(name) for name in _TRACE_VARIABLES):
        return False
    from train_exporter.otlp_settings import read_config

    return "traces" in read_config(os.environ).protocols


def _check_spare_descriptors() -> None:
    """We keep three open, which a process near its limit may need itself."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < 1 << 16 and limit - len(os.listdir("/proc/self/fd")) < _SPARE_DESCRIPTORS:
        raise OSError(f"this process is near its limit of {limit} open files, so the exporter stays off")


class Exporter:
    """Hooks read `recorder`, and call `activate()` while it is None."""

    _was_rank = 0  # the process in which an earlier exporter has run, whose time so far was no start-up

    def __init__(
        self,
        patches: Patches,
        initial_environ: Mapping[str, str],
        given: Mapping[str, object],
        serve_on_thread: Callable[[Any], Any],
    ) -> None:
        self.patches = patches
        self.recorder: Recorder | None = None
        self.settings = Settings()
        self.torch: Any = None
        self.work_before_activation = 0.0
        self.sees_backward = False
        self.tracing = _tracing()
        self._initial_environ, self._given, self._serve_on_thread = initial_environ, given, serve_on_thread
        self._started_at = monotonic() if Exporter._was_rank == os.getpid() else endings.process_start()
        self._passive = self._stopped = False
        self._activating = threading.Lock()
        self._housekeeper: Housekeeper | None = None
        self._errors: dict[str, int] = {}
        forked = weakref.WeakMethod(self._forked)  # a fork handler can never be removed
        os.register_at_fork(after_in_child=lambda: (handler := forked()) and handler())

    def hook_torch(self, torch: Any) -> None:
        self.torch = torch
        for probe, install in _TORCH_PROBES:
            with self.guard(probe):
                install(self, torch)
        with self.guard("collectives"):
            groups.adopt_existing(self)

    def activate(self, joining: str = "", rank: int | None = None) -> Recorder | None:
        """`joining` is the address at which the process is about to meet other ranks, as `rank`."""
        if self._passive or not self._activating.acquire(blocking=False):
            return self.recorder
        try:
            self._passive = True
            if not loader.in_worker(self.torch):
                with self.guard("watcher"):
                    self._become_rank(joining, rank)
        finally:
            self._activating.release()
        return self.recorder

    def _become_rank(self, joining: str, rank: int | None) -> None:
        _check_spare_descriptors()
        self.settings, problems = load(os.environ, self._given)
        if RUN_VARIABLE not in os.environ:  # `run` has pointed them out
            problems += misspelt_variables(os.environ)
        with above_stdio():
            recorder = Recorder(Board(), self._started_at, _tracing())
        if self.work_before_activation:
            recorder.worked = self.work_before_activation
            recorder.begin_training(recorder.worked)
        groups.publish_identity(recorder, self.torch, rank)  # under serve=rank, it decides the port
        launch = identify(self._initial_environ, joining)
        if not launch.name_agreed and self.settings.job is None:
            problems.append("other nodes may give this job another name, and so count as another job; set `--job`")
        link = WatcherConnection(launch, self.settings, problems, recorder.board, self._serve_on_thread)
        self._housekeeper = Housekeeper(recorder, link, self.failed)
        self.recorder = recorder
        for probe, count in self._errors.items():
            recorder.slots[layout.PROBE_ERRORS + PROBES.index(probe)] = count
        atexit.register(self._shut_down)
        self._housekeeper.start()
        with self.guard("lifecycle"):
            endings.install(self, recorder)
            garbage.install(self, recorder)
        with self.guard("device"):
            device.publish_hints(recorder)

    def failed(self, probe: str, error: BaseException) -> None:
        """Logs a probe's first failure, and counts all."""
        if signals.raised_by_handler(error):
            raise error
        self._errors[probe] = count = self._errors.get(probe, 0) + 1
        if self.recorder is not None:
            self.recorder.slots[layout.PROBE_ERRORS + PROBES.index(probe)] = count
        if count == 1:
            version = getattr(self.torch, "__version__", "none")
            warn(f"{probe}: {type(error).__name__}: {error} (torch {version}); training is not affected")

    @contextmanager
    def guard(self, probe: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(probe, error)

    def returned(self, error: BaseException | None) -> None:
        """The process's own code has come to its end, with this exception or none."""
        if (recorder := self.recorder) is not None:
            with self.guard("lifecycle"):
                endings.record(recorder, error)
            if "multiprocessing.process" in sys.modules and endings.in_child_process():
                self._shut_down()  # it may leave by os._exit

    def stop(self) -> None:
        self._stopped = self._passive = True
        if self.recorder is not None:
            self.recorder.slots[layout.STOPPED_AT], Exporter._was_rank = monotonic(), os.getpid()
            self._shut_down()

    def _shut_down(self) -> None:
        recorder, self.recorder = self.recorder, None
        housekeeper, self._housekeeper = self._housekeeper, None
        atexit.unregister(self._shut_down)
        if recorder is None or housekeeper is None:
            return
        with self.guard("lifecycle"):
            housekeeper.stop()
            for action in recorder.on_end:
                action()
            if recorder.device is not None:
                recorder.device.flush(False)
            if recorder.ledger is not None:
                recorder.ledger.close()
            recorder.board.close()

    def _forked(self) -> None:
        recorder, self.recorder = self.recorder, None
        housekeeper, self._housekeeper = self._housekeeper, None
        self._passive, self._activating = self._stopped, threading.Lock()
        self._started_at, self._errors, self.work_before_activation = monotonic(), {}, 0.0
        if recorder is not None and housekeeper is not None:
            with self.guard("lifecycle"):
                recorder.board.disown()
                if recorder.device is not None:
                    recorder.device.abandon()
                housekeeper.link.forked()
                for action in recorder.on_end:
                    action()
                if recorder.ledger is not None:
                    recorder.ledger.abandon()
