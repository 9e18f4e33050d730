"""One entry in the table of board values is all that a probe's number needs to reach JSON and the scrape."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import train_exporter
from train_exporter.board import layout

ENTRY = '    rate: float | None = gauge("train_rate", "The latest rate.")\n'
PROGRAM = """
import json
from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.decoder import Decoder
from train_exporter.board.reader import BoardReader
from train_exporter.model.snapshot import Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.outputs import codec, decoding
from train_exporter.outputs.metrics.exposition import render

board, seen = Board(), {}
decoder = Decoder(BoardReader(board.fd))
for written in ("nothing", "0", "2.5", "nan", repr(layout.UNSET)):
    if written != "nothing":
        board.slots[layout.slot_of("rate")] = float(written)
    stored = json.loads(json.dumps(codec.encode(decoder.rank(0.0, 0.0))))
    rank = decoding.decode(Rank, stored)
    scrape = render(Snapshot("job", ranks=(rank,)), Verdict())[0].decode().splitlines()
    seen[written] = stored.get("rate"), rank.rate, [line for line in scrape if "train_rate" in line]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What a copy of the package with one more entry gives, by the value that was written."""
    root = tmp_path_factory.mktemp("source")
    shutil.copytree(Path(train_exporter.__file__).parent, root / "train_exporter")
    with open(root / "train_exporter/model/board_values.py", "a") as table:
        table.write(ENTRY)
    # -S skips the .pth file, which could import the installed package first.
    program = f"import sys; sys.path[:] = {[str(root), *sys.path]!r}\n{PROGRAM}"
    return json.loads(subprocess.check_output([sys.executable, "-S", "-c", program]))


@pytest.mark.parametrize("value", [0, 2.5])
def test_a_new_gauge_reaches_the_snapshot_and_the_scrape(seen, value):
    sample = f'train_rate{{rank="0",train_job="job"}} {value:.1f}'
    assert seen[str(value)] == [value, value, ["# HELP train_rate The latest rate.", "# TYPE train_rate gauge", sample]]


@pytest.mark.parametrize("written", ["nothing", repr(layout.UNSET)])
def test_a_gauge_with_no_number_is_absent(seen, written):
    assert seen[written] == [None, None, []]


def test_nan_is_a_value(seen):
    stored, read, lines = seen["nan"]
    assert (stored, repr(read), lines[-1]) == ("NaN", "nan", 'train_rate{rank="0",train_job="job"} NaN')
