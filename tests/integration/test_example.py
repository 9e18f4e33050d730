import pytest

from tests.support.example import check_example


@pytest.mark.timeout(600)
def test_prometheus_has_the_gpt2_examples_own_counts_and_its_blocked_loader_pages_once(launch, tmp_path):
    check_example(launch, tmp_path)
