"""`diagnose` against real endpoints, each serving one node's share of a made-up job."""

import gzip
import json
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support import evidence, monitoring, samples
from tests.support.evidence import serving, stub_server
from tests.support.waiting import free_port, wait_for
from train_exporter.cli.main import main
from train_exporter.cluster.asking import Client
from train_exporter.cluster.merging import merge
from train_exporter.cluster.targets import Target
from train_exporter.diagnosis.judge import diagnose
from train_exporter.outputs.discovery import DiscoveryEntry

STALLED, HEALTHY = evidence.stalled(world_size=16)[0], samples.healthy(16)[0]
NEAR, FAR = slice(0, 8), slice(8, 16)


def share(job, ranks, /, **changes):
    part = replace(job, ranks=job.ranks[ranks], nodes=samples.snapshot(job.ranks[ranks]).nodes, **changes)
    return part, diagnose(part)


@pytest.fixture
def nodes():
    with ExitStack() as stack:
        yield lambda *shares, **settings: [stack.enter_context(serving(each, **settings)).address for each in shares]


@pytest.fixture
def ask(capsys):
    def ask(*arguments):
        status = main(["diagnose", *arguments, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return ask


def test_two_nodes_make_one_verdict(nodes, ask, capsys):
    addresses = nodes(share(STALLED, FAR), share(STALLED, NEAR))
    status, found = ask(",".join(addresses))
    assert (status, found["status"], found["cause"], found["culprits"]) == (1, "incident", "dataloader", [1])
    assert found["ranks"][0]["where"] == {"function": "read_sample", "file": "data.py", "line": 41}
    assert main(["diagnose", *addresses]) == 1
    text = capsys.readouterr().out
    assert "rank 1 on gpu-7" in text.splitlines()[0]
    assert "Ranks 0, 2-15, training thread" in text


def test_a_healthy_job_exits_0_even_if_a_spare_node_is_down(nodes, ask):
    spare = f"127.0.0.1:{free_port()}"
    status, found = ask(*nodes(share(HEALTHY, NEAR), share(HEALTHY, FAR)), spare)
    assert (status, found["status"], found["unanswered"]) == (0, "healthy", {spare: "connection refused"})


@pytest.mark.parametrize("job", [HEALTHY, STALLED], ids=["healthy", "waiting for the rest"])
def test_half_a_job_could_not_be_told(nodes, ask, capsys, job):
    (address,) = nodes(share(job, FAR))
    status, found = ask(address)
    assert (status, found["status"], found["missing_ranks"]) == (2, "unknown", list(range(8)))
    assert found["kind"] != "healthy"
    assert main(["diagnose", address]) == 2
    assert capsys.readouterr().out.startswith("Could not tell: nothing is known of ranks 0-7.")


def test_the_node_that_holds_the_culprit_is_enough(nodes, ask):
    status, found = ask(*nodes(share(STALLED, NEAR)))
    assert (status, found["culprits"]) == (1, [1])


def test_a_silent_node_is_evidence(nodes, ask):
    status, found = ask(*nodes(share(STALLED, FAR)), f"localhost:{free_port()}")
    assert (status, found["silent_hosts"]) == (1, ["localhost"])
    assert "localhost" in found["summary"]


def test_silence_proves_nothing_while_another_node_refuses_us(nodes, ask):
    with stub_server(statuses=[401]) as guarded:
        status, found = ask(*nodes(share(STALLED, FAR)), guarded.address, f"localhost:{free_port()}")
    assert (status, found["silent_hosts"], len(found["unanswered"])) == (2, [], 2)


def test_a_job_that_has_just_finished_is_not_in_the_way(nodes, ask):
    finished = samples.snapshot(map(samples.ended, HEALTHY.ranks), job="earlier")
    addresses = nodes(share(finished, slice(16)), share(HEALTHY, slice(16)))
    assert [ask(*addresses, *choice)[1]["job"] for choice in ([], ["--job", "earlier"])] == ["llama-ft", "earlier"]


def test_nodes_that_hang_share_one_deadline_and_delay_no_other(nodes):
    (address,) = nodes(share(HEALTHY, NEAR))
    with ExitStack() as stack:
        mute = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(100)]
        ports = [*mute, int(address.partition(":")[2])]
        *hung, last = Client(None, None).ask([Target("127.0.0.1", port) for port in ports], seconds=4)
    assert {(answer.silent, answer.problem) for answer in hung} == {(True, "no answer in time")}
    assert len(last.snapshot.ranks) == 8


def test_several_jobs_need_a_choice(nodes, ask):
    addresses = nodes(share(STALLED, slice(16), job="a"), share(HEALTHY, slice(16), job="b"))
    assert ask(*addresses) == (
        2,
        {"format": 1, "status": "unknown", "error": "there are 2 jobs: 'a', 'b'; choose one with --job"},
    )
    assert [ask(*addresses, "--job", job)[0] for job in ("a", "'b'", "c")] == [1, 0, 2]


def test_an_endpoint_in_each_rank_works_too(nodes, ask):
    job = evidence.stalled(world_size=3)[0]
    status, found = ask(*nodes(*(share(job, slice(rank, rank + 1)) for rank in range(3))))
    assert (status, found["culprits"], found["missing_ranks"]) == (1, [1], [])


def test_only_the_newest_attempt_counts_however_each_node_numbers_it():
    young = replace(HEALTHY, ranks=tuple(replace(rank, phase_seconds={"startup": 5.0}) for rank in HEALTHY.ranks))
    left_behind, near, far = share(STALLED, FAR)[0], share(young, NEAR, attempt=1)[0], share(young, FAR)[0]
    assert merge([near, left_behind]).ranks == young.ranks[NEAR]
    assert merge([far, near, left_behind]).ranks == young.ranks


def test_an_earlier_run_of_the_same_name_does_not_hide_the_live_one():
    crashed = samples.snapshot((samples.ended(rank, "failed", 30) for rank in HEALTHY.ranks), attempt=3)
    for earlier in (crashed, replace(crashed, attempt=0)):
        assert merge([HEALTHY, earlier]).ranks == merge([earlier, HEALTHY]).ranks == HEALTHY.ranks


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ({"statuses": [404]}, "HTTP 404; is that the exporter's port?"),
        ({"body": b"<html>"}, "not a snapshot: it is not JSON"),
        ({"body": b'{"format": 1, "snapshot": {"job": "a", "ran'}, "cut short"),
        ({"body": b'{"format": 7}'}, "upgrade train-exporter"),
        ({"body": b'{"format": 1}'}, "snapshot is null, but must be an object"),
        ({"body": gzip.compress(bytes(40 << 20), 1), "headers": {"Content-Encoding": "gzip"}}, "larger than 32 MiB"),
    ],
)
def test_a_foreign_answer_is_refused_with_the_cause(ask, reply, problem):
    with stub_server(**reply) as stub:
        status, found = ask(stub.address)
    assert status == 2
    assert problem in found["error"]


