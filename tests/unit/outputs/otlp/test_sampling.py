"""Tracers on real boards, with made-up times."""

import os
import random
from collections import Counter, defaultdict
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import samples
from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.model import vocabulary
from train_exporter.model.vocabulary import INPUT, OPS
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.tracer import Tracer
from train_exporter.watcher.job.member import Member

ALL_REDUCE, LOADER = OPS.index("all_reduce"), vocabulary.EVENT_PHASE + INPUT


class Node:
    def __init__(self, ranks, world_size, ratio=None):
        self.boards = {rank: Board() for rank in ranks}
        self.readers = {rank: Member(os.getpid(), board.fd, None).read_events for rank, board in self.boards.items()}
        self.tracer = Tracer(Run("job", 0, world_size), ratio)
        self.tracer.follow(self.tracer.run, self.readers, (), 0.0)
        self.spans, self.now = [], 0.0
        for board in self.boards.values():
            board.close()

    def step(self, end, events=lambda rank, start, end: (), read=True):
        for rank, board in self.boards.items():
            for event in events(rank, self.now, end):
                board.add_event(*event)
            board.add_event(vocabulary.EVENT_STEP, self.now, end)
            board.slots[layout.STEPS] += 1
        self.now = end
        if read:
            self.tracer.read()
            self.spans += self.tracer.finished(end)

    def steps(self):
        return {span.attributes["step"] for span in self.spans}

    def ranks(self, step):
        return {span.attributes["rank"] for span in self.spans if span.attributes["step"] == step and span.parent_id}


# Steps of 1/8 s put a stretch right on the period, where a fixed threshold would split the nodes half of the time.
@pytest.mark.parametrize("seconds", [0.03, 0.125, 1.0])
def test_nodes_with_skewed_clocks_and_steps_keep_the_same_traces(seconds):
    noise, nodes = random.Random(1), [Node([0], 2), Node([1], 2)]
    for step in range(1, min(int(400 / seconds), 6000)):
        nodes[0].step(step * seconds + noise.gauss(0, 0.001))
        nodes[1].step(step * seconds * 1.0001 + noise.gauss(0, 0.001))
    first, second = ({span.trace_id for span in node.spans} for node in nodes)
    if seconds < 1:
        assert nodes[0].now / 4 < len(first) < nodes[0].now * 1.5
    assert len(first ^ second) <= len(first) / 100
    roots = {span.span_id for span in nodes[0].spans if span.parent_id is None}
    assert sum(span.parent_id not in roots for span in nodes[1].spans) == len(second - first)


def test_long_steps_are_all_kept():
    node = Node([0], 1)
    for step in range(1, 20):
        node.step(2.5 * step)
    assert node.steps() == set(range(20))


@pytest.mark.parametrize("world_size", [8, 100, 16384])
def test_spans_a_second_are_bounded_at_any_world_size(world_size):
    node = Node(range(8), world_size)
    for step in range(1, 257):
        node.step(step / 2, lambda rank, start, end: [(ALL_REDUCE, start, end)] * 120 if end % 4 == 0 else [])
    assert 0 < len(node.spans) / node.now < 400
    sampler = node.tracer._sampler
    chosen = [[rank for rank in range(world_size) if sampler.includes(rank, step)] for step in range(5)]
    assert all(min(world_size, 16) <= len(ranks) <= 32 for ranks in chosen)
    assert (len(set(map(tuple, chosen))) > 1) == (world_size > 32)
    if world_size == 8:
        assert 20 in {span.attributes.get("children_left_out") for span in node.spans}


@pytest.mark.parametrize("ratio", [None, 0.0])
def test_every_slow_step_is_kept_and_a_storm_of_them_gives_up_detail(ratio):
    node, slow = Node([0], 1, ratio), set(range(11, 600, 3))
    for end in accumulate(0.08 if step in slow else 0.005 for step in range(1, 600)):
        node.step(end, lambda rank, start, end: [(LOADER, start, end), *[(ALL_REDUCE, end, end)] * 50])
    assert slow <= node.steps()
    assert slow <= {span.attributes["step"] for span in node.spans if span.name == "dataloader"}
    assert len(node.spans) / node.now < 200


def test_the_late_rank_is_in_a_slow_steps_trace_however_large_the_job():
    node = Node(range(8, 16), 16384)
    for step in range(1, 11):
        node.step(step / 10)
    node.step(3.0, lambda rank, start, end: [(ALL_REDUCE, end - 0.01 if rank == 13 else start + 0.1, end)])
    assert node.ranks(11) == {13}


def test_a_ratio_keeps_that_share_of_steps():
    node = Node([0], 1, 0.25)
    for step in range(1, 1001):
        node.step(step / 100)
    assert 200 < len(node.steps()) < 300


def test_events_that_the_ring_lost_are_counted_and_tracing_goes_on():
    node = Node([0], 1, 1.0)
    node.step(1.0)
    node.step(2.0, lambda rank, start, end: [(ALL_REDUCE, start, end)] * 5000)
    node.step(3.0)
    second = [span for span in node.spans if span.attributes["step"] == 2]
    assert len(second) - 2 + second[1].attributes["children_left_out"] == 5000
    assert 3 in node.steps()


