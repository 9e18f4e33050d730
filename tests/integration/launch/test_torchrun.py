"""Names under the real torchrun, with an agent on each of two nodes."""

import sys

import pytest


def torchrun(site, probe, *options, env=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", *options]
    return [site.start(node, *command, *probe, env=env) for node in site.nodes]


def test_an_elastic_restart_is_the_same_job_on_every_node(site):
    options = ("--nnodes=2", "--max-restarts=1", "--rdzv-endpoint", "near:29400")
    moving = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # a new port for each attempt, as when rank 0 is replaced
    torchrun(site, site.probe("run", "--fail-once"), *options, env=moving)
    ranks = site.ranks("run", 8)
    assert len({rank["environ"]["MASTER_PORT"] for rank in ranks}) == 2
    assert len({rank["job"] for rank in ranks}) == 1
    assert len({(rank["host"], rank["key"]) for rank in ranks}) == 2
    assert all(rank["multi_node"] and rank["name_agreed"] for rank in ranks)
    assert max(rank["attempt"] for rank in ranks) == 1


@pytest.mark.slow
def test_two_runs_that_reuse_a_rendezvous_id_are_two_jobs(site):
    for name, port in (("first", 29400), ("second", 29401)):
        torchrun(site, site.probe(name), "--nnodes=2", "--rdzv-id=456", f"--rdzv-endpoint=near:{port}")
    first, second = (site.ranks(name, 4) for name in ("first", "second"))
    assert len({rank["job"] for rank in first}) == len({rank["job"] for rank in second}) == 1
    assert first[0]["job"] != second[0]["job"]
    assert len({rank["key"] for rank in first + second}) == 4
