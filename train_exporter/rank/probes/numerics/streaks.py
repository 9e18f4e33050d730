"""Keeps the account of losses that are not finite, and of skipped updates. `diagnosis/divergence.py` judges it.

It is given plain numbers in the order in which the job made them, though on a GPU that is some steps later.
"""

from dataclasses import dataclass
from math import inf, isfinite

from train_exporter.board import layout
from train_exporter.board.board import Board

LOSS, GRAD_NORM, STEPS_SKIPPED = map(layout.slot_of, ("loss", "grad_norm", "steps_skipped"))
_LEAST_SCALE = 1e-30  # below this, a scaled loss has lost its digits
# Where the scale is unknown, this many skips may be the search for it. The second is for a scaler of the job's own.
_MOST_BACKOFFS, _MOST_FIRST_BACKOFFS = 40, 16

Frames = list[tuple[str, str, int]]


@dataclass(slots=True)
class Moment:
    """Where the job was when it made a number."""

    at: float
    step: int  # the one under way, counted from 1
    optimizer_calls: int
    backward_passes: float
    frames: Frames | None  # of the latest backward call; taken only while `Streaks.needs_frames`


@dataclass
class _BadLosses:
    """This and `_Skips` become their namesakes in `model/snapshot.py`."""

    step: int
    at: float
    in_gradients: bool
    seconds: float = 0.0
    count: int = 0
    updates: int = 0


@dataclass
class _Skips:
    step: int
    at: float
    seconds: float = 0.0
    count: int = 0
    futile: int = 0
    after_bad_loss: int = 0


