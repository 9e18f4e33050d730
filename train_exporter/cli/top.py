"""`train-exporter top`: a live table of ranks. When piped, it prints the table once, as plain text."""

from __future__ import annotations

import argparse
import sys
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from train_exporter.cli.diagnose import EXIT_STATUS
from train_exporter.cluster import gather
from train_exporter.cluster.merging import JobStatus
from train_exporter.model.errors import CommandError
from train_exporter.outputs.report.facts import coverage, culprits_first, moment
from train_exporter.outputs.report.table import NUMERIC, rank_table
from train_exporter.outputs.report.text import show, verdict_text
from train_exporter.system.terminal import printable

_REFRESH_SECONDS = 2.0
_STYLES = {"healthy": "bold green", "incident": "bold red", "unknown": "bold yellow"}

add_arguments = gather.add_arguments


def main(arguments: argparse.Namespace) -> int:
    survey = gather.Survey(arguments)
    finding = survey.take()
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        show(_plain(finding))
        return EXIT_STATUS[finding.status]
    trouble = None
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(_screen(console, finding, trouble), refresh=True)
                time.sleep(_REFRESH_SECONDS)
                try:
                    finding, trouble = survey.take(), None
                except CommandError as error:  # it may be restarting, and its last state is worth keeping
                    trouble = str(error).partition("\n")[0]
    except KeyboardInterrupt:
        console.print(_screen(console, finding, trouble))
        return 0


def _heading(finding: JobStatus) -> str:
    snapshot = finding.snapshot
    return printable(f"{snapshot.job}: {coverage(snapshot)}, as of {moment(snapshot.taken_at)}")


def _plain(finding: JobStatus) -> str:
    headings, rows = rank_table(culprits_first(finding.snapshot, finding.verdict), finding.verdict)
    cells = [[printable(cell) or "-" for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if heading in NUMERIC else '<'}{width}}}" for heading, width in zip(headings, widths, strict=True)
    )
    table = [layout.format(*row).rstrip() for row in cells]
    return "\n".join(
        [verdict_text(finding.shown_verdict), "", _heading(finding), *table, *map(printable, finding.notes)]
    )


def _screen(console: Console, finding: JobStatus, trouble: str | None) -> RenderableType:
    """Users' text goes in as Text, never as a string that rich would read as markup."""
    headline, _, details = verdict_text(finding.shown_verdict).partition("\n")
    above = [Text(printable(f"No longer live: {trouble}"), "reverse")] if trouble else []
    above += [Text(headline, _STYLES[finding.status]), *([Text(details)] if details else [])]
    above += [*(Text(printable(note), "dim") for note in finding.notes), Text(), Text(_heading(finding), "dim")]
    room = max(console.height - len(console.render_lines(Group(*above))) - 3, 3)

    ranks, culprits = culprits_first(finding.snapshot, finding.verdict), set(finding.verdict.culprits)
    headings, rows = rank_table(ranks[:room], finding.verdict)
    table = Table(
        box=None, pad_edge=False, header_style="bold", padding=(0, 1) if console.width >= 110 else (0, 1, 0, 0)
    )
    for heading in headings:
        # Only names may be cut to fit: half a number would mislead.
        table.add_column(
            heading, justify="right" if heading in NUMERIC else "left", no_wrap=heading not in ("Host", "Now in")
        )
    for rank, row in zip(ranks, rows, strict=False):
        cells = (Text(printable(cell), no_wrap=True, overflow="ellipsis") for cell in row)
        table.add_row(*cells, style="bold red" if rank.rank in culprits else None)
    below = [Text(f"... and {len(ranks) - room} more ranks; pipe to see them all", "dim")] if len(ranks) > room else []
    return Group(*above, table, *below)
