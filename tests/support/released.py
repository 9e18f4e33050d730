"""What earlier releases promised: one folder for each, with its public names and incident files that it wrote.

Never edit or regenerate those files to make a test pass: users rely on the names, and have such incident files.
"""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "fixtures" / "released"
SURFACES = {path.parent.name: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/surface.json"))}
INCIDENT_FILES = sorted(FOLDER.glob("*/incident-*.json"))
CHECKED = {"about"}  # the kinds of name for which the imported test modules have a test


def each_release(*kinds):
    """Runs a test for each release, and hands it these kinds of name as arguments."""
    CHECKED.update(kinds)
    cases = [pytest.param(*(surface[kind] for kind in kinds), id=name) for name, surface in SURFACES.items()]
    return pytest.mark.parametrize(kinds, cases)
