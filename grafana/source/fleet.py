"""Every job, its state and its step rate."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.source.frame import frame, job_link
from grafana.source.panels import Column, first_state, graph, listing, timeline
from grafana.source.queries import (
    EACH_JOB,
    FLEET,
    checkpoint_age,
    goodput,
    job_states,
    step_rate,
    time_left,
    verdict,
    world_size,
)


def build() -> Dashboard:
    states = job_states(FLEET)
    state = first_state(states, EACH_JOB)
    jobs = listing(
        "Jobs",
        "Every job seen in the last hour, those in trouble first. Down: no rank is alive, and the job neither "
        "finished nor was cancelled. Time left: until memory or a disk runs out, once a watcher warns.",
        ["train_job", "namespace"],
        [
            Column("State", "none", state, states),
            Column("Ranks", "none", world_size(FLEET)),
            Column("Step", "locale", f"min by ({EACH_JOB}) (train_steps_total{{{FLEET}}})"),
            Column("Steps a second", "short", step_rate(FLEET)),
            Column("Last step", "s", f"max by ({EACH_JOB}) (train_watcher_step_age_seconds{{{FLEET}}})"),
            Column("Goodput", "percentunit", goodput(FLEET)),
            Column("Last checkpoint", "s", checkpoint_age(FLEET)),
            Column("Time left", "s", time_left(FLEET)),
        ],
        {"train_job": job_link("__data.fields")},
    )
    verdicts = listing(
        "Verdicts",
        "For each job in trouble, the rank that has been blamed longest.",
        ["train_job", "namespace", "rank", "host", "kind", "cause", "where"],
        [Column("For", "s", f"topk by ({EACH_JOB}) (1, {verdict(FLEET)})")],
        {"train_job": job_link("__data.fields")},
    )
    name = "{{train_job}} {{namespace}}"
    history = timeline("State", "Each job's state over time.", states, {name: state})
    pace = graph("Step rate", "Steps a second of each job's slowest rank.", "short", {name: step_rate(FLEET)})
    return (
        frame("fleet", "Every training job, its state and its step rate.")
        .with_panel(jobs.height(10))
        .with_panel(verdicts)
        .with_panel(history.data_links([job_link("__field.labels")]))
        .with_panel(pace.span(24).data_links([job_link("__field.labels")]))
    )
