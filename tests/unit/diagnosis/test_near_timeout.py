from train_exporter.diagnosis.judge import diagnose
from train_exporter.model.snapshot import Group, Interval, PendingOp, Rank, Rendezvous, Snapshot


def test_a_moving_culprits_cause_is_where_its_time_goes_and_not_where_it_was_caught():
    def group(entered):
        return (Group("0", ((0, 2, 1),), "gloo", 40.0, entered, completed=1),)

    lately = (Interval(0.0, 10.0, phase_seconds={"compute": 8.0, "input": 2.0}),) * 3
    evaluating = Rank(0, phase="input", groups=group(1), recent_intervals=lately)
    waiting = Rank(1, groups=group(2), pending=(PendingOp("barrier", "0", 2, 21.0, blocking=True),))
    verdict = diagnose(Snapshot("job", world_size=2, ranks=(evaluating, waiting)))
    assert (verdict.kind, verdict.cause, verdict.culprits) == ("near_timeout", "user_code", (0,))


def test_a_rank_that_has_not_come_to_the_rendezvous_is_named_at_half_of_its_timeout():
    waiting = Rank(
        0, state="starting", rendezvous=Rendezvous("init_process_group", "", 1, 31.0, 60.0), rendezvous_calls=1
    )
    verdict = diagnose(Snapshot("job", world_size=2, ranks=(waiting,), absent_ranks=(1,)))
    assert (verdict.kind, verdict.cause, verdict.culprits) == ("near_timeout", "rendezvous", (1,))
    assert verdict.timeout_seconds == 60
