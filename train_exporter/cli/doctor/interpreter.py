"""Whether the exporter attaches to this interpreter, and what its torch lets us see."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

from train_exporter.cli.doctor.check import CheckResult, PythonFailed, ask_python
from train_exporter.cli.doctor.trial import trial
from train_exporter.settings import SWITCH

OLDEST_TORCH = (2, 4)
IMPORT_SECONDS = 120  # torch on a cold network file system


def attach() -> Iterator[CheckResult]:
    question = "import sys; print('train_exporter.attach' in sys.modules)"
    if ask_python(["-c", question], 30, {SWITCH: "1"}) == "True":
        yield CheckResult("ok", f"`run` and {SWITCH}=1 reach programs run by {sys.executable}")
    else:
        yield CheckResult(
            "problem",
            f"{sys.executable} does not read train_exporter.pth, so `run` and {SWITCH}=1 do nothing",
            f"Run `{shlex.quote(sys.executable)} -m pip install .` in our checkout (PYTHONPATH and --target are not "
            "enough), or call train_exporter.start() in the script",
        )


def shipped_files() -> Iterator[CheckResult]:
    if rules := next((file for file in files("train-exporter") or () if file.name == "alertmanager.yml"), None):
        yield CheckResult(
            "ok", f"alert rules, runbooks and dashboards are in {Path(rules.locate()).resolve().parents[1]}"
        )


def torch() -> Iterator[CheckResult]:
    if find_spec("torch") is None:
        remedy = "Install train-exporter in the environment that trains; `diagnose`, `top` and `report` work anywhere"
        yield CheckResult("warning", "this interpreter has no torch", remedy)
        return
    question = "import json, torch; print(json.dumps([torch.__version__, torch.version.cuda]))"
    try:
        version, cuda = json.loads(ask_python(["-c", question], IMPORT_SECONDS))
    except TimeoutError:
        remedy = "Check the GPU driver, and the file system that torch is on"
        yield CheckResult("problem", f"importing torch took over {IMPORT_SECONDS} s", remedy)
        return
    except PythonFailed as error:
        yield CheckResult("problem", f"torch could not be examined: {error}", "Check that `import torch` works here")
        return
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        yield CheckResult(
            "problem", f"torch {version} is too old", "Upgrade to torch {}.{} or later".format(*OLDEST_TORCH)
        )
        return
    yield CheckResult("ok", f"torch {version}, {'with' if cuda else 'without'} CUDA")
    for backend in ("gloo", "nccl") if cuda else ("gloo",):
        yield from trial(backend, IMPORT_SECONDS)