def test_tls_and_the_token_come_from_the_settings(nodes, ask, tmp_path, monkeypatch):
    monkeypatch.setattr("train_exporter.outputs.http.endpoint.from_own_user", lambda _: set())  # as if remote
    files, authority = evidence.security_files(tmp_path)
    (address,) = nodes(share(STALLED, slice(16)), **files)
    assert "certificate is not trusted" in ask(address)[1]["error"]
    assert "give --token-file" in ask(address, "--tls-cert", authority)[1]["error"]
    assert "cannot read token_file" in ask(address, "--token-file", str(tmp_path / "absent"))[1]["error"]
    monkeypatch.setenv("TRAIN_EXPORTER_TOKEN_FILE", files["token_file"])
    for certificate in (authority, files["tls_cert"]):
        status, found = ask(address, "--tls-cert", certificate)
        assert (status, found["withheld"]) == (1, False)


def test_a_stranger_gets_the_same_culprit_and_is_told_what_is_withheld(nodes, ask, capsys, monkeypatch):
    addresses = nodes(share(STALLED, NEAR), share(STALLED, FAR))
    ours = ask(*addresses)[1]
    monkeypatch.setattr("train_exporter.outputs.http.endpoint.from_own_user", lambda _: set())
    theirs = ask(*addresses)[1]
    assert (theirs["summary"], theirs["ranks"], theirs["withheld"]) == (ours["summary"], ours["ranks"], True)
    main(["diagnose", *addresses])
    assert "are withheld" in capsys.readouterr().out


