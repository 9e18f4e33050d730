"""The state and verdict that the dashboards give a job, through our real metrics and the shipped recording rules."""

from dataclasses import replace

import pytest

from tests.integration.alerts.stories import (
    TICK,
    A,
    B,
    each,
    input_series,
    moving,
    run_promtool,
    starting,
    swap,
    watcher,
)
from tests.support import samples
from tests.support.dashboards import PANELS, filled, state_names

CHANGES_AT, LOOKS_AT = 60, 240


def waiting(ranks):
    return each(samples.waiting, ranks, 100)


def both(change, *arguments):
    return {"a": watcher(change(A, *arguments)), "b": watcher(change(B, *arguments))}


def ended(state):
    return both(lambda ranks: each(samples.ended, ranks, state))


KILLED = {
    "a": watcher(waiting(A)),
    "b": watcher(swap(waiting(B), samples.ended(B[1], "failed", 100)), "dead", "dead", [5]),
}
CHECKPOINTING = {"a": watcher(swap(waiting(A), replace(A[0], phase="checkpoint"))), "b": watcher(waiting(B))}
STUCK = {"a": watcher(waiting(A + B), "stall", "collective_stuck")}
DIVERGED = {"a": watcher(A, "diverged", "not_finite"), "b": watcher(B, "diverged", "not_finite", [5])}
LEAKING = moving() | {"b": watcher(B, "near_limit", "memory", [6], lasted_seconds=3600.0)}
FILLING = {"a": watcher(A, "near_limit", "disk"), "b": watcher(B, "near_limit", "disk")}
SLOWER = {"a": watcher(A, "slow", "slowdown"), "b": watcher(B, "slow", "slowdown")}

# What is served after the change and after the next scrape, the state, and the verdict's labels.
SITUATIONS = {
    "healthy": (moving(), None, "Running", None),
    "starting": (both(starting, 100), None, "Starting or finishing", None),
    "waiting for a checkpoint on another node": (CHECKPOINTING, None, "Running", None),
    "slow": (moving() | {"b": watcher(B, "slow", "straggler", [6])}, None, "Slow", 'cause="straggler",rank="6"'),
    "slower than before": (SLOWER, None, "Slow", 'cause="slowdown"'),
    "diverged": (DIVERGED, None, "Diverged", 'cause="not_finite",rank="5"'),
    "diverged while another node leaks": (LEAKING | {"a": DIVERGED["a"]}, None, "Diverged", 'cause="not_finite"'),
    "diverged with a node unseen": ({"a": DIVERGED["a"]}, None, "Diverged", 'cause="not_finite"'),
    "a leak": (LEAKING, None, "Running out", 'cause="memory",rank="6"'),
    "a shared disk that fills": (FILLING, None, "Running out", 'cause="disk"'),
    "all in one collective": (STUCK, None, "Stalled", 'cause="collective_stuck"'),
    "a silent node": ({"a": watcher(waiting(A))}, None, "Stalled", 'cause="silent",rank="4-7"'),
    "a node that cannot be scraped": ({"a": watcher(A)}, None, "Ranks unseen", 'cause="silent",rank="4-7"'),
    "a killed rank": (KILLED, None, "Rank dead", 'cause="dead",rank="5"'),
    "gone after a killed rank": (KILLED, {}, "Down", 'cause="dead",rank="5"'),
    "finished and gone": (ended("finished"), {}, "Ended", None),
    "cancelled and gone": (ended("cancelled"), {}, "Ended", None),
    "vanished": ({}, None, "Down", None),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_job_has_the_right_state_and_verdict(situation, tmp_path):
    first, later, state, verdict = SITUATIONS[situation]

    def story(now):
        return moving() if now < CHANGES_AT else first if later is None or now <= CHANGES_AT + TICK else later

    def check(title, shape, expected):
        query = filled(PANELS[title]["targets"][0]["expr"], {"namespace": "compact"})
        return {"expr": shape.format(query), "eval_time": f"{LOOKS_AT}s", "exp_samples": expected}

    [number] = [number for number, name in state_names(PANELS["job/State"]).items() if name == state]
    blamed = [{"labels": f"{{{verdict}}}", "value": 1}] if verdict else []
    checks = [
        *(check(title, "sum({})", [{"labels": "{}", "value": number}]) for title in ("job/State", "fleet/Jobs")),
        *(check(title, "count by (rank, cause) ({})", blamed) for title in ("job/Verdict", "fleet/Verdicts")),
    ]
    run_promtool(
        tmp_path, {"input_series": input_series(story, range(0, LOOKS_AT + 1, TICK)), "promql_expr_test": checks}
    )
