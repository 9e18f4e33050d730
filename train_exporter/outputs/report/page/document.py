"""The page itself: the verdict first, then the evidence. It loads nothing from anywhere else."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from train_exporter.model.incident import Incident
from train_exporter.model.snapshot import Frame, Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.model.wording import capitalised
from train_exporter.outputs.report import facts
from train_exporter.outputs.report.page.charts import charts
from train_exporter.outputs.report.page.markup import Markup, joined, note, section, tag
from train_exporter.outputs.report.stacks import is_library, merged_stacks, missing_stacks, short_path
from train_exporter.outputs.report.table import MEANINGS, NUMERIC, rank_table
from train_exporter.outputs.report.vitals import vitals
from train_exporter.outputs.size_limits import shortened
from train_exporter.version import __version__

_STYLE = files("train_exporter.outputs.report.page").joinpath("style.css").read_text("utf-8")
_REFRESH = files("train_exporter.outputs.report.page").joinpath("refresh.js").read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_FILE_POLICY = f"default-src 'none'; style-src {_digest(_STYLE)}; img-src data:; base-uri 'none'; form-action 'none'"
POLICY = f"{_FILE_POLICY}; script-src {_digest(_REFRESH)}; connect-src 'self'"

_BADGES = {
    "healthy": ("Healthy", "good"),
    "stall": ("Stalled", "bad"),
    "dead": ("Rank lost", "bad"),
    "slow": ("Slow", "warn"),
    "near_timeout": ("Near timeout", "warn"),
    "diverged": ("Diverged", "bad"),
    "near_limit": ("Running out", "warn"),
}
_FIRST_ROWS = 12
_FIRST_STACKS = 4
_MOST_STACKS = 60
_MOST_FRAMES = 80
_LONGEST_PATH = 500
_MOST_LINES = 1024  # of one list; an incident file holds no more ranks than this


def status_page(snapshot: Snapshot, verdict: Verdict, withheld: str | None = None) -> bytes:
    links = joined(tag("a", "Metrics", href="metrics"), " \u00b7 ", tag("a", "Snapshot", href="snapshot"), " \u00b7 ")
    main = _main(snapshot, verdict, f"As of {facts.moment(snapshot.taken_at)}.", withheld, links)
    stale = tag("p", "The exporter no longer answers. This is the last it said.", id="stale", role="alert", hidden="")
    return _document(snapshot, verdict, POLICY, joined(stale, main, tag("script", Markup(_REFRESH))))


def incident_page(incident: Incident) -> bytes:
    main = _main(incident.snapshot, incident.verdict, facts.history(incident), None, Markup())
    return _document(incident.snapshot, incident.verdict, _FILE_POLICY, main)


def _document(snapshot: Snapshot, verdict: Verdict, policy: str, body: Markup) -> bytes:
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
    )
    title = tag("title", f"{_badge(verdict)[0]}: {snapshot.job}")
    page = tag("html", tag("head", head, title, tag("style", Markup(_STYLE))), tag("body", body), lang="en")
    return f"<!doctype html>{page}\n".encode()


def _badge(verdict: Verdict) -> tuple[str, str]:
    return _BADGES[verdict.kind] if verdict.conclusive else ("Partial view", "warn")


def _main(snapshot: Snapshot, verdict: Verdict, when: str, withheld: str | None, links: Markup) -> Markup:
    words, tone = _badge(verdict)
    about = f"{facts.coverage(snapshot)}. {when}" if snapshot.ranks else when
    ranks = facts.culprits_first(snapshot, verdict)
    nodes, gpus = facts.machine_facts(snapshot, verdict)
    return tag(
        "main",
        tag("header", tag("span", words, class_=f"badge {tone}"), tag("strong", snapshot.job), tag("span", about)),
        tag(
            "section",
            tag("h1", verdict.headline or verdict.summary or words),
            *(tag("p", detail) for detail in verdict.details[:_MOST_LINES]),
            tag("p", tag("strong", "Next: "), verdict.advice, class_="advice") if verdict.advice else "",
            id="verdict",
            class_=tone,
        ),
        tag("p", withheld, id="withheld", class_="note") if withheld else "",
        _listing("Training", [capitalised(each) for each in vitals(snapshot)]),
        _ranks(ranks, verdict),
        charts(snapshot, verdict),
        _exceptions(snapshot),
        _stacks(snapshot, verdict),
        _profiles(ranks),
        _listing("Last collectives", facts.last_collectives(ranks, 5) if verdict.is_incident else []),
        _listing("Nodes", nodes),
        _listing("GPUs", gpus),
        tag("footer", links, f"train-exporter {__version__}"),
    )


def _folded(name: str, summary: str, *content: Markup, open_: bool = False, class_: str = "more") -> Markup:
    """A block that the reader can open. `name` lets the page's refresh keep it open or shut."""
    return tag("details", tag("summary", summary), *content, data_name=name, open="" if open_ else None, class_=class_)


