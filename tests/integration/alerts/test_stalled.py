"""Situations that page, once. Most faults begin at 60 s, so the limit and page_after run out at 195 s."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.integration.alerts.stories import PROMETHEUS, A, B, each, moving, starting, swap, tell, watcher
from tests.support import evidence
from tests.support.samples import READ_SAMPLE, blocked, ended, rank, waiting
from train_exporter.model.snapshot import Frame, Rendezvous

PAGE = "TrainingStalled"
RUN = f" Run: train-exporter diagnose --prometheus {PROMETHEUS} --job='llama-ft'"
LOADER = "rank 5 on gpu-8: dataloader in read_sample (data.py:41). Job llama-ft is stalled."
LOADER_PAGE = f"{LOADER} 7 waiting in all_reduce (ranks 0-3, 4, 6-7).{RUN}"
SAVE = Frame("save", "checkpoint.py", 12)


def blocked_loader(seconds, **changes):
    if seconds <= 15:
        return moving(**changes)
    far = swap(each(waiting, B, seconds), blocked(B[1], seconds))
    return {
        "a": watcher(each(waiting, A, seconds), **changes),
        "b": watcher(far, "stall", "dataloader", [5], READ_SAMPLE, **changes),
    }


def test_a_hang_pages_on_time_and_resolves_when_the_job_resumes(tmp_path):
    def story(now):
        return blocked_loader(now - 60) if now <= 300 else moving()

    tell(tmp_path, story, 600, {PAGE: (195, 435)}, [(PAGE, 195, LOADER_PAGE), (PAGE, 420, LOADER_PAGE)])


def test_a_cascade_through_groups_names_the_root_and_not_those_it_holds_up(tmp_path):
    def story(now):
        if now <= 75:
            return moving()
        far = swap(each(waiting, B, now - 60, "all_gather", "1"), blocked(B[1], now - 60))
        return blocked_loader(now - 60) | {"b": watcher(far, "stall", "dataloader", [5], READ_SAMPLE)}

    text = f"{LOADER} 3 waiting in all_gather (ranks 4, 6-7). 4 waiting in all_reduce (ranks 0-3).{RUN}"
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_all_ranks_of_two_nodes_in_one_collective_page_with_no_culprit(tmp_path):
    def story(now):
        return {"a": watcher(each(waiting, A, max(0, now - 60))), "b": watcher(each(waiting, B, max(0, now - 60)))}

    text = f"no culprit known. Job llama-ft is stalled. 8 waiting in all_reduce (ranks 0-3, 4-7).{RUN}"
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_all_ranks_of_one_node_in_one_collective_page_with_the_cause(tmp_path):
    def story(now):
        if now <= 75:
            return {"a": watcher(A, world_size=4)}
        return {"a": watcher(each(waiting, A, now - 60), "stall", "collective_stuck", world_size=4)}

    text = f"no culprit known: collective_stuck. Job llama-ft is stalled. 4 waiting in all_reduce (ranks 0-3).{RUN}"
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_a_mismatch_across_nodes_is_tallied_smallest_side_first(tmp_path):
    def story(now):
        seconds = max(0, now - 60)
        far = swap(each(waiting, B, seconds), waiting(B[3], seconds, "barrier"))
        return {"a": watcher(each(waiting, A, seconds)), "b": watcher(far)}

    tally = "1 waiting in barrier (rank 7). 7 waiting in all_reduce (ranks 0-3, 4-6)."
    text = f"no culprit known. Job llama-ft is stalled. {tally}{RUN}"
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_a_hang_that_the_watchdog_kills_pages_once_and_then_warns(tmp_path):
    def story(now):
        return blocked_loader(now - 60) if now <= 660 else {}

    down = "rank 5 on gpu-8: dataloader in read_sample (data.py:41). Job llama-ft has no live rank, and neither "
    firing = {PAGE: (195, 795), "TrainingJobDown": (1035, None)}
    tell(tmp_path, story, 1200, firing, [("TrainingJobDown", 1035, down + "finished nor was cancelled.")])


def test_a_node_that_vanishes_while_peers_wait_is_named(tmp_path):
    def story(now):
        return moving() if now <= 60 else {"a": watcher(each(waiting, A, now - 60))}

    text = (
        "ranks 4-7 on gpu-8: silent. Job llama-ft is stalled. Ranks not seen: 4. 4 waiting in all_reduce (ranks 0-3)."
    )
    tell(tmp_path, story, 420, {PAGE: (195, None)}, [(PAGE, 195, text + RUN)])


def test_a_frozen_rank_that_serves_itself_is_named_among_those_of_its_host(tmp_path):
    def story(now):
        ranks = A if now <= 60 else [waiting(each, now - 60) for each in A if each.rank != 2]
        return {f"a:{each.rank}": watcher([each], world_size=4) for each in ranks}

    text = (
        "rank 2 on gpu-7: silent. Job llama-ft is stalled. Ranks not seen: 1. 3 waiting in all_reduce (ranks 0, 1, 3)."
    )
    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, text + RUN)])


def test_a_killed_rank_that_local_peers_wait_for_pages_whatever_their_limit(tmp_path):
    def story(now):
        if now <= 60:
            return {"a": watcher(A, world_size=4)}
        ranks = swap(each(waiting, A, now - 60, limit_seconds=900.0), ended(A[2], "failed", now - 60))
        return {"a": watcher(ranks, "dead", "dead", [2], world_size=4)}

    text = f"rank 2 on gpu-7: dead. Job llama-ft is stalled. 3 waiting in all_reduce (ranks 0-1, 3).{RUN}"
    tell(tmp_path, story, 300, {PAGE: (180, None)}, [(PAGE, 180, text)])


def test_a_killed_rank_is_still_named_after_its_watcher_has_left(tmp_path):
    def story(now):
        if now <= 60:
            return moving()
        far = swap(each(ended, B, "cancelled", now - 60), ended(B[2], "failed", now - 60))
        near = {"a": watcher(each(waiting, A, now - 60))}
        return near | ({"b": watcher(far, "dead", "dead", [6])} if now <= 90 else {})

    text = f"rank 6 on gpu-8: dead. Job llama-ft is stalled. 4 waiting in all_reduce (ranks 0-3).{RUN}"
    tell(tmp_path, story, 420, {PAGE: (195, None)}, [(PAGE, 195, text), (PAGE, 420, text)])


def test_a_node_that_exits_early_while_peers_wait_is_named(tmp_path):
    def story(now):
        if now <= 60:
            return moving()
        return {"a": watcher(each(waiting, A, now - 60))} | ({"b": watcher(each(ended, B))} if now <= 75 else {})

    text = "ranks 4-7 on gpu-8: silent. Job llama-ft is stalled. Ranks not seen: 4. Ranks finished: 4. "
    text += f"4 waiting in all_reduce (ranks 0-3).{RUN}"
    tell(tmp_path, story, 600, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_a_job_whose_other_node_never_comes_pages_after_grace(tmp_path):
    def story(now):
        call = Rendezvous("init_process_group", age_seconds=now)
        return {"a": watcher(each(replace, starting(A, now), rendezvous=call))}

    text = f"no culprit known. Job llama-ft is stalled. Ranks not seen: 4.{RUN}"
    tell(tmp_path, story, 1140, {PAGE: (1020, None)}, [(PAGE, 1020, text)])


def test_a_job_that_never_takes_a_step_pages_after_grace(tmp_path):
    def story(now):
        return {"a": watcher(starting(A, now)), "b": watcher(starting(B, now))}

    tell(tmp_path, story, 1140, {PAGE: (1020, None)})


@pytest.mark.parametrize("peers_finished", [False, True])
def test_a_checkpoint_that_hangs_is_blamed_and_its_peers_are_not(tmp_path, peers_finished):
    def story(now):
        if now <= 75:
            return moving()
        peers = each(ended, A + B) if peers_finished else each(waiting, A + B, now - 60, "barrier")
        near = {"a": watcher(swap(peers[:4], blocked(A[0], now - 60)), "stall", "checkpoint", [0], SAVE)}
        return near if peers_finished and now > 90 else near | {"b": watcher(peers[4:])}

    text = "rank 0 on gpu-7: checkpoint in save (checkpoint.py:12). Job llama-ft is stalled."
    text += RUN if peers_finished else f" 7 waiting in barrier (ranks 1-3, 4-7).{RUN}"
    tell(tmp_path, story, 600, {PAGE: (195, None)}, [(PAGE, 195, text)])


def test_one_stalled_rank_pages_in_a_job_with_no_collectives(tmp_path):
    def story(now):
        if now <= 75:
            return moving()
        return moving() | {"b": watcher(swap(B, blocked(B[1], now - 60)), "stall", "dataloader", [5], READ_SAMPLE)}

    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, LOADER + RUN)])


def test_a_visibly_working_culprit_holds_back_the_page_of_the_whole_job(tmp_path):
    def story(now):
        served = blocked_loader(now - 60)
        snapshot, verdict = served["b"]
        return served | {"b": (snapshot, replace(verdict, working=True, page_after_seconds=600.0))}

    tell(tmp_path, story, 720, {PAGE: (675, None)})


def test_a_working_culprits_page_still_comes_before_the_timeout_of_another_nodes_ranks(tmp_path):
    def story(now):
        if now <= 75:
            return moving()
        working = watcher(each(blocked, B, now - 60), "stall", "user_code", [5], SAVE, page_after_seconds=885.0)
        return {"a": watcher(each(waiting, A, now - 60, timeout_seconds=600.0)), "b": working}

    tell(tmp_path, story, 645, {"TrainingNearTimeout": (360, None), PAGE: (585, None)})


def test_flaky_scrapes_neither_resolve_the_page_nor_lose_its_culprit(tmp_path):
    def story(now):
        answering = {0: "a", 15: "b"}.get(now % 45)
        return {name: served for name, served in blocked_loader(now - 60).items() if name == answering}

    tell(tmp_path, story, 900, {PAGE: (195, None)}, [(PAGE, now, LOADER_PAGE) for now in (195, 225, 600)])


def test_a_clock_an_hour_ahead_changes_nothing(tmp_path):
    tell(tmp_path, lambda now: blocked_loader(now - 60, taken_at=now + 3600), 300, {PAGE: (195, None)})


def test_a_watcher_that_is_scraped_twice_counts_once(tmp_path):
    def story(now):
        return {f"{name}/{box}": served for name, served in blocked_loader(now - 60).items() for box in ("x", "y")}

    tell(tmp_path, story, 300, {PAGE: (195, None)}, [(PAGE, 195, LOADER_PAGE)])


def test_a_hang_after_a_restart_on_new_pods_forgets_the_old_ones(tmp_path):
    near, far = each(replace, A, host="gpu-1"), each(replace, B, host="gpu-2")

    def story(now):
        if now <= 30:
            return moving()
        if now <= 60:
            return {"b": watcher(each(ended, B, "failed"), "dead", "dead", [6])}
        if now <= 120:
            return {}
        return {"c": watcher(near), "d": watcher(far)} if now <= 300 else {"c": watcher(each(waiting, near, now - 300))}

    text = (
        "ranks 4-7 on gpu-2: silent. Job llama-ft is stalled. Ranks not seen: 4. 4 waiting in all_reduce (ranks 0-3)."
    )
    tell(tmp_path, story, 600, {PAGE: (435, None)}, [(PAGE, 435, text + RUN)])


def test_a_hang_after_a_scale_down_does_not_blame_the_node_that_left(tmp_path):
    def story(now):
        if now <= 60:
            return moving()
        ranks = each(waiting, A, max(0, now - 180))
        return {"a": watcher(ranks[:2], world_size=4), "c": watcher(ranks[2:], world_size=4)}

    text = f"no culprit known. Job llama-ft is stalled. 4 waiting in all_reduce (ranks 0-1, 2-3).{RUN}"
    tell(tmp_path, story, 420, {PAGE: (315, None)}, [(PAGE, 315, text)])


def test_many_culprits_are_cut_short(tmp_path):
    def story(now):
        ranks = [blocked(rank(number, checkpoints=()), 200 + now) for number in range(6)]
        return {"a": watcher(ranks, "stall", "user_code", range(6), world_size=6)}

    named = "; ".join(f"rank {number} on gpu-7: user_code" for number in range(3))
    text = f"{named}. Job llama-ft is stalled. Ranks blamed: 6.{RUN}"
    tell(tmp_path, story, 15, {PAGE: (0, None)}, [(PAGE, 0, text)])


@pytest.mark.parametrize("job", ["""it's "{{ $x }}" \\ %d é}""", "'v2'-812", "-x $(y) 'v2'"])
def test_a_job_name_stays_text_in_queries_and_in_the_command(tmp_path, job):
    text = LOADER_PAGE.replace("Job llama-ft", f"Job {job}").replace("llama-ft", job.replace("'", "'\\''"))
    tell(tmp_path, lambda now: blocked_loader(now - 60, job=job), 210, {PAGE: (195, None)}, [(PAGE, 195, text)], job)
    # A shell reads the page's command, and `diagnose` must then find the job by that name.
    with evidence.serving(evidence.stalled(job=job)) as node:
        command = f"{sys.executable} -m train_exporter diagnose --json {node.address} {text[text.rindex('--job=') :]}"
        assert json.loads(subprocess.run(command, shell=True, capture_output=True).stdout).get("job") == job


def test_a_restart_that_lacks_a_pod_does_not_blame_the_rank_that_crashed_before(tmp_path):
    def story(now):
        if now <= 60:
            return moving() if now <= 30 else {"b": watcher(each(ended, B, "failed"), "dead", "dead", [6])}
        call = Rendezvous("init_process_group", age_seconds=now - 120)
        return {"c": watcher(each(replace, starting(A, now - 120), rendezvous=call))} if now >= 120 else {}

    text = f"ranks 4-7 on gpu-8: silent. Job llama-ft is stalled. Ranks not seen: 4. Ranks failed: 4.{RUN}"
    tell(tmp_path, story, 1200, {PAGE: (1140, None)}, [(PAGE, 1140, text)])
