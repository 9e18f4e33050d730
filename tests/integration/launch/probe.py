"""Saves what a rank would make of its launch, as a file in the folder named last. It needs no torch."""

import json
import os
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path

from train_exporter.launch import identity

folder = Path(sys.argv[-1])
seen = {
    **asdict(identity.identify(os.environ)),
    "host": socket.gethostname(),
    "rank": identity.claimed_rank(os.environ),
    "local_rank": identity.claimed_local_rank(os.environ),
    "environ": dict(os.environ),
    "at": time.monotonic(),
}
draft = folder / f"{os.getpid()}.draft"
draft.write_text(json.dumps(seen))
draft.rename(draft.with_suffix(".seen"))

if "--step" in sys.argv:
    import train_exporter

    while not (folder / "told-finish").exists():
        train_exporter.step()
        time.sleep(0.05)
if "--fail-once" in sys.argv:
    while len(list(folder.glob("*.seen"))) < 4:
        time.sleep(0.05)
    if len(list(folder.glob("*.seen"))) == 4 and seen["rank"] == 3 and not seen["attempt"]:
        sys.exit(1)
    while len(list(folder.glob("*.seen"))) < 8:
        time.sleep(0.05)
