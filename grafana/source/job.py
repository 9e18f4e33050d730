"""One job. Each panel sums its ranks up or picks a few, so that none grows with the job."""

from typing import Any

from grafana_foundation_sdk.builders.dashboard import CustomVariable, Dashboard
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, VariableOption

from grafana.source import queries
from grafana.source.frame import frame, job_variable, rank_link, with_rows
from grafana.source.panels import NOT_COMPACT, Column, first_state, graph, listing, number, stacked, state_now, timeline
from grafana.source.queries import EACH_JOB, JOB, PHASE_COLORS, SLOWDOWN, mean, rate

PHASES = "train_phase_seconds_total"
THROTTLED = "train_gpu_throttle_seconds_total"
GOODPUT = "train_goodput_seconds_total"


def _over_range(counter: str, matchers: str) -> str:
    """Pinned to the end of the range. A plain topk would pick other ranks at every step, and so draw them all."""
    return f"max by (rank) (rate({counter}{{{JOB},{matchers}}}[$__range] @ end()))"


def _outliers(title: str, description: str, counter: str, matchers: str, pick: str) -> Any:
    share = rate(counter, f"{JOB},{matchers}")
    few = f"{share} and {pick}(5, {_over_range(counter, matchers)})"
    panel = graph(title, description, "percentunit", {"rank {{rank}}": few, "median": f"quantile(0.5, {share})"})
    return panel.override_by_query("A", [DynamicConfigValue("links", [rank_link("__field.labels").build()])])


def _verdict() -> list[Any]:
    states = queries.job_states(JOB)
    alive = f'max by (instance, status) (train_watcher_ranks{{{JOB},status=~"moving|overdue|stalled"}})'
    firing = f'group by (alertname, severity) (ALERTS{{{JOB},alertstate="firing"}})'
    return [
        state_now("State", "Unknown: the job is not seen.", states, first_state(states, EACH_JOB)).height(6),
        listing(
            "Verdict",
            "Who is to blame now, the earliest first. Move the end of the time range to see a past verdict.",
            ["rank", "host", "kind", "cause", "where"],
            [Column("For", "s", f"max without ({EACH_JOB}) (topk($ranks_shown, {queries.verdict(JOB)}))")],
            {"rank": rank_link("__data.fields")},
        ).span(20),
        listing("Alerts", "Those that fire for this job.", ["alertname", "severity"], [Column("", "none", firing)])
        .span(8)
        .height(4),
        number("Ranks alive", "Those that Prometheus sees.", "none", f"sum({alive})"),
        number("World size", "Ranks in the job.", "none", queries.world_size(JOB)),
        number("Step", "Of the rank that is furthest behind.", "locale", f"min(train_steps_total{{{JOB}}})"),
        number("Goodput", "Share of all wall time so far in productive steps.", "percentunit", queries.goodput(JOB)),
    ]


def _progress() -> list[Any]:
    steps = rate("train_steps_total", JOB)
    blamed = f"2 * group by (rank) (last_over_time(train_culprit_info{{{JOB}}}[$__range] @ end()))"
    waiting = _over_range(PHASES, 'phase="peers"')
    states = queries.rank_states(JOB)
    shown = f"({first_state(states, 'rank')})\nand topk($ranks_shown, {blamed} or 1 - {waiting})"
    panels = [
        graph("Step rate", "Steps a second.", "short", {"slowest rank": f"min({steps})", "fastest": f"max({steps})"}),
        *(
            graph(
                f"{name.title()} a second",
                "Added over ranks. Ranks that share a batch each count it.",
                "short",
                {name: f"sum({rate(f'train_{name}_total', JOB)})"},
            )
            for name in ("samples", "tokens")
        ),
        stacked(
            "Ranks by status",
            "Overdue: past the stall limit. Stalled: past page_after too. Victim: failed because a peer did.",
            "none",
            {"{{status}}": f"sum by (status) (max by (instance, status) (train_watcher_ranks{{{JOB}}}))"},
            {"moving": "green", "overdue": "orange", "stalled": "red", "failed": "dark-red", "finished": "gray"},
        ),
    ]
    return [
        *(panel.span(6) for panel in panels),
        timeline(
            "Ranks over time",
            "Ranks that were blamed in this range, then those that waited least for peers. A gap is a missed scrape.",
            states,
            {"rank {{rank}}": shown},
        ).data_links([rank_link("__field.labels")]),
    ]


