import pytest

from tests.integration.outputs.otlp.collector import Collector


@pytest.fixture
def collector():
    """Starts a `Collector`."""
    started = []
    yield lambda *args, **options: started.append(Collector(*args, **options)) or started[-1]
    for each in started:
        each.close()