def test_the_first_manual_step_takes_in_those_that_optimizers_counted():
    node = Node([0], 1, 1.0)
    for end in (1.0, 2.0):
        node.step(end, lambda rank, start, end: [(vocabulary.EVENT_OPTIMIZER, end - 0.5, end)], read=False)
    node.boards[0].slots[layout.STEPS] = node.now = 0.0
    node.step(2.1)
    names = Counter(span.name for span in node.spans if span.attributes["step"] == 1)
    assert (names, node.steps()) == ({"step": 1, "rank 0": 1, "optimizer": 2}, {0, 1})


def test_a_step_has_the_throttle_reasons_that_were_in_force_during_it():
    node, readings = Node([0], 1, 1.0), {2: (), 3: ("hw_thermal",), 4: (), 5: ()}
    for step in range(1, 6):
        if step in readings:
            rank = samples.rank(gpu=samples.gpu(throttle_reasons=readings[step]))
            node.tracer.follow(node.tracer.run, node.readers, [rank], step - 0.5)
        node.step(step)
    reasons = [span.attributes.get("gpu_throttle_reasons") for span in node.spans if span.name == "rank 0"]
    assert reasons[1:] == [None, [], ["hw_thermal"], ["hw_thermal"], []]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, vocabulary.EVENT_PHASE + 30), st.floats(0, 2), st.floats(0, 1)), max_size=20))
def test_any_events_nest_inside_their_parents(events):
    node = Node([0, 1], 2, 1.0)
    node.step(1.0)
    spans = [(kind, at, at + seconds) for kind, at, seconds in events if kind != vocabulary.EVENT_STEP]
    node.step(2.0, lambda *_: spans)
    by_trace = defaultdict(dict)
    for span in node.spans:
        assert by_trace[span.trace_id].setdefault(span.span_id, span) is span
    for span in node.spans:
        parent = by_trace[span.trace_id][span.parent_id or span.span_id]
        assert parent.start_ns <= span.start_ns <= span.end_ns <= parent.end_ns


class GpuNode(Node):
    """Its ranks read their GPUs' times a step late, as real ones do."""

    def __init__(self, ranks, world_size, ratio=None):
        super().__init__(ranks, world_size, ratio)
        for board in self.boards.values():
            board.slots[layout.LAST_MARK] = 1

    def timed_step(self, end, times=lambda rank: [(0.75, 0.25)]):
        """`times` gives the work and wait of each part of the step before, whose all_reduce is also seen to end now."""
        began = getattr(self, "began", None)

        def late_news(rank, start, end):
            if began is not None:
                number, (*parts, last) = self.boards[rank].slots[layout.STEPS], times(rank)
                yield ALL_REDUCE, began + 0.001, start + 0.001
                yield vocabulary.EVENT_DEVICE_OP, began + 0.001, last[1], ALL_REDUCE
                yield from ((vocabulary.EVENT_DEVICE_STEP, *part, number - 1) for part in parts)
                yield vocabulary.EVENT_DEVICE_STEP, *last, number

        self.began = self.now
        self.step(end, late_news)

    def attributes(self, name, step):
        [span] = [span for span in self.spans if (span.name, span.attributes["step"]) == (name, step)]
        return span.attributes


@pytest.mark.parametrize("seconds", [0.1, 1.0, 60.0])
def test_a_step_waits_for_its_times_on_the_gpu_and_keeps_the_ops_that_it_issued(seconds):
    node = GpuNode([0], 1, ratio=1)
    for number in range(1, 30):
        node.timed_step(number * seconds, lambda rank, number=number: [(number - 1, 0.25)])
    assert node.attributes("rank 0", 5).items() >= {"device_compute_seconds": 5, "device_wait_seconds": 0.25}.items()
    assert node.attributes("all_reduce", 5)["device_seconds"] == 0.25
    assert "device_compute_seconds" not in node.attributes("rank 0", 1)  # it holds some of the start-up


def test_a_long_step_that_is_timed_in_parts_gets_all_of_its_own_and_none_of_the_next():
    node = GpuNode([0], 1, ratio=1)
    for number in range(1, 9):
        node.timed_step(number * 30.0, lambda rank, number=number: [(number - 1, 0.0)] * 3)
    assert node.attributes("rank 0", 4)["device_compute_seconds"] == 12


def test_steps_that_the_gpus_clock_leaves_out_are_sent_without_its_times():
    node = GpuNode([0], 1, ratio=1)
    for number in range(1, 20):
        node.step(float(number))
    assert not [name for name in node.attributes("rank 0", 3) if name.startswith("device")]


@pytest.mark.parametrize("late", [8, 9])
def test_on_nccl_a_slow_step_adds_the_rank_whose_gpu_waited_least(late):
    node = GpuNode(range(8, 16), 4096)
    for number in range(1, 16):
        after_slow_step = number == 10
        node.timed_step(
            number + 9.0 * (number >= 9), lambda rank, slow=after_slow_step: [(1, 9 * slow * (rank != late))]
        )
    assert late in node.ranks(9)
