import itertools

import pytest

from tests.support.jobs import Job


@pytest.fixture
def launch(tmp_path):
    """Starts a `Job` in a folder of its own."""
    jobs, numbers = [], itertools.count()

    def start(source, **options):
        jobs.append(Job(tmp_path / f"job-{next(numbers)}", source, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
