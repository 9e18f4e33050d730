"""Checks what the probes see on one backend: a child runs the tiny job of `rank/trial.py`, and reads its board."""

import json
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from time import monotonic

from train_exporter.board.decoder import Decoder
from train_exporter.board.reader import BoardReader
from train_exporter.cli.doctor.check import CheckResult, PythonFailed, ask_python, ok, problem, warning
from train_exporter.model.snapshot import OpTotals, Rank
from train_exporter.rank.trial import ALL_REDUCES, BYTES, STEPS, TIMEOUT_SECONDS, Trial, first_line, why_no_nccl
from train_exporter.settings import load

_COMPLETION_SECONDS = 5.0  # NCCL's watchdog takes up to a second to notice that an op has completed
_OTHER_RELEASE = "Another release of torch, or a newer train-exporter, may restore it"
_REMEDIES = {
    "gloo": "Check that a job with torch.distributed runs here",
    "nccl": "Check `nvidia-smi`, that the first visible GPU has free memory, and a small job under NCCL_DEBUG=INFO",
}


def trial(backend: str, seconds: float) -> Iterator[CheckResult]:
    try:
        yield from (CheckResult(*fields) for fields in json.loads(ask_python(["-m", __name__, backend], seconds)))
    except TimeoutError:
        yield problem(f"{backend}: a tiny job did not end in {seconds:g} s", _REMEDIES[backend])
    except PythonFailed as error:
        yield problem(f"{backend}: a tiny job crashed: {error}", _REMEDIES[backend])


def _try(backend: str) -> list[CheckResult]:
    torch = import_module("torch")
    if backend == "nccl" and (reason := why_no_nccl(torch)):
        return [warning(f"NCCL was not tried: {reason}", "If jobs use GPUs, run doctor where they get one")]
    if not torch.distributed.is_available():
        return [warning("no job was tried: this build has no torch.distributed", "Install one that has")]
    job = Trial(load(os.environ, {})[0])
    try:
        job.train(torch, backend)
    except Exception as error:
        return [problem(f"{backend}: a tiny job failed: {first_line(error)}", _REMEDIES[backend])]
    decoder = Decoder(board := BoardReader(job.recorder.board.fd))
    job.poll_until(lambda: not decoder.device.queued(), _COMPLETION_SECONDS)
    rank = decoder.rank(monotonic(), board.progress_at)
    results = [_loop(rank, job.backward_passes), *_collectives(rank)]
    if backend == "nccl" and job.settings.device_timing == "off":
        results.append(ok("the GPU's progress and times were not tried, since device_timing is off"))
    elif backend == "nccl":
        results += _device(rank, board.last_mark > 0 and not decoder.device.queued())
    for probe, failure in job.failures.items():
        results.append(warning(f"our probe `{probe}` failed: {failure}", _OTHER_RELEASE))
    return [result._replace(text=f"{backend}: {result.text}") for result in results]


def _loop(rank: Rank, backward_passes: int) -> CheckResult:
    counts = {"steps": rank.steps, "backward passes": backward_passes, "batches": rank.batches}
    if wrong := [f"{count} of {STEPS} {what}" for what, count in counts.items() if count != STEPS]:
        return warning(f"saw {', '.join(wrong)}", _OTHER_RELEASE)
    return ok("saw every step, backward pass and batch of a tiny job")


def _all_reduces(rank: Rank) -> OpTotals:
    return next((totals for totals in rank.collectives if totals.op == "all_reduce"), OpTotals("all_reduce"))


def _collectives(rank: Rank) -> Iterator[CheckResult]:
    if not rank.groups:
        yield warning("saw no process group, so ranks that wait for others look idle", _OTHER_RELEASE)
        return
    group, totals = rank.groups[0], _all_reduces(rank)
    backend, counted = f"backend `{group.backend}`", (totals.host.count, totals.bytes)
    if not group.readable or group.completed < group.entered:
        text = f"cannot see when collectives complete on {backend}, so a stall in one may have no culprit"
        blocking = [name for name in os.environ if name.endswith("NCCL_BLOCKING_WAIT") and group.runs_ahead]
        yield warning(text, f"Try without {blocking[0]}" if blocking else _OTHER_RELEASE)
    elif counted == (ALL_REDUCES, BYTES):
        yield ok(f"saw DDP's, direct and functional collectives complete on {backend}, with exact bytes")
    if counted != (ALL_REDUCES, BYTES):
        text = f"counted {counted[0]} of {ALL_REDUCES} collectives and {counted[1]} of {BYTES} bytes on {backend}"
        yield warning(text, _OTHER_RELEASE)
    if group.timeout_seconds == TIMEOUT_SECONDS:
        yield ok("read the group's timeout")
    else:
        yield warning("cannot read the group's timeout, so nothing warns before it runs out", _OTHER_RELEASE)


def _device(rank: Rank, wrote_marks: bool) -> Iterator[CheckResult]:
    remedy = "Send us the output of `make gpu-report`. With device_timing=off we never touch the GPU"
    if wrote_marks:
        yield ok("the GPU wrote its progress marks")
    else:
        yield warning("the GPU wrote no progress marks, so a kernel that never ends has no culprit", remedy)
    timed = {"steps": rank.device is not None, "collectives": _all_reduces(rank).device.count > 0}
    if missing := [what for what, arrived in timed.items() if not arrived]:
        yield warning(f"got no times by the GPU's clock for {' or '.join(missing)}", remedy)
    else:
        yield ok("got times by the GPU's clock for steps and collectives")


if __name__ == "__main__":
    print(f"\n{json.dumps(_try(sys.argv[1]))}", flush=True)  # NCCL logs to stdout too
    os._exit(0)  # a backend that has failed may hang in its teardown
