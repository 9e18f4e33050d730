"""Checks that the exporter attaches to this interpreter, and that its torch can be watched."""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

from train_exporter.cli.doctor.check import CheckResult, PythonFailed, ask_python, ok, problem, warning
from train_exporter.cli.doctor.trial import trial
from train_exporter.settings import SWITCH

OLDEST_TORCH = (2, 4)
IMPORT_SECONDS = 120  # importing torch can be this slow on a cold network file system


def attach() -> Iterator[CheckResult]:
    question = "import sys; print('train_exporter.attach' in sys.modules)"
    if ask_python(["-c", question], 30, {SWITCH: "1"}) == "True":
        yield ok(f"`run` and {SWITCH}=1 reach programs run by {sys.executable}")
    else:
        yield problem(
            f"{sys.executable} does not read train_exporter.pth, so `run` and {SWITCH}=1 do nothing",
            f"Run `{shlex.quote(sys.executable)} -m pip install .` in our checkout (PYTHONPATH and --target are not "
            "enough), or call train_exporter.start() in the script",
        )


def shipped_files() -> Iterator[CheckResult]:
    if rules := [file for file in files("train-exporter") or () if file.name == "alertmanager.yml"]:
        yield ok(f"alert rules, runbooks and dashboards are in {Path(rules[0].locate()).resolve().parents[1]}")


def torch() -> Iterator[CheckResult]:
    if find_spec("torch") is None:
        remedy = "Install train-exporter in the environment that trains; `diagnose`, `top` and `report` work anywhere"
        yield warning("this interpreter has no torch", remedy)
        return
    question = "import json, torch; print(json.dumps([torch.__version__, torch.version.cuda]))"
    try:
        version, cuda = json.loads(ask_python(["-c", question], IMPORT_SECONDS))
    except TimeoutError:
        remedy = "Check the GPU driver, and the file system that torch is on"
        yield problem(f"importing torch took over {IMPORT_SECONDS} s", remedy)
        return
    except PythonFailed as error:
        yield problem(f"torch could not be examined: {error}", "Check that `import torch` works here")
        return
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        yield problem(f"torch {version} is too old", "Upgrade to torch {}.{} or later".format(*OLDEST_TORCH))
        return
    yield ok(f"torch {version}, {'with' if cuda else 'without'} CUDA")
    for backend in ("gloo", "nccl") if cuda else ("gloo",):
        yield from trial(backend, IMPORT_SECONDS)
