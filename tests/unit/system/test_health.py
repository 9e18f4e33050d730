from train_exporter.system.health import EXCEPTION_STANDS_SECONDS, Health


def test_an_exception_that_does_not_recur_stops_counting_as_down_and_a_lasting_problem_does_not():
    clock = [0.0]
    health = Health(lambda _: None, lambda: clock[0])
    health.failed("listen", "the port is taken")
    for collector in ("stacks", "node"):
        with health.guard(collector):
            raise OSError
    clock[0] = EXCEPTION_STANDS_SECONDS - 1
    with health.guard("node"):
        raise OSError
    assert health.up == {"listen": False, "stacks": False, "node": False}
    clock[0] += 2
    assert health.up == {"listen": False, "node": False}
    assert health.errors == {"listen": 1, "stacks": 1, "node": 2}
