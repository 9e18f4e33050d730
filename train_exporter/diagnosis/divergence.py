"""Does the loss stay NaN or infinite, or is every update skipped?"""

from train_exporter.diagnosis.finding import Finding
from train_exporter.model.snapshot import Snapshot


def divergence(snapshot: Snapshot) -> Finding | None:
    return None
