"""The timeline of phases by rank, and step time, as inline SVG on one time axis."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from statistics import median

from train_exporter.model.snapshot import Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.model.wording import duration, name_ranks, rank_ranges, step_time
from train_exporter.outputs.report.page.markup import Markup, joined, note, section, tag

# In the order they are stacked, from the bottom. Any other name is a phase that the user declared.
_PHASES = {
    "compute": "compute",
    "peers": "waiting for peers",
    "input": "waiting for input",
    "checkpoint": "checkpoint",
    "compile": "compile",
    "declared": "your own phases",
    "startup": "start-up",
    "finishing": "finishing",
}
_COLUMNS = 120
_MOST_ROWS = 16
_MOST_CULPRIT_ROWS = 4
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600)


def charts(snapshot: Snapshot, verdict: Verdict) -> Markup:
    """Both charts, or nothing until a rank has a timeline."""
    ranks = [rank for rank in snapshot.ranks if rank.timeline]
    span = max((each.age_seconds + each.seconds for rank in ranks for each in rank.timeline), default=0.0)
    if span < 0.001:
        return Markup()
    culprits = set(verdict.culprits)
    rows, seen = [], set[str]()
    for members in _bands(ranks, culprits):
        shares = _shares(members, span)
        seen |= shares.keys()
        numbers = [rank.rank for rank in members]
        label = name_ranks(numbers) if len(numbers) < 3 else f"ranks {numbers[0]}-{numbers[-1]}"
        heading = tag("div", label, class_="label culprit" if culprits >= set(numbers) else "label")
        rows.append(joined(heading, _strip(shares, f"Phases of ranks {rank_ranges(numbers)}")))
    keys = (tag("li", tag("i", class_=phase), words) for phase, words in _PHASES.items() if phase in seen)
    banded = note("A row of several ranks shows their mean.") if len(rows) < len(ranks) else ""
    legend, phases = tag("ul", *keys, class_="legend"), tag("div", *rows, _axis(span), class_="chart", id="timeline")
    return joined(section("Phases by rank", legend, phases, banded), _step_times(ranks, span))


def _bands(ranks: Sequence[Rank], culprits: set[int]) -> list[list[Rank]]:
    """The ranks of each row. Culprits have rows of their own, and neighbours share one when there are too many."""
    singled = set([rank.rank for rank in ranks if rank.rank in culprits][:_MOST_CULPRIT_ROWS])
    width = math.ceil(len(ranks) / _MOST_ROWS)
    keys = {rank.rank: (index // width, rank.rank if rank.rank in singled else -1) for index, rank in enumerate(ranks)}
    return [list(band) for _, band in groupby(ranks, lambda rank: keys[rank.rank])]


def _shares(ranks: Sequence[Rank], span: float) -> dict[str, list[float]]:
    """For each phase, its share of the ranks' time in each column."""
    # Each column's difference from the one before, so that a long interval costs no more than a short one.
    changes: dict[str, list[float]] = defaultdict(lambda: [0.0] * (_COLUMNS + 2))
    for rank in ranks:
        for interval in rank.timeline:
            total = sum(interval.phase_seconds.values())
            end = min((1 - interval.age_seconds / span) * _COLUMNS, _COLUMNS)
            start = max(end - interval.seconds / span * _COLUMNS, 0)
            for phase, seconds in interval.phase_seconds.items():
                if 0 < seconds <= total and start < end:
                    columns, share = changes[phase if phase in _PHASES else "declared"], seconds / total / len(ranks)
                    for edge, change in ((start, share), (end, -share)):
                        columns[int(edge)] += change * (1 - edge % 1)
                        columns[int(edge) + 1] += change * (edge % 1)
    # Rounding keeps a column in which nothing is known at exactly 0.
    return {phase: [round(share, 9) for share in accumulate(each[:_COLUMNS])] for phase, each in changes.items()}


def _strip(shares: dict[str, list[float]], label: str) -> Markup:
    """Each phase is drawn from the floor to the top of its band, over the one above it."""
    layers, tops = [], [0.0] * _COLUMNS
    known = [sum(column) or 1.0 for column in zip(*shares.values(), strict=True)]  # the last column is partly known
    for phase in (phase for phase in _PHASES if phase in shares):
        tops = [top + share / whole for top, share, whole in zip(tops, shares[phase], known, strict=True)]
        runs = groupby(round(100 - 100 * min(top, 1)) for top in tops)
        outline = "".join(f"V{height}h{len(list(run))}" for height, run in runs)
        layers.append(tag("path", tag("title", _PHASES[phase]), d=f"M0 100{outline}V100z", class_=phase))
    return _svg(*reversed(layers), label=label, class_="strip")


def _step_times(ranks: Sequence[Rank], span: float) -> Markup:
    by_column: dict[int, list[float]] = defaultdict(list)
    for rank in ranks:
        elapsed, stepped = 0.0, False
        for interval in rank.timeline:
            elapsed += interval.seconds
            if interval.steps > 0:
                if stepped and elapsed > 0:  # what came before the first step is start-up
                    by_column[round((1 - interval.age_seconds / span) * _COLUMNS)].append(elapsed / interval.steps)
                elapsed, stepped = 0.0, True
    if not by_column:
        return Markup()
    points = {column: median(by_column[column]) for column in sorted(by_column)}
    ceiling = _round_up(max(points.values()))
    outline = "L".join(f"{column} {100 - 100 * seconds / ceiling:.1f}" for column, seconds in points.items())
    idle = min(rank.step_age_seconds for rank in ranks)
    typical = median(points.values())
    caption, shade = f"Typically {step_time(typical)}.", Markup()
    if idle > max(3 * typical, 2 * span / _COLUMNS, 3):
        width = min(idle / span, 1) * _COLUMNS
        shade = tag("rect", x=f"{_COLUMNS - width:.1f}", width=f"{width:.1f}", height=100, class_="idle")
        caption += f" No rank has taken a step for {duration(idle)} (shaded)."
    grid, line = tag("path", d="M0 50H120", class_="grid"), tag("path", d=f"M{outline}h0", class_="line")
    plot = _svg(shade, grid, line, label=caption, class_="plot")
    labels = (tag("span", text) for text in (step_time(ceiling), step_time(ceiling / 2), "0"))
    chart = tag("div", tag("div", *labels, class_="scale"), plot, _axis(span), class_="chart", id="step-time")
    return section("Step time", note(caption), chart)


def _round_up(seconds: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(seconds, 1e-4)))
    return next(factor * power for factor in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 12) if factor * power >= seconds * 1.05)


def _svg(*children: Markup, label: str, class_: str) -> Markup:
    box = f"0 0 {_COLUMNS} 100"
    return tag("svg", *children, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label, class_=class_)


def _axis(span: float) -> Markup:
    tick = next((seconds for seconds in _TICK_SECONDS if span / seconds <= 6), math.ceil(span / 6))
    marks = [tag("text", "0", x="100%", y=14, text_anchor="end")]
    for age in range(tick, math.ceil(span), tick):
        text = f"\u2212{age // 60} min" if tick % 60 == 0 else f"\u2212{age} s"
        marks.append(tag("text", text, x=f"{100 - 100 * age / span:.1f}%", y=14, text_anchor="middle"))
    return joined(tag("div"), tag("svg", *marks, class_="axis", aria_hidden="true"))