@pytest.mark.parametrize("stranger", [False, True])
def test_the_culprit_of_a_stall_is_still_named_once_its_victims_have_died(nodes, ask, monkeypatch, stranger):
    if stranger:
        monkeypatch.setattr("train_exporter.outputs.http.endpoint.from_own_user", lambda _: set())
    torn_down = samples.snapshot(samples.ended(rank, "cancelled" if rank.rank else "failed") for rank in STALLED.ranks)
    held = replace(diagnose(STALLED), kind="dead", held=True)
    status, found = ask(*nodes((torn_down, held)))
    assert (status, found["cause"], found["culprits"]) == (1, "dataloader", [1])
    restarted = replace(
        HEALTHY, attempt=1, ranks=tuple(replace(r, phase_seconds={"startup": 5}) for r in HEALTHY.ranks)
    )
    assert ask(*nodes((torn_down, held), share(restarted, slice(16))))[0] == 0


def test_the_token_goes_only_to_a_named_host_that_asks_for_it(tmp_path):
    client = Client(evidence.security_files(tmp_path)[0]["token_file"], None)

    def tokens_sent(status, discovered):
        with stub_server(statuses=[status], headers={"Location": "/elsewhere"}) as stub:
            client.ask([Target("127.0.0.1", int(stub.address.partition(":")[2]), discovered=discovered)], 60)
        return [request.headers["Authorization"] for request in stub.requests]

    assert tokens_sent(401, discovered=False) == [None, "Bearer s3cret"]
    assert tokens_sent(401, discovered=True) == tokens_sent(200, False) == tokens_sent(302, False) == [None]


def test_prometheus_knows_the_nodes_from_discovery_and_remembers_one_that_vanished(ask, tmp_path):
    job = 'a"} or \\ \u8bad'
    discovery = {"file_sd_configs": [{"files": [str(tmp_path / "sd" / "*.json")], "refresh_interval": "500ms"}]}
    with (
        serving(share(STALLED, NEAR, job=job)) as near,
        serving(share(STALLED, FAR, job=job)) as far,
        monitoring.prometheus(tmp_path, [], scrape=discovery) as prometheus,
    ):
        status, found = ask("--prometheus", prometheus.url)
        assert status == 2
        assert "has no train_rank_info series" in found["error"]

        entries = [DiscoveryEntry(tmp_path / "sd", near.health) for _ in (near, far)]
        for entry, node in zip(entries, (near, far), strict=True):
            entry.publish(job, "127.0.0.1", node.port, tls=False)
        wait_for(lambda: prometheus.value("count(train_rank_info)") == 16)
        status, found = ask("--prometheus", f"{prometheus.url}/graph?g0.expr=up")
        assert (status, found["job"], found["culprits"], found["missing_ranks"]) == (1, job, [1], [])
        assert ask("--prometheus", prometheus.url, "--job", "another")[0] == 2

        near.endpoint.close()
        wait_for(lambda: prometheus.value("count(train_rank_info)") == 8)
        status, found = ask("--prometheus", prometheus.url.removeprefix("http://"), "--job", job)
        assert (status, found["silent_hosts"]) == (1, ["gpu-7"])


def test_jobs_of_one_name_in_two_namespaces_are_kept_apart(ask, tmp_path):
    with serving(share(STALLED, slice(16))) as stalled, serving(samples.healthy()) as healthy:
        spaces = {"team-a": stalled, "team-b": healthy}
        groups = [{"targets": [f"127.0.0.1:{n.port}"], "labels": {"namespace": name}} for name, n in spaces.items()]
        with monitoring.prometheus(tmp_path, [], scrape={"static_configs": groups}) as prometheus:
            wait_for(lambda: prometheus.value("count(group by (namespace) (train_rank_info))") == 2)
            assert "choose one with --namespace" in ask("--prometheus", prometheus.url)[1]["error"]
            assert [ask("--prometheus", prometheus.url, "--namespace", name)[0] for name in spaces] == [1, 0]


def test_what_is_not_prometheus_is_refused_without_its_password(ask):
    with stub_server(b"<html>") as stub:
        error = ask("--prometheus", f"http://me:hunter2@{stub.address}")[1]["error"]
    assert error == f"{stub.address} did not answer like Prometheus; check the URL"
    assert "must be an http:// or https:// URL" in ask("--prometheus", "file:///etc/hostname")[1]["error"]
