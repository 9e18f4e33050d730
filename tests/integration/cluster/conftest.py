import pytest

from tests.support.nodes import cluster


@pytest.fixture
def nodes():
    with cluster("near", "far") as both:
        yield both