def _at_risk() -> list[Any]:
    loss, norm = queries.finite("train_loss", JOB), queries.finite("train_grad_norm", JOB)
    # NaN less itself is NaN, and so is infinity less itself.
    not_finite = f"sum(max by (rank) (train_loss{{{JOB}}} - train_loss{{{JOB}}} != bool 0))"
    panels = [
        graph(
            "Loss",
            "What backward was last called on, at each scrape. A rank is left out while its loss is NaN or infinite, "
            "so a gap here shows in the next panel.",
            "none",
            {"mean": f"avg({loss})", "highest rank": f"max({loss})"},
            signed=True,
        ),
        graph("Ranks with no finite loss", "Those whose loss is NaN or infinite.", "none", {"ranks": not_finite}),
        graph(
            "Gradient norm",
            f"The highest finite one, if the job computes a norm. {NOT_COMPACT}",
            "none",
            {"highest rank": f"max({norm})"},
        ),
        graph(
            "Skipped updates",
            "Updates left out so far for gradients that were not finite. Empty before the first. A few are normal with "
            f"GradScaler. {NOT_COMPACT}",
            "none",
            {"worst rank": f"max(train_steps_skipped_total{{{JOB}}})"},
        ),
    ]
    return [
        *(panel.span(6) for panel in panels),
        graph(
            "Checkpoint age",
            "Time since any rank last finished a save, which is the training that a restart would lose.",
            "s",
            {"last checkpoint": queries.checkpoint_age(JOB)},
        ).no_value("No save seen."),
        graph(
            "Time left",
            "Until memory or the checkpoints' disk runs out, on the node that runs out first. Empty until a watcher "
            "warns.",
            "s",
            {"{{cause}}": queries.time_left(JOB, "cause")},
        ).no_value("No warning."),
        graph(
            "GPU allocator memory",
            f"Of the rank that has most. {queries.ALLOCATOR} {NOT_COMPACT}",
            "bytes",
            {"{{kind}}": f"max by (kind) (train_device_memory_bytes{{{JOB}}})"},
        ),
    ]


def _time() -> list[Any]:
    categories = f"sum by (category) ({rate(GOODPUT, JOB, 'instance, category')})"
    lost = f'avg by (category) ({GOODPUT}{{{JOB},category!="productive"}})'
    waits = mean("train_dataloader_wait_seconds", JOB, "rank")
    return [
        stacked(
            "Time by phase",
            "The average rank's share of wall time. Compact mode keeps input, compute, peers and other.",
            "percentunit",
            {"{{phase}}": f"avg by (phase) ({rate(PHASES, JOB, 'rank, phase')})"},
            PHASE_COLORS,
        ),
        stacked(
            "Goodput over time",
            "Share of wall time in productive steps, and what took the rest.",
            "percentunit",
            {"{{category}}": f"{categories} / on () group_left () (sum({categories}) > 0)"},
            PHASE_COLORS | {"productive": "green", "stragglers": "yellow", "stall": "red", "restart": "dark-red"},
        ),
        listing(
            "Time lost",
            "What the average node has lost so far, by category.",
            ["category"],
            [Column("Lost", "s", lost)],
        )
        .span(8)
        .height(8),
        _outliers(
            "Ranks that others wait for",
            "Share of time that the CPU spent waiting for peers. A rank far below the median holds the others back. "
            "On NCCL it is the GPU that waits, so see Own work on the GPU.",
            PHASES,
            'phase="peers"',
            "bottomk",
        ),
        _outliers(
            "Loader wait",
            "Share of time spent waiting for input, for the 5 ranks that waited most. Empty if the loop reads no "
            "DataLoader and nothing from train_exporter.watch(), since the share is then unknown.",
            PHASES,
            'phase="input"',
            "topk",
        ),
        graph(
            "Wait for a batch",
            f"Mean wait for the batches that arrived. {NOT_COMPACT}",
            "s",
            {"worst rank": f"max({waits})", "median": f"quantile(0.5, {waits})"},
        ),
    ]


