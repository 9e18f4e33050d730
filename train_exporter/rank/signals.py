"""Keeps the job's signal handlers acting as they would without us, and notes when the job is told to stop.

Python runs a handler in whatever Python code comes next, which may be ours. An exception from it would there do one of
three kinds of harm. While we attach, it would leave us half installed, so the handler is put off until we are done.
Our hooks are the only Python inside DDP's reducer, where it would leave a reduction half done, so the handler is put
off until the backward pass ends. Elsewhere our error handling would swallow it, so that asks `raised_by_handler`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from train_exporter.rank.wrapping import hide_our_frames, is_ours

_STOPPING = (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP)
_CALLED_FROM_CPP = (f"{__package__}.probes.collectives.hooks", f"{__package__}.probes.collectives.kernels")
_SIGACTION_BYTES = 256  # more than `struct sigaction` takes on any Linux


class Signals:
    def __init__(self) -> None:
        self.on_stopping: Callable[[], object] = lambda: None  # told of each signal that asks the job to end
        self.on_hook_cut_short: Callable[[], object] = lambda: None  # a handler has raised inside our own code
        self.in_backward: Callable[[], bool] = lambda: False
        self.postponed: list[tuple[_Relay, int, FrameType | None]] = []
        self._attaching: list[int] = []  # the threads that are inside `attaching`
        self._set_handler, self._get_handler = _signal.signal, _signal.getsignal

    def install(self, replace: Callable[[Any, str, Any], None]) -> Callable[[], None]:
        """Puts a relay in place of each of the job's handlers, unseen by `signal.getsignal`. Returns the undo.

        If a handler cuts this short, it may be called again.
        """
        # The `signal` module looks these up at each call, so patching them covers `from signal import signal` too.
        replace(_signal, "signal", self._signal)
        replace(_signal, "getsignal", lambda number: _plain(self._get_handler(number)))
        self._convert_installed(self._relayed)
        return lambda: self._convert_installed(_plain)

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Handlers that would run on this thread wait for the end of the block, which must take a bounded time."""
        self._attaching.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._attaching.remove(thread)
            if self.postponed and not _has_child_to_report():  # a SIGCHLD was then that of the watcher's starter
                self.postponed[:] = [call for call in self.postponed if call[1] != _signal.SIGCHLD]
            self.run_postponed()

    def raise_later(self, error: BaseException) -> None:
        """Treats what a handler raised before it had a relay as if that handler had been put off."""

        def raise_again(*_: object) -> None:
            raise error

        self.postponed.append((_Relay(raise_again, self), 0, None))

    def must_wait(self, frame: FrameType | None) -> bool:
        return threading.get_ident() in self._attaching or (self.in_backward() and _is_called_from_cpp(frame))

    def run_postponed(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:  # Python runs handlers on no other
            calls, self.postponed[:] = self.postponed[:], []
            _run_all(calls)

    def _signal(self, number: int, handler: Any, /) -> Any:
        try:
            return _plain(self._set_handler(number, self._relayed(handler)))
        except BaseException as error:
            hide_our_frames(error)
            raise

    def _relayed(self, handler: Any) -> Any:
        return _Relay(_plain(handler), self) if callable(handler) else handler

    def _convert_installed(self, convert: Callable[[Any], Any]) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        sigaction, native = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
        for number in _signal.valid_signals():
            if (handler := convert(self._get_handler(number))) is not self._get_handler(number):
                # Setting a Python handler also resets the kernel's entry, which native code such as `faulthandler`
                # or `signal.siginterrupt` may have changed since.
                sigaction(number, None, native)
                try:
                    self._set_handler(number, handler)
                finally:
                    sigaction(number, native, None)


class _Relay:
    def __init__(self, handler: Callable[[int, FrameType | None], Any], signals: Signals) -> None:
        self.handler, self._signals = handler, signals

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        signals = self._signals
        if number in _STOPPING:
            signals.on_stopping()
        if signals.must_wait(frame):
            signals.postponed.append((self, number, frame))
            return None
        try:
            return self.handler(number, frame)
        except BaseException as error:
            if frame is not None and is_ours(frame):
                signals.on_hook_cut_short()
            # If code of ours further out may catch the error, `raised_by_handler` needs this frame.
            if not isinstance(error, Exception) or not _is_called_by_us(sys._getframe().f_back):
                hide_our_frames(error)
            raise


def raised_by_handler(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code is not _Relay.__call__.__code__:
        entry = entry.tb_next
    return entry is not None


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Relay) else handler


def _run_all(calls: list[tuple[_Relay, int, FrameType | None]]) -> None:
    """A handler that raises must not make us lose the signals behind it."""
    while calls:
        relay, number, frame = calls.pop(0)
        try:
            relay(number, frame)
        except BaseException:
            _run_all(calls)
            raise


def _is_called_by_us(frame: FrameType | None) -> bool:
    while frame is not None and not is_ours(frame):
        frame = frame.f_back
    return frame is not None


def _is_called_from_cpp(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") not in _CALLED_FROM_CPP:
        frame = frame.f_back
    return frame is not None


def _has_child_to_report() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
