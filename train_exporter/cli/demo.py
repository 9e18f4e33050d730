"""`train-exporter demo`: a real job with a real fault, under `run`, until the watcher has explained it."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from train_exporter.cli.doctor.check import PythonFailed, ask_python
from train_exporter.cli.doctor.interpreter import IMPORT_SECONDS
from train_exporter.model.errors import CommandError
from train_exporter.outputs.incidents.reading import load
from train_exporter.outputs.report.text import show, verdict_text
from train_exporter.settings import PREFIX

FAULTS = {
    "dataloader": "rank 1's loader worker deadlocks on a lock",
    "mismatch": "rank 1 calls a collective that the others do not",
    "frozen": "rank 1 hangs in native code that holds the GIL",
    "crash": "rank 1 raises an exception",
    "kill": "rank 1 is killed",
    "straggler": "rank 1 does extra work in every step",
}
_STALL_AFTER_SECONDS = 5
_DEADLINE_SECONDS = 300
_LISTEN = f"{PREFIX}LISTEN"  # the only one of the user's settings that the demo keeps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    faults = "; ".join(f"{name}: {what}" for name, what in FAULTS.items())
    devices = "cpu (the default) trains on gloo; cuda trains on NCCL and this machine's GPUs, of which one is enough"
    parser.add_argument(
        "fault", nargs="?", default="dataloader", type=str.lower, choices=FAULTS, metavar="FAULT", help=faults
    )
    parser.add_argument("--device", default="cpu", type=str.lower, choices=("cpu", "cuda"), help=devices)


def main(arguments: argparse.Namespace) -> int:
    if find_spec("torch") is None:
        raise CommandError("the demo needs PyTorch: install it in this environment, or use `make demo` in a checkout")
    if arguments.device == "cuda":
        _require_nccl()
    show(f"Training a small model with DDP. After 60 steps, {FAULTS[arguments.fault]}.")
    show(f"The limit is {_STALL_AFTER_SECONDS} s here; by default it is learned from the job, and at least 15 s.\n")
    with tempfile.TemporaryDirectory(prefix="train-exporter-demo-") as name:
        folder = Path(name)
        # The diagnosis skips our own files when it looks for the user's line, so the demo runs a copy.
        script = shutil.copy(Path(__file__).parent.parent / "demo" / "train.py", folder)
        run = [sys.executable, "-m", "train_exporter", "run", "--job", "demo", f"--stall-after={_STALL_AFTER_SECONDS}"]
        environ = {key: text for key, text in os.environ.items() if not key.startswith(PREFIX) or key == _LISTEN}
        with (folder / "log").open("w") as log:
            job = subprocess.Popen(
                [*run, "--", sys.executable, script, arguments.fault, arguments.device],
                cwd=folder,
                env={"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environ},
                stdin=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            path = _await_incident(job, folder)
            show("\n" + verdict_text(load(path).verdict))
        finally:
            _end(job)
    return 0


def _require_nccl() -> None:
    """Asks in a child process, since a broken GPU driver can hang its caller for good."""
    question = "import json, torch, train_exporter.rank.trial as t; print(json.dumps(t.why_no_nccl(torch)))"
    try:
        reason = json.loads(ask_python(["-c", question], IMPORT_SECONDS))
    except TimeoutError:
        reason = f"torch did not start CUDA in {IMPORT_SECONDS} s"
    except PythonFailed as error:
        reason = f"torch failed: {error}"
    if reason:
        raise CommandError(
            f"--device cuda needs an NVIDIA GPU and a CUDA build of torch, but {reason}\n"
            "Without --device, the demo shows the same faults on the CPU"
        )


def _await_incident(job: subprocess.Popen[bytes], folder: Path) -> Path:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while True:
        over = job.poll() is not None or time.monotonic() > deadline
        for path in (folder / "train-incidents").glob("*.json"):
            incident = json.loads(path.read_text())
            if over or any(rank["where"] for rank in incident["ranks"]) or time.time() > incident["detected_at"] + 5:
                return path
        if over:
            log = (folder / "log").read_text(errors="replace")[-2000:]
            problem = "the demo reached no verdict; `train-exporter doctor` may say why"
            raise CommandError(f"{problem}. Its job said:\n{log}")
        time.sleep(0.2)


def _end(job: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(job.pid, number)
        with suppress(subprocess.TimeoutExpired):
            job.wait(timeout=10)
