"""`train-exporter diagnose`: the verdict now. Exits 0 if healthy, 1 in an incident, and 2 if it could not tell."""

import argparse
import json
from itertools import islice

from train_exporter.cluster import gather
from train_exporter.cluster.merging import JobStatus
from train_exporter.model.errors import CommandError
from train_exporter.outputs.codec import FORMAT, encode
from train_exporter.outputs.incidents.file import verdict_fields
from train_exporter.outputs.report.facts import coverage
from train_exporter.outputs.report.text import report_text, show, verdict_text
from train_exporter.outputs.size_limits import shortened
from train_exporter.system.terminal import printable

EXIT_STATUS = {"healthy": 0, "incident": 1, "unknown": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gather.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, also when it could not tell")


def main(arguments: argparse.Namespace) -> int:
    try:
        job = gather.Survey(arguments).take()
    except CommandError as error:
        if arguments.json:
            print(json.dumps({"format": FORMAT, "status": "unknown", "error": str(error)}, indent=2))
        raise
    if arguments.json:
        _print_json(_as_json(job))
    else:
        show(_as_text(job))
    return EXIT_STATUS[job.status]


def _print_json(document: object) -> None:
    """Prints in batches, since `json.dumps` would hold millions of small pieces at once for a large job."""
    pieces = json.JSONEncoder(indent=2).iterencode(document)
    while batch := "".join(islice(pieces, 10_000)):
        print(batch, end="")
    print(flush=True)


def _as_text(job: JobStatus) -> str:
    snapshot, verdict = job.snapshot, job.shown_verdict
    body = report_text(snapshot, verdict) if verdict.is_incident else verdict_text(verdict)
    footer = [f"Job {shortened(snapshot.job)}: {coverage(snapshot)}.", *job.notes]
    return "\n".join([body, "", *map(printable, footer)])


def _as_json(job: JobStatus) -> dict[str, object]:
    document = {
        "format": FORMAT,
        "status": job.status,
        "job": job.snapshot.job,
        **verdict_fields(job.verdict),
        "world_size": job.snapshot.world_size,
        "missing_ranks": job.missing_ranks,
        "silent_hosts": job.snapshot.silent_hosts,
        "unanswered": {str(answer.target): answer.problem for answer in job.unanswered},
        "withheld": job.withheld,
        "verdict": encode(job.verdict),
    }
    if job.status == "unknown" and not job.verdict.is_incident:  # a script must not read "healthy" here
        document |= {"kind": None, "cause": "unknown", "summary": job.shown_verdict.headline, "verdict": None}
    return document