def _collectives() -> list[Any]:
    waiting = f"sum by (op) (max by (op, ranks) (train_watcher_waiting_ranks{{{JOB}}}))"
    panels = [
        graph("Ranks waiting", "Ranks that have waited in an op for 5 s or more.", "none", {"{{op}}": waiting}),
        graph(
            "Timeout used",
            "The largest share of its timeout that a wait has used. At 100% the job crashes.",
            "percentunit",
            {"worst wait": f"max(train_watcher_timeout_used_ratio{{{JOB}}})"},
        ).axis_soft_max(1),
        graph(
            "Collective time",
            f"{queries.COLLECTIVE_TIME} {NOT_COMPACT}",
            "s",
            {"{{op}} ({{clock}})": queries.collective_time(JOB)},
        ),
        graph(
            "Collective traffic",
            f"Size of the tensors that the average rank passes. {NOT_COMPACT}",
            "Bps",
            {"{{op}}": f"avg by (op) ({rate('train_collective_bytes_total', JOB, 'rank, op')})"},
        ),
    ]
    return [panel.span(6) for panel in panels]


def _gpus() -> list[Any]:
    slowed = f"{rate(THROTTLED, f'{JOB},{SLOWDOWN}')} and topk(5, {_over_range(THROTTLED, SLOWDOWN)} > 0)"
    busy = f"train_gpu_utilization_ratio{{{JOB}}}"
    faults = f"topk($ranks_shown, group by (rank, host, gpu, fault) (train_gpu_fault_info{{{JOB}}}))"
    work = queries.device_work(JOB)
    most_work = f"{work} and topk(5, {queries.device_work(JOB, '[$__range] @ end()')})"
    panels = [
        graph(
            "Own work on the GPU",
            "Share of a step that is not a wait for peers or input, by the GPU's clock, for the 5 ranks with the most. "
            f"A rank above the median has a slow GPU or more work. {NOT_COMPACT}",
            "percentunit",
            {"rank {{rank}}": most_work, "median": f"quantile(0.5, {work})"},
        ).override_by_query("A", [DynamicConfigValue("links", [rank_link("__field.labels").build()])]),
        graph(
            "Throttle reasons",
            "Share of time for which each reason held down the worst GPU. The power cap is normal under full load. "
            "Compact mode keeps thermal and hardware slowdowns.",
            "percentunit",
            {"{{reason}}": rate(THROTTLED, JOB, "reason")},
        ),
        graph(
            "Slowed GPUs",
            "The 5 ranks that heat or a hardware slowdown held down longest.",
            "percentunit",
            {"rank {{rank}}": slowed},
        ).data_links([rank_link("__field.labels")]),
        graph(
            "GPU utilization",
            f"Share of time in which a kernel ran. A GPU that waits in NCCL counts as busy. {NOT_COMPACT}",
            "percentunit",
            {"lowest": f"min({busy})", "median": f"quantile(0.5, {busy})"},
        ),
    ]
    return [
        *(panel.span(6) for panel in panels),
        listing(
            "GPU faults",
            "GPUs that are lost, or have had a fatal Xid or ECC error.",
            ["rank", "host", "gpu", "fault"],
            [Column("", "none", faults)],
            {"rank": rank_link("__data.fields")},
        ),
    ]


def build() -> Dashboard:
    shown = CustomVariable("ranks_shown").label("Ranks shown").values("8,16,32,64")
    dashboard = frame("job", "One training job: who holds it back, and where its time goes.")
    dashboard.with_variable(job_variable()).with_variable(shown.current(VariableOption(text="16", value="16")))
    rows = {
        "Verdict": _verdict(),
        "Progress": _progress(),
        "Work at risk": _at_risk(),
        "Where time goes": _time(),
        "Collectives": _collectives(),
        "GPUs": _gpus(),
    }
    return with_rows(dashboard, rows)
