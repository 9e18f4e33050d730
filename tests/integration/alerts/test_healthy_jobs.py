"""Situations that look like trouble, and must set off no alert at all."""

from dataclasses import replace

import pytest

from tests.integration.alerts.stories import A, B, each, moving, starting, swap, tell, watcher
from tests.integration.alerts.test_job_down import RESET, crashed, ending
from tests.support.samples import blocked, ended, waiting


def saving(rank, seconds):
    """Bytes land, which is progress, but no step is taken."""
    return replace(rank, phase="checkpoint", step_age_seconds=seconds)


def rank_0_saves(seconds):
    return {
        "a": watcher(swap(each(waiting, A, seconds, "barrier"), saving(A[0], seconds))),
        "b": watcher(each(waiting, B, seconds, "barrier")),
    }


def test_a_ten_minute_start(tmp_path):
    def story(now):
        late = {"b": watcher(starting(B, now - 480))} if now >= 480 else {}
        return {"a": watcher(starting(A, now))} | late if now < 600 else moving()

    tell(tmp_path, story, 1200)


def test_five_minute_steps(tmp_path):
    def story(now):
        ranks = each(blocked, A + B, now % 300, limit_seconds=900.0)
        return {"a": watcher(ranks[:4]), "b": watcher(ranks[4:])}

    tell(tmp_path, story, 2100)


def test_a_six_minute_checkpoint_on_all_ranks(tmp_path):
    def story(now):
        return {"a": watcher(each(saving, A, now)), "b": watcher(each(saving, B, now))} if now <= 360 else moving()

    tell(tmp_path, story, 600)


def test_a_six_minute_checkpoint_on_rank_0_whose_node_misses_scrapes(tmp_path):
    def story(now):
        served = rank_0_saves(now) if now <= 360 else moving()
        return {"b": served["b"]} if 180 < now <= 270 else served

    tell(tmp_path, story, 600)


@pytest.mark.parametrize("last_scrape_of_b", [None, "finished", "still waiting"])
def test_a_finish_right_after_a_long_checkpoint_on_rank_0(tmp_path, last_scrape_of_b):
    def story(now):
        if now <= 360:
            return rank_0_saves(now)
        far = {"finished": {"b": watcher(each(ended, B))}, "still waiting": {"b": rank_0_saves(now)["b"]}, None: {}}
        return {"a": watcher(each(ended, A))} | far[last_scrape_of_b] if now == 375 else {}

    tell(tmp_path, story, 900)


def test_a_last_checkpoint_after_the_other_node_has_finished_and_left(tmp_path):
    def story(now):
        if now <= 60 or now > 615:
            return moving() if now <= 60 else {}
        near = each(ended, A) if now == 615 else swap(each(ended, A), saving(A[0], now - 60))
        return {"a": watcher(near)} | ({"b": watcher(each(ended, B))} if now == 75 else {})

    tell(tmp_path, story, 1200)


def test_a_finish_that_is_scraped_once_stays_quiet_until_the_job_is_forgotten(tmp_path):
    tell(tmp_path, ending({"a": watcher(each(ended, A)), "b": watcher(each(ended, B))}), 4200)


def test_a_finish_that_is_scraped_on_one_node_only(tmp_path):
    tell(tmp_path, ending({"b": watcher(each(ended, B))}), 600)


@pytest.mark.parametrize("peers", [each(ended, B, "cancelled"), each(ended, B, "failed", failure=RESET)])
def test_a_cancel_also_when_peers_fail_before_their_signal_arrives(tmp_path, peers):
    tell(tmp_path, ending({"a": watcher(each(ended, A, "cancelled")), "b": watcher(peers)}), 600)


def test_an_elastic_restart_and_then_a_finish(tmp_path):
    def story(now):
        if now <= 75:
            return moving() if now <= 60 else crashed()
        if now <= 600:
            return {} if now < 240 else moving(attempt=1)
        return {"a": watcher(each(ended, A), attempt=1)} if now == 615 else {}

    tell(tmp_path, story, 1200)


def test_a_new_run_with_the_name_of_one_that_had_restarted_often(tmp_path):
    tell(tmp_path, lambda now: moving(attempt=5 if now < 120 else 0), 600)


def test_a_scale_down(tmp_path):
    tell(tmp_path, lambda now: moving() if now <= 60 else {"a": watcher(A, world_size=4)}, 900)


def test_a_gap_of_30_s_in_all_scrapes(tmp_path):
    tell(tmp_path, lambda now: {} if 60 < now <= 90 else moving(), 600)


def test_a_clock_five_minutes_behind(tmp_path):
    tell(tmp_path, lambda now: moving(taken_at=now - 300), 600)


def test_a_finish_right_after_rank_0_worked_alone_for_long(tmp_path):
    def story(now):
        if now <= 15 or now > 375:
            return moving() if now <= 15 else {}
        near = swap(each(waiting, A, now, "barrier"), blocked(A[0], now))
        working = watcher(near, "stall", "user_code", [0], working=True, page_after_seconds=900.0)
        return rank_0_saves(now) | {"a": working if now < 375 else watcher(each(ended, A))}

    tell(tmp_path, story, 600)


def test_restarts_that_one_node_counted_hours_apart(tmp_path):
    tell(tmp_path, lambda now: {"a": watcher(A, attempt=1 + now // 2100), "b": watcher(B)}, 4700)