def _ranks(ranks: Sequence[Rank], verdict: Verdict) -> Markup:
    if not ranks:
        return Markup()
    headings, cells = rank_table(ranks, verdict)
    culprits, kinds = set(verdict.culprits), dict.fromkeys(NUMERIC, "number")
    head = tag("tr", *(tag("th", text, class_=kinds.get(text), title=MEANINGS.get(text)) for text in headings))
    rows = []
    for rank, row in zip(ranks, cells, strict=True):
        tags = (
            tag("td", shortened(text), class_=kinds.get(heading)) for heading, text in zip(headings, row, strict=True)
        )
        rows.append(tag("tr", *tags, class_="culprit" if rank.rank in culprits else None))

    def table(body: Sequence[Markup]) -> Markup:
        return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="wide")

    shown = len(rows) if len(rows) <= 16 else _FIRST_ROWS
    rest = _folded("ranks", f"{len(rows) - shown} more ranks", table(rows[shown:])) if rows[shown:] else ""
    return section("Ranks", table(rows[:shown]), rest, id="ranks")


def _frames(frames: Sequence[Frame]) -> Markup:
    items = []
    for frame in frames[:_MOST_FRAMES]:
        text = joined(tag("b", shortened(frame.function)), f" {short_path(frame)[-_LONGEST_PATH:]}:{frame.line}")
        items.append(tag("li", text, class_=None if is_library(frame) else "own"))
    if len(frames) > _MOST_FRAMES:
        items.append(tag("li", f"and {len(frames) - _MOST_FRAMES} outer frames"))
    return tag("ol", *items, class_="frames")


def _exceptions(snapshot: Snapshot) -> Markup:
    blocks: list[Markup] = []
    for rank, failure in facts.failures(snapshot)[:_FIRST_STACKS]:
        message = tag("pre", *(joined(line, Markup("\n")) for line in failure.message[:20_000].splitlines()))
        title = f"Rank {rank} raised {failure.type}" + ", having lost a peer" * failure.from_peer
        body = joined(message if failure.message else "", _frames(failure.frames))
        blocks.append(_folded(f"exception {rank}", title, body, open_=not blocks, class_="stack"))
    return section("Exceptions", *blocks, id="exceptions")


def _stacks(snapshot: Snapshot, verdict: Verdict) -> Markup:
    stacks, culprits = merged_stacks(snapshot, verdict), set(verdict.culprits)
    blocks = [
        _folded(
            f"{stack.title} {stack.frames[0]}",
            capitalised(stack.title),
            _frames(stack.frames),
            open_=index < _FIRST_STACKS and (stack.awaited or (stack.main and not stack.in_worker)),
            class_="stack culprit" if stack.ranks <= culprits else "stack",
        )
        for index, stack in enumerate(stacks[:_MOST_STACKS])
    ]
    if rest := blocks[_FIRST_STACKS + 2 :]:
        blocks[_FIRST_STACKS + 2 :] = [_folded("stacks", f"{len(rest)} more", *rest)]
    notes = missing_stacks(snapshot)[:5]
    if len(stacks) > _MOST_STACKS:
        notes.append(f"{len(stacks) - _MOST_STACKS} more are only in the JSON.")
    if blocks:
        blocks.insert(0, note("Identical stacks are merged. Innermost frame first; your own code is in bold."))
    return section("Stacks", *blocks, *map(note, notes), id="stacks")


def _profiles(ranks: Sequence[Rank]) -> Markup:
    blocks = [
        _folded(f"profile {rank.rank} {index}", title, _frames(frames), open_=index == 0, class_="stack")
        for rank in ranks[:2]
        for index, (title, frames) in enumerate(facts.hotspots(rank))
    ]
    return section("Where the time goes", *blocks, id="profiles")


def _listing(title: str, lines: Sequence[str]) -> Markup:
    if not lines:
        return Markup()
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f"{len(lines) - _MOST_LINES} more are only in the JSON."]
    first, rest = (tag("ul", *(tag("li", line) for line in part), class_="facts") for part in (lines[:8], lines[8:]))
    return section(title, first, _folded(title, f"{len(lines) - 8} more", rest) if lines[8:] else "")
