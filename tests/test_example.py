import json
import re
from pathlib import Path

import pytest

from tests.support.monitoring import prometheus
from tests.support.waiting import free_port, wait_for

EXAMPLE = Path(__file__).parent.parent / "examples" / "finetune_gpt2.py"


@pytest.mark.timeout(600)
def test_prometheus_sees_what_the_gpt2_example_counts_itself(launch, tmp_path):
    assert "exporter" not in EXAMPLE.read_text()
    port = free_port()
    with prometheus(tmp_path, [f"127.0.0.1:{port}"]) as server:
        job = launch(EXAMPLE, args=["--steps", "4", "--tokens", "32"], port=port)
        assert job.wait(500) == 0, job.log
        wait_for(lambda: server.value('count(train_rank_state{state="finished"})') == 2)
        counted = [json.loads(line) for line in re.findall(r'\{"rank".*?\}', job.log)]
        assert sorted(own["rank"] for own in counted) == [0, 1]
        for own in counted:
            rank, reduce = f'rank="{own["rank"]}"', 'op="all_reduce"'
            assert server.value(f"train_steps_total{{{rank}}}") == own["steps"] == 4
            assert server.value(f"train_samples_total{{{rank}}}") == own["samples"]
            assert server.value(f"train_dataloader_wait_seconds_count{{{rank}}}") == own["batches"]
            assert server.value(f"train_dataloader_wait_seconds_sum{{{rank}}}") > 0
            assert server.value(f"train_collective_bytes_total{{{rank},{reduce}}}") == own["reduced_bytes"]
            assert server.value(f"train_collective_duration_seconds_count{{{rank},{reduce}}}") >= 2 * own["steps"]
            assert server.value(f"train_collective_duration_seconds_sum{{{rank},{reduce}}}") > 0
    assert not job.incidents()
