"""`train-exporter top`: a live table of ranks. When piped, it prints the table once, as plain text."""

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
from train_exporter.model.wording import capitalised
from train_exporter.outputs.report.facts import coverage, culprits_first, moment
from train_exporter.outputs.report.table import NUMERIC, rank_table
from train_exporter.outputs.report.text import show, verdict_text
from train_exporter.outputs.report.vitals import vitals
from train_exporter.outputs.size_limits import shortened
from train_exporter.system.terminal import printable

_REFRESH_SECONDS = 2.0
_STYLES = {"healthy": "bold green", "incident": "bold red", "unknown": "bold yellow"}

add_arguments = gather.add_arguments


def main(arguments: argparse.Namespace) -> int:
    survey = gather.Survey(arguments)
    job = survey.take()
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        show(_plain(job))
        return EXIT_STATUS[job.status]
    trouble = None
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(_screen(console, job, trouble), refresh=True)
                time.sleep(_REFRESH_SECONDS)
                try:
                    job, trouble = survey.take(), None
                except CommandError as error:  # the job may be restarting, so its last state stays on the screen
                    trouble = str(error).partition("\n")[0]
    except KeyboardInterrupt:
        console.print(_screen(console, job, trouble))
        return 0


def _heading(job: JobStatus) -> str:
    snapshot = job.snapshot
    lines = [f"{shortened(snapshot.job)}: {coverage(snapshot)}, as of {moment(snapshot.taken_at)}"]
    if known := vitals(snapshot):
        lines.append(capitalised("; ".join(known)))
    return "\n".join(map(printable, lines))


def _plain(job: JobStatus) -> str:
    headings, rows = rank_table(culprits_first(job.snapshot, job.verdict), job.verdict)
    cells = [[printable(shortened(cell)) or "-" for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    justify = [str.rjust if heading in NUMERIC else str.ljust for heading in headings]
    table = ["  ".join(pad(cell, size) for pad, cell, size in zip(justify, row, widths, strict=True)) for row in cells]
    lines = [verdict_text(job.shown_verdict), "", _heading(job), *map(str.rstrip, table), *map(printable, job.notes)]
    return "\n".join(lines)


def _screen(console: Console, job: JobStatus, trouble: str | None) -> RenderableType:
    """Text from the job is wrapped in `Text`, since rich would read brackets in a plain string as markup."""
    headline, _, details = verdict_text(job.shown_verdict).partition("\n")
    above = [Text(printable(f"No longer live: {trouble}"), "reverse")] if trouble else []
    above += [Text(headline, _STYLES[job.status]), *([Text(details)] if details else [])]
    above += [*(Text(printable(note), "dim") for note in job.notes), Text(), Text(_heading(job), "dim")]
    room = max(console.height - len(console.render_lines(Group(*above))) - 3, 3)

    ranks, culprits = culprits_first(job.snapshot, job.verdict), set(job.verdict.culprits)
    headings, rows = rank_table(ranks[:room], job.verdict)
    padding = 0, 1, 0, int(console.width >= 110)
    table = Table(box=None, pad_edge=False, header_style="bold", padding=padding)
    for heading in headings:
        may_cut = heading in ("Host", "Now in")  # half a number would mislead, so only names are cut to fit
        table.add_column(heading, justify="right" if heading in NUMERIC else "left", no_wrap=not may_cut)
    for rank, row in zip(ranks, rows, strict=False):
        cells = (Text(printable(shortened(cell)), no_wrap=True, overflow="ellipsis") for cell in row)
        table.add_row(*cells, style="bold red" if rank.rank in culprits else None)
    below = [Text(f"... and {len(ranks) - room} more ranks; pipe to see them all", "dim")] if len(ranks) > room else []
    return Group(*above, table, *below)
