"""Settings that `run` packs into one variable are unpacked when Python starts."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.launch.forwarding import with_forwarding
from train_exporter.launch.packed_variables import DEEPSPEED_VARIABLE, OPEN_MPI_VARIABLE, pack

SECRET = "authorization=Bearer hunter2"


def started_with(environ):
    """The variables that a Python sees, whether it has the exporter on, and its stderr."""
    program = "import json, os, sys; attach = sys.modules.get('train_exporter.attach');"
    program += "print(json.dumps([dict(os.environ), bool(attach and attach._attachment)]))"
    done = subprocess.run([sys.executable, "-c", program], env=environ, capture_output=True, text=True, check=True)
    return *json.loads(done.stdout), done.stderr


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.sampled_from([DEEPSPEED_VARIABLE, OPEN_MPI_VARIABLE]), st.binary().map(lambda raw: raw.replace(b"\0", b"")))
def test_any_value_arrives_unchanged_and_other_variables_stay_behind(packed_name, raw):
    ours = {"TRAIN_EXPORTER": "1", "OTEL_SERVICE_NAME": os.fsdecode(raw)}
    packed = with_forwarding(["train.sh"], ours | {"HF_TOKEN": "private"})[packed_name]
    assert packed.replace("-", "").replace("_", "").isalnum()
    environ, on, _ = started_with({packed_name: packed})
    assert on
    assert ours.items() <= environ.items()
    assert not {"HF_TOKEN", packed_name} & environ.keys()


def test_a_script_can_still_turn_the_exporter_off_or_unset_a_setting():
    environ = with_forwarding(["train.sh"], {"TRAIN_EXPORTER": "1", "OTEL_A": "1", "_TRAIN_EXPORTER_RUN": "run/1"})
    assert not started_with({OPEN_MPI_VARIABLE: environ[OPEN_MPI_VARIABLE], "TRAIN_EXPORTER": "0"})[1]
    del environ["TRAIN_EXPORTER"], environ["OTEL_A"]
    seen, on, _ = started_with(environ)
    assert not on
    assert "OTEL_A" not in seen


def test_a_damaged_variable_is_named_and_python_starts():
    _, on, errors = started_with({DEEPSPEED_VARIABLE: pack({"TRAIN_EXPORTER": "1"}) + "é!"})
    assert not on
    assert "PYTHON_TRAIN_EXPORTER is not as `train-exporter run` set it" in errors


@pytest.mark.parametrize(
    ("command", "environ", "warned"),
    [
        ("deepspeed train.py", {"TRAIN_EXPORTER_NOTIFY": "https://hooks.example/hunter2"}, True),
        ("/opt/bin/ds train.py", {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://me:hunter2@otel.example"}, True),
        ("deepspeed train.py", {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://otel.example"}, False),
        ("deepspeed --launcher=slurm train.py", {"OTEL_EXPORTER_OTLP_HEADERS": SECRET}, False),
        ("torchrun train.py", {"OTEL_EXPORTER_OTLP_HEADERS": SECRET}, False),
    ],
)
def test_a_secret_that_deepspeed_will_show_is_named_but_not_printed(command, environ, warned, capfd):
    with_forwarding(command.split(), environ)
    errors = capfd.readouterr().err
    assert (next(iter(environ)) in errors) == warned
    assert "hunter2" not in errors
