"""The table of single numbers that a rank reports.

One entry here gives a number its slot on the board (`layout.slot_of(name)`), its attribute on `snapshot.Rank`, its key
in JSON, and its metric. Every rank imports this module, so it must stay cheap to import.
"""

from dataclasses import dataclass, field
from typing import Any


def counter(metric: str, help: str, default: float | None = 0, compact: bool = False) -> Any:
    """A total that probes add to. With a `default` of None, it is absent for as long as it is 0."""
    return field(default=default, metadata={"metric": metric, "type": "counter", "help": help, "compact": compact})


def gauge(metric: str, help: str, compact: bool = False) -> Any:
    """A `float | None` that a probe sets. It is absent until then, and again if the probe stores `layout.UNSET`."""
    return field(default=None, metadata={"metric": metric, "type": "gauge", "help": help, "compact": compact})


@dataclass(frozen=True, slots=True, kw_only=True)
class BoardValues:
    """`compact=True` keeps a metric in compact mode, which very large jobs use."""

    steps: int = counter("train_steps_total", "Optimizer steps taken.", compact=True)
    batches: int = counter("train_batches_total", "Batches read from a loader.")
    samples: int | None = counter(
        "train_samples_total", "Samples read. Absent unless a batch's size is evident or given to step().", None, True
    )
    tokens: int | None = counter(
        "train_tokens_total",
        "Tokens read, padding included. Absent unless a batch has input_ids or step() is given them.",
        None,
        True,
    )
    loader_startup_seconds: float = counter(
        "train_dataloader_startup_seconds_total", "Time the loop waited for loader workers to start.", 0.0
    )
    gc_seconds: float = counter("train_gc_seconds_total", "Time in Python's garbage collector.", 0.0)
    compiles: int = counter("train_compiles_total", "Compilations by torch.compile.")
    loss: float | None = gauge(
        "train_loss",
        "The latest value that backward was called on, less any scaling by GradScaler. May be NaN. "
        "In compact mode a watcher of one rank leaves it out.",
    )
    grad_norm: float | None = gauge("train_grad_norm", "The latest gradient norm that the job itself computed.")
    steps_skipped: int | None = counter(
        "train_steps_skipped_total", "Updates left out for gradients that were not finite. Absent before one.", None
    )
