"""A job whose nodes cannot agree on a name says so."""

from tests.unit.launch.test_names import one_rank_each, torchrun
from train_exporter.launch.identity import identify


def test_a_node_that_meets_the_others_at_localhost_asks_for_a_name(launch, tmp_path):
    program = "import time, train_exporter\nwhile True:\n    train_exporter.step()\n    time.sleep(0.1)"
    (script := tmp_path / "steps.py").write_text(program)
    job = launch(script, ranks=0, env=one_rank_each("localhost") | {"LOCAL_WORLD_SIZE": "1"})
    job.until(lambda: "other nodes may give this job another name" in job.log)
    assert identify(torchrun("gpu-1")).name_agreed
