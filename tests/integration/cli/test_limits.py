"""The limits of docs/scale.md. The real commands get input just inside and just outside each, under `ulimit`."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import evidence
from tests.support.large_inputs import CAP_BYTES, CAP_SECONDS, asked, capped, document, reported, waiting
from train_exporter.board import layout
from train_exporter.cluster.prometheus import MOST_ANSWER_SIZE
from train_exporter.cluster.targets import LONGEST_TARGET, MOST_TARGETS, parse_targets
from train_exporter.outputs import size_limits as limits
from train_exporter.outputs.size_limits import MOST_BYTES, MOST_MEMBERS, MOST_RANKS, NODE_SHARE, RESERVE_DOCUMENTS

AT_ONCE = {"most_bytes": 256 << 20, "most_seconds": 3}  # the caps for input that must be refused


def of_bytes(count, **snapshot):
    return document(**snapshot).ljust(int(count))


def of_values(count):
    usual = sum(map(document(later=[]).count, (b",", b"[", b"{")))
    return document(later=[[]] * ((count - usual) // 2) + [0] * (1 + (count - usual) % 2))


def of_objects(count):
    return document(nodes=[{"host": "a"}] * (count - document().count(b"{")))


def of_one_rank(name, item):
    return lambda count: document([{"rank": 0, name: [item] * count}])


def with_members(count, ranks=range(16)):
    """Each rank waits in a group of its own, and the 16 groups have `count` members in all."""
    sizes = [count // 16 + count % 16 * (rank == 0) for rank in range(16)]
    return document([waiting(rank, str(rank), [[0, sizes[rank], 1]]) for rank in ranks], world_size=MOST_RANKS)


DOCUMENT_LIMITS = {
    "bytes": (MOST_BYTES, of_bytes),
    "values": (limits.MOST_VALUES, of_values),
    "objects": (limits.MOST_OBJECTS, of_objects),
    "text": (limits.LONGEST_TEXT, lambda count: document(job="\x7f" * count)),
    "ranks": (limits.MOST_LISTED_RANKS, lambda count: document([{"rank": rank} for rank in range(count)])),
    "world_size": (MOST_RANKS, lambda count: document(world_size=count)),
    "range": (MOST_RANKS, lambda count: document([waiting(0, "0", [[0, count, 1]])])),
    "ranges": (limits.MOST_RANGES, lambda count: document([waiting(0, "0", [[0, 1, 1]] * count)])),
    "groups": (limits.MOST_PER_RANK, of_one_rank("groups", {"name": "0"})),
    "links": (limits.MOST_PER_RANK, of_one_rank("links", {"group": "0", "peer": 1})),
    "pending": (limits.MOST_PER_RANK, of_one_rank("pending", {"op": "barrier", "group": "0", "position": 1})),
}


def assert_judged(result):
    assert result.status in (0, 1, 2), result
    assert "\nJob " in result.text, result.text[-500:]


def assert_refused(result, limit):
    assert (result.status, "Traceback" in result.text) == (2, False), result
    assert (f"{limit >> 20} MiB" if limit >= MOST_BYTES else f"{limit:,}") in result.text


@pytest.mark.parametrize("name", DOCUMENT_LIMITS)
def test_a_document_at_a_limit_is_read_and_one_past_it_is_refused_at_once(name):
    limit, make = DOCUMENT_LIMITS[name]
    inside, outside = make(limit), make(limit + 1)
    assert_judged(asked("diagnose", [inside]))
    assert_judged(reported(inside))
    assert_refused(asked("diagnose", [outside], **AT_ONCE), limit)
    assert_refused(reported(outside, **AT_ONCE), limit)


def test_group_members_count_for_the_whole_job():
    assert_judged(asked("diagnose", [with_members(MOST_MEMBERS)]))
    halves = [with_members(MOST_MEMBERS + 1, ranks) for ranks in (range(8), range(8, 16))]
    assert_refused(asked("top", halves, **AT_ONCE), MOST_MEMBERS)


@pytest.mark.parametrize(
    "ranks",
    [
        [waiting(rank, str(rank), [[0, MOST_RANKS, 1]]) for rank in range(200)],
        [waiting(rank, "0", [[0, MOST_RANKS, 1]], "recv") for rank in range(200)],
    ],
    ids=["200 huge groups", "200 receives from any rank"],
)
def test_a_node_past_the_limit_on_members_is_refused_and_the_others_are_judged(ranks):
    result = asked("diagnose", [document(ranks, world_size=MOST_RANKS), document()], **AT_ONCE)
    assert result.status == 0
    assert f"more than {MOST_MEMBERS:,} members" in result.text


def test_the_largest_job_can_be_blamed_whole():
    alone = {"rank": 0, "progress_age_seconds": 99, "rendezvous": {"call": "init_process_group", "age_seconds": 99}}
    answer = document([alone], world_size=MOST_RANKS, absent_ranks=list(range(MOST_RANKS)))
    assert asked("diagnose", [answer], "--json").status == 1


@pytest.mark.parametrize("packed", [True, False], ids=["gzip", "plain"])
def test_nodes_share_one_reserve_and_a_small_answer_always_fits(packed):
    large = [of_bytes(MOST_BYTES)] * RESERVE_DOCUMENTS
    rest = MOST_BYTES * NODE_SHARE * (RESERVE_DOCUMENTS + 1)  # its own share, and what the large ones leave
    assert "limit" not in asked("diagnose", [*large, of_bytes(rest)], packed=packed).text
    result = asked("diagnose", [*large, of_bytes(rest + 1)], packed=packed)
    assert "answers together pass the limit" in result.text
    result = asked("diagnose", [of_bytes(MOST_BYTES, ranks=())] * 40 + [document()], packed=packed)
    assert (result.status, result.text[:23]) == (0, "Healthy: 1 rank running")


def test_the_ranks_of_many_answers_come_out_of_the_reserve_too():
    answer = document([{"rank": rank} for rank in range(limits.MOST_LISTED_RANKS)])
    assert "answers together pass the limit" in asked("diagnose", [answer] * (RESERVE_DOCUMENTS + 1)).text


def test_one_long_name_does_not_widen_every_row_of_top():
    ranks = [{"rank": rank, "host": "a" * (1 if rank else limits.LONGEST_TEXT)} for rank in range(4096)]
    result = asked("top", [document(ranks)], **AT_ONCE)
    assert result.status == 0
    assert max(map(len, result.text.splitlines())) < 2 * limits.LONGEST_NAME


def test_a_rank_that_is_listed_many_times_is_refused():
    assert "lists a rank twice" in reported(document([{"rank": 0}] * 2), **AT_ONCE).text


def test_many_nodes_are_asked_within_little_address_space():
    with evidence.stub_server(document()) as node, ExitStack() as stack:
        mute = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(100)]
        result = capped("diagnose", *(f"127.0.0.1:{port}" for port in mute), node.address, **AT_ONCE)
    assert result.status == 0, result


def test_too_little_memory_is_an_error_and_not_an_incident():
    result = asked("diagnose", [with_members(MOST_MEMBERS)], most_bytes=128 << 20)
    assert (result.status, result.text[:29]) == (2, "train-exporter: out of memory")


def test_a_list_of_targets_at_its_limits_is_taken():
    assert len(parse_targets([f"gpu-[1-{MOST_TARGETS - 1}]", ("a." * LONGEST_TARGET)[:LONGEST_TARGET]])) == MOST_TARGETS


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        (f"gpu-[1-{MOST_TARGETS}] one", f"more than {MOST_TARGETS:,} targets"),
        ("a[1-19999] " * 6000, f"more than {MOST_TARGETS:,} targets"),
        ("a[1-19999]" * 10_000, f"more than {MOST_TARGETS:,} targets"),
        (" ".join(map(str, range(1, MOST_TARGETS + 2))), f"more than {MOST_TARGETS:,} targets"),
        ("a." * 50_000 + "[1-19999]", f"longer than {LONGEST_TARGET}"),
        ("[" + "," * 120_000, "'[' is not a target"),
        ("a[1" + " " * 120_000 + "2-1]", "from low to high"),
    ],
    ids=["one more", "repeats", "many ranges", "many ports", "a long name", "commas", "spaces"],
)
def test_a_list_of_targets_that_stands_for_too_much_is_refused_at_once(typed, problem):
    result = capped("diagnose", typed, "never..asked", **AT_ONCE)
    assert (result.status, problem in result.text) == (2, True), result.text[:500]
    assert len(result.text) < 500


def test_an_answer_of_prometheus_has_limits_too():
    def ask(instances, size=0, **caps):
        series = [{"metric": {"train_job": "j", "instance": each}, "value": [0, "1"]} for each in instances]
        with evidence.stub_server(json.dumps({"data": {"result": series}}).encode().ljust(size)) as prometheus:
            return capped("diagnose", "--prometheus", prometheus.address, **caps)

    most = MOST_ANSWER_SIZE * MOST_BYTES
    with evidence.stub_server(document()) as node:
        assert ask([node.address], most).status == 0
        assert_refused(ask([node.address], most + 1, **AT_ONCE), most)
        many = [node.address.replace("0.0.1:", f"1.{n // 256}.{n % 256}:") for n in range(MOST_TARGETS + 1)]
        assert_refused(ask(many, **AT_ONCE), MOST_TARGETS)


def test_no_board_can_pass_a_limit():
    assert max(layout.MAX_GROUPS, layout.MAX_LINKS) <= limits.MOST_PER_RANK
    assert layout.GROUP_FACTS[0].capacity / len("[0,1,1]") <= limits.MOST_RANGES
    assert max(layout.FAILURE.capacity, layout.STACKS.capacity) <= limits.LONGEST_TEXT


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[3] / "docs/scale.md").read_text().replace("\n", " ")
    counts = [value for name, value in vars(limits).items() if name.startswith(("MOST_", "LONGEST_"))]
    sizes = [CAP_BYTES, *(MOST_BYTES * share for share in (1, NODE_SHARE, RESERVE_DOCUMENTS, MOST_ANSWER_SIZE))]
    stated = [f"{count:,}" for count in (*counts, MOST_TARGETS, LONGEST_TARGET) if count != MOST_BYTES]
    stated += [f"{CAP_SECONDS} s", *(f"{size / 2**20:,.0f} MiB" for size in sizes)]
    assert [text for text in stated if f" {text}" not in manual] == []
