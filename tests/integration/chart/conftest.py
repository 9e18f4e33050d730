import pytest

from tests.support.kubernetes import api_server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as started:
        started.add_operator_kinds()
        for namespace in ("monitoring", "team-a", "team-b"):
            started.kubectl("create", "namespace", namespace)
        yield started
