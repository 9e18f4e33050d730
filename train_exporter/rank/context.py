"""What every probe is given when it is installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from train_exporter.board.layout import PROBE_ERRORS
from train_exporter.model.vocabulary import PROBES
from train_exporter.rank.patching import Patches
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.signals import Signals, raised_by_handler
from train_exporter.settings import Settings
from train_exporter.system.terminal import warn


class Context:
    """Many processes import torch and never train, so `recorder` is None until this one acts like a rank.

    A hook that sees such an act calls `activate()`, which returns the recorder, or None if we must stay off here.
    """

    def __init__(
        self, patches: Patches, signals: Signals, activate: Callable[..., Recorder | None], tracing: bool
    ) -> None:
        self.patches, self.signals, self.activate = patches, signals, activate
        self.tracing = tracing  # OpenTelemetry spans are wanted
        self.torch: Any = None
        self.settings = Settings()
        self.recorder: Recorder | None = None
        self.sees_backward = False  # the probe of backward passes has been installed
        self.early_backward_at = 0.0  # when the last backward pass before activation began
        self.child_failure_page: Any = None  # of the rank that this process is, or was forked from
        self.error_counts: dict[str, int] = {}
        self.first_errors: dict[str, str] = {}

    def failed(self, probe: str, error: BaseException) -> None:
        """Counts an error of ours, and logs the first of each probe. `probe` is one of `vocabulary.PROBES`."""
        if raised_by_handler(error):  # the job's signal handler ran inside our code, so the exception is the job's
            raise error
        self.error_counts[probe] = self.error_counts.get(probe, 0) + 1
        self.publish_error_counts()
        if probe not in self.first_errors:
            self.first_errors[probe] = text = f"{type(error).__name__}: {error}"
            warn(f"{probe}: {text} (torch {getattr(self.torch, '__version__', 'none')}); training is not affected")

    def publish_error_counts(self) -> None:
        if (recorder := self.recorder) is not None:
            for probe, count in list(self.error_counts.items()):
                recorder.slots[PROBE_ERRORS + PROBES.index(probe)] = count

    @contextmanager
    def guard(self, probe: str) -> Iterator[None]:
        """Keeps our errors away from training. Hooks that run in every step use `try`, which is faster."""
        try:
            yield
        except Exception as error:
            self.failed(probe, error)