class Streaks:
    def __init__(self, board: Board) -> None:
        self._board, self._slots = board, board.slots
        self.calm = True  # a finite number changes nothing but its gauge
        self.needs_frames = False
        self._losses: _BadLosses | None = None
        self._skips: _Skips | None = None
        self._optimizer_calls = 0
        self._bad_loss: Moment | None = None  # the latest
        self._bad_norm: Moment | None = None  # the latest
        self._norm_undecided = False  # it does not show yet whether the loop left out the update after that norm
        self._unbroken_since = 0.0  # the time of the first loss that `_losses` counts
        self._updated = False  # the weights have been updated since the latest bad loss
        self._harmless = False  # the gradients of that loss were finite, as when all its labels are masked
        self._interrupted = False  # a finite loss has come since then
        self._loss_was_bad = False  # since the last update, made or skipped
        self._scale = inf  # at the last skip
        self._scale_at_norm: float | None = None
        self._scaler_skips = False  # so the loop leaves that to its scaler

    def loss(self, moment: Moment, whole: bool, value: float | None, scale: float | None = 1.0) -> None:
        """If it is not `whole`, the value only tells whether the loss is finite."""
        self._advance(moment)
        if value is not None:
            if scale is not None and _LEAST_SCALE < scale < inf:
                self._slots[LOSS] = value / scale if whole else layout.UNSET
            else:
                self._slots[LOSS] = value if whole and not isfinite(value) else layout.UNSET
            if isfinite(value):
                self._finite_loss(moment)
            else:
                self._not_finite_loss(moment)
        self._publish()

    def norm(self, moment: Moment, whole: bool, value: float | None, scale: float | None = None) -> None:
        self._advance(moment)
        if value is not None:
            if whole:
                self._slots[GRAD_NORM] = value
            self._settle_bad_norm(moment, isfinite(value), scale)
            if not isfinite(value):
                self._bad_norm, self._scale_at_norm, self._harmless = moment, scale, False
                self._norm_undecided = scale is None or not self._scaler_skips
            elif whole and self._loss_was_bad and not (self._interrupted or self._norm_undecided):
                self._harmless = True
        self._publish()

    def scaled_update(self, moment: Moment, overflowed: float | None, scale: float | None) -> None:
        """A loss scaler has made an update, or skipped it."""
        self._norm_undecided = False
        if overflowed:
            self._optimizer_calls = moment.optimizer_calls  # a fused optimizer is called, and does nothing
            self._bad_norm, self._scaler_skips = None, True
            self._skipped(moment, scale, _MOST_BACKOFFS)
        elif overflowed is not None:
            self._optimizer_calls = moment.optimizer_calls
            self._applied()
        self._publish()

    def _advance(self, moment: Moment) -> None:
        if moment.optimizer_calls != self._optimizer_calls:
            self._optimizer_calls = moment.optimizer_calls
            self._applied()

    def _settle_bad_norm(self, moment: Moment, is_finite: bool, scale: float | None) -> None:
        """The loop has left out an update if it takes a new norm with no optimizer call since one that was bad."""
        bad = self._bad_norm
        if self._norm_undecided and bad and moment.backward_passes > bad.backward_passes:
            # A scaler lowers its scale after a skip, so at the same scale these gradients are still accumulating.
            accumulates = not is_finite and scale and scale == self._scale_at_norm
            has_unseen_optimizer = not moment.optimizer_calls and moment.step > bad.step
            if not (accumulates or has_unseen_optimizer):
                self._skipped(bad, self._scale_at_norm, _MOST_FIRST_BACKOFFS * (bad.step == 1))
                self._bad_norm = None
            self._norm_undecided = False
        if is_finite and not (moment.optimizer_calls or self._scaler_skips or self._norm_undecided):
            self._skips = None  # no optimizer call will say that the update was made

    def _applied(self) -> None:
        self._skips, self._scale, self._updated = None, inf, not self._harmless
        self._loss_was_bad = self._norm_undecided = False

    def _skipped(self, moment: Moment, scale: float | None, backoffs: int) -> None:
        self._slots[STEPS_SKIPPED] += 1.0
        if (skips := self._skips) is None:
            skips = self._skips = _Skips(moment.step, moment.at)
            self.needs_frames |= self._losses is None
        skips.seconds = moment.at - skips.at
        skips.count += 1
        if scale is None:
            skips.futile += skips.count > backoffs
        else:  # A lower scale may yet help, but gradients that overflow unscaled are past helping.
            skips.futile = 0 if 1 < scale < self._scale else skips.futile + 1
            self._scale = scale
        skips.after_bad_loss += self._loss_was_bad
        self._loss_was_bad = False
        self._publish_frames(moment)

    def _finite_loss(self, moment: Moment) -> None:
        # With several optimizers, as in a GAN, one loss of each step may be finite while another's goes on being NaN.
        if not (moment.optimizer_calls > moment.step and _is_recent(self._bad_loss, moment)):
            self._losses = None
        self._interrupted = True

    def _not_finite_loss(self, moment: Moment) -> None:
        if self._losses is None or (self._interrupted and not _is_recent(self._bad_loss, moment)):
            # Under accumulation, finite losses come between the one that spoils an update and those that follow it.
            first = moment
            if self._bad_loss and _is_recent(self._bad_loss, moment):
                first = self._bad_loss
            elif self._bad_norm and self._bad_norm.step == moment.step - 1:
                first = self._bad_norm
            self._losses = _BadLosses(first.step, first.at, first is self._bad_norm)
            self._unbroken_since, self.needs_frames = moment.at, True
        else:
            self._losses.updates += self._updated
            self._publish_frames(moment)
        self._losses.count += 1
        self._losses.seconds = moment.at - self._unbroken_since
        self._bad_loss, self._loss_was_bad = moment, True
        self._updated = self._interrupted = self._harmless = False

    def _publish_frames(self, moment: Moment) -> None:
        if self.needs_frames and moment.frames:
            self.needs_frames = False
            self._board.write(layout.BACKWARD_CALL, moment.frames)

    def _publish(self) -> None:
        was_calm, losses, skips = self.calm, self._losses, self._skips
        self.calm = not (losses or skips or self._norm_undecided or self._loss_was_bad)
        self.needs_frames &= not self.calm
        if not (was_calm and self.calm):
            self._board.write(layout.STREAKS, [losses and vars(losses), skips and vars(skips)])


def _is_recent(earlier: Moment | None, moment: Moment) -> bool:
    return earlier is not None and 0 <= moment.step - earlier.step <= 1
