"""Metrics from every PyTorch rank, and a diagnosis when training stalls."""

from train_exporter.attach import phase, start, step, stop, watch
from train_exporter.version import __version__

__all__ = ["__version__", "phase", "start", "step", "stop", "watch"]
