import pytest

PROGRAM = "step_cases.py"
pytestmark = pytest.mark.xdist_group("step_cases")


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "accumulation",
        "sharded_optimizer",
        "subclassed_optimizer",
        "one_call_for_each_sub_group",
        "two_optimizers_one_backward",
        "gan",
        "gan_five_to_one",
        "gan_one_to_five",
        "sweep_in_one_group",
        "sweep_with_a_pruned_trial",
        "sweep_of_gans",
        "second_stage_with_a_new_optimizer",
        "optimizer_in_backward",
        "lbfgs",
        "skipped_steps",
        "resuming_a_distributed_checkpoint",
        "compiled_step",
        "copies_and_pickles",
        "manual_steps",
    ],
)
def test_steps_equal_the_scripts_own(cases_job, case):
    for rank in (0, 1):
        seen = cases_job.report(case, rank)
        assert seen["changes"]["train_steps_total"] == seen["result"]
        assert seen["changes"]["train_step_duration_seconds_count"] == seen["result"]


@pytest.mark.parametrize(
    ("case", "batches", "samples"),
    [
        ("samples_with_a_short_last_batch", 6, 22),
        ("samples_collated_time_first", 6, 22),
        ("samples_not_evident", 22, 0),
        ("samples_in_lists_of_dicts", 3, 12),
        ("samples_in_ready_made_batches", 3, 12),
        ("watch", 6, 18),
        ("watch_around_a_loader", 12, 44),
    ],
)
def test_each_batch_is_counted_once_and_samples_where_evident(cases_job, case, batches, samples):
    changes = cases_job.report(case)["changes"]
    assert changes["train_batches_total"] == changes["train_dataloader_wait_seconds_count"] == batches
    assert changes["train_samples_total"] == samples


def test_a_watched_loader_still_acts_like_the_loader(cases_job):
    assert cases_job.report("watch_around_a_loader")["result"] == [6, 4, 6, 6]


def test_watch_times_the_wait(cases_job):
    assert cases_job.report("watch")["changes"]["train_dataloader_wait_seconds_sum"] >= 6 * 0.02


def test_manual_counts_replace_ours_and_a_bad_one_is_only_logged(cases_job):
    changes = cases_job.report("manual_steps")["changes"]
    assert (changes["train_samples_total"], changes["train_tokens_total"]) == (40, 400)
    assert "samples is 'many', but must be a number" in cases_job.log


def test_checkpoints_compiling_and_the_users_phases_get_their_time(cases_job):
    seen = cases_job.report("phases")
    for phase, seconds in seen["result"].items():
        assert seen["changes"][f"train_phase_seconds_total:{phase}"] == pytest.approx(seconds, rel=0.1, abs=0.05)
    assert cases_job.report("compiled_step")["changes"]["train_phase_seconds_total:compile"] > 0.1


def test_no_probe_but_the_one_that_was_misused_failed(cases_job):
    after = cases_job.report("manual_steps")["after"]
    assert [key for key in after if "probe_errors" in key] == ["train_exporter_probe_errors_total:steps"]


def test_each_trial_of_a_sweep_counts_though_the_earlier_optimizers_are_kept(launch):
    source = """
        trials = []
        for _ in range(3):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            trials.append(step := trainer())
            for _ in range(5):
                step()
            dist.destroy_process_group()
    """
    assert launch(source, ranks=0).finish().value("train_steps_total") == 15


def test_each_trial_counts_in_a_sweep_with_no_process_group(launch):
    source = """
        trials = []
        for _ in range(3):
            trials.append(step := trainer())
            for _ in range(20):
                step()
    """
    assert launch(source, ranks=0).finish().value("train_steps_total") == 60
