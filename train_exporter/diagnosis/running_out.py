"""Will memory or the disk of the checkpoints run out soon?"""

from train_exporter.diagnosis.finding import Finding
from train_exporter.model.snapshot import Snapshot


def running_out(snapshot: Snapshot) -> Finding | None:
    return None
