"""`train-exporter report`: shows a saved incident, in the terminal or as one HTML file."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from train_exporter.model.errors import CommandError
from train_exporter.model.incident import Incident
from train_exporter.outputs.incidents.reading import load
from train_exporter.outputs.report.facts import coverage, history
from train_exporter.outputs.report.page.document import incident_page
from train_exporter.outputs.report.text import report_text, show
from train_exporter.outputs.size_limits import shortened
from train_exporter.system.files import write_atomically
from train_exporter.system.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a *.json file from incident_dir")
    parser.add_argument("--html", metavar="OUT", help="write one self-contained page to this file instead")


def main(arguments: argparse.Namespace) -> int:
    try:
        incident = load(arguments.file)
    except CommandError as error:
        raise CommandError(printable(str(error)) + _hint(arguments.file)) from None
    if arguments.html is not None:
        _write_page(incident, arguments.html, arguments.file)
        show(printable(f"Wrote {arguments.html}"))
        return 0
    snapshot = incident.snapshot
    about = f"Job {shortened(snapshot.job)}" + (f": {coverage(snapshot)}" if snapshot.ranks else "")
    show(f"{report_text(snapshot, incident.verdict)}\n\n{printable(about)}. {history(incident)}")
    return 0


def _hint(path: str) -> str:
    """Suggests a file if `path` is a folder of incidents."""
    with suppress(OSError, ValueError), os.scandir(path) as entries:
        newest = max((each for each in entries if each.name.endswith(".json")), key=lambda each: each.stat().st_mtime)
        return f"\nthe newest file in it is {printable(newest.path)}"
    return ""


def _write_page(incident: Incident, path: str, source: str) -> None:
    page = incident_page(incident)
    try:
        if os.path.exists(path) and os.path.samefile(path, source):
            raise CommandError(f"--html {path} would overwrite the incident file; give another name")
        if os.path.isfile(path):
            # The page holds the incident's stacks, so it must not inherit the mode of a file that it replaces.
            write_atomically(Path(path).resolve(), page, 0o600)
        else:  # a new file, or a pipe such as /dev/stdout
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(page)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
