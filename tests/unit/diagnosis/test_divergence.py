"""Scripted loops write real boards, by a clock of their own, and the verdict on those boards is checked."""

import random
from dataclasses import replace
from math import inf, isfinite, nan

import pytest

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.decoder import Decoder
from train_exporter.board.reader import BoardReader
from train_exporter.diagnosis.judge import diagnose
from train_exporter.diagnosis.redaction import redacted
from train_exporter.model.snapshot import Checkpoint, Exit, Failure, Frame, Snapshot
from train_exporter.rank.probes.numerics.streaks import Moment, Streaks

FRAMES = [("backward", "/lib/site-packages/torch/_tensor.py", 5), ("train_step", "/home/me/train.py", 12)]


class Loop:
    """Data-parallel ranks. `guard` is what the loop does about bad gradients: None, "scaler", "fused" or "norm"."""

    def __init__(self, ranks=3, seconds=0.1, accumulation=1, guard=None, clips=False, scale=2.0**16):
        self.seconds, self.accumulation, self.guard, self.scale = seconds, accumulation, guard, scale
        self.clips = clips or guard == "norm"
        self.boards = [Board() for _ in range(ranks)]
        self.readers = [BoardReader(board.fd) for board in self.boards]
        self.streaks = [Streaks(board) for board in self.boards]
        for board in self.boards:
            board.close()
        self.now, self.steps, self.calls, self.passes, self.spoiled = 1000.0, 0, 0, 0, False

    def moment(self):
        return Moment(self.now, self.steps + 1, self.calls, self.passes, FRAMES)

    def backward(self, losses):
        self.now += self.seconds / self.accumulation
        self.passes += 1
        for streaks, loss in zip(self.streaks, losses, strict=True):
            streaks.loss(self.moment(), True, loss)

    def update(self, is_step=True):
        self.calls += 1
        self.steps += is_step

    def run(self, times=1, bad=(), value=nan, bad_gradients=False, only_pass=None, spoils=True):
        for _ in range(times):
            overflow = bad_gradients
            for index in range(self.accumulation):
                is_bad = [n in bad and only_pass in (None, index) for n in range(len(self.boards))]
                self.backward(losses := [nan if self.spoiled else value if each else 1.5 for each in is_bad])
                overflow |= not all(map(isfinite, losses))
            for streaks in self.streaks if self.clips else ():
                streaks.norm(self.moment(), True, nan if overflow else 0.5)
            before = self.moment()
            if self.guard in (None, "fused") or not overflow:
                self.update()
            self.spoiled |= overflow and self.guard is None and spoils
            if self.guard in ("scaler", "fused"):
                for streaks in self.streaks:
                    streaks.scaled_update(replace(before, optimizer_calls=self.calls), float(overflow), self.scale)
                self.scale /= 1 + overflow
        return self

    def snapshot(self, seen=None):
        ranks = []
        for number, (board, reader) in enumerate(zip(self.boards, self.readers, strict=True)):
            board.slots[layout.STEPS], board.slots[layout.BACKWARD_PASSES] = self.steps, self.passes
            board.slots[layout.HEARTBEAT_AT] = self.now
            ranks.append(replace(Decoder(reader).rank(self.now, self.now), rank=number, host="a"))
        return Snapshot("job", world_size=len(ranks), ranks=tuple(r for r in ranks if seen is None or r.rank in seen))

    def verdict(self, seen=None):
        return diagnose(self.snapshot(seen))


def text(verdict):
    return "\n".join([verdict.headline, *verdict.details, verdict.advice])


def outcome(verdict):
    return verdict.kind, list(verdict.culprits), verdict.headline.partition(":")[0]


def test_the_rank_step_and_line_where_it_began_are_named():
    loop = Loop().run(45).run(bad=[1]).run(100)
    verdict = loop.verdict()
    assert (*outcome(verdict), verdict.cause) == ("diverged", [1], "Diverged at step 46", "not_finite")
    assert verdict.suspects[0].where == Frame("train_step", "train.py", 12)
    assert "Ranks 0, 2 followed" in text(verdict)
    assert "not being skipped" in text(verdict)
    hidden = redacted(loop.snapshot())
    assert "/home/me" not in repr(hidden)
    assert diagnose(hidden).suspects == verdict.suspects


@pytest.mark.parametrize("seconds", [0.01, 1.0, 4.0])
def test_it_is_found_within_20_seconds(seconds):
    assert Loop(seconds=seconds).run(5).run(bad=[0]).run(int(14 / seconds)).verdict().kind == "diverged"


@pytest.mark.parametrize("guard", ["scaler", "fused", "norm"])
@pytest.mark.parametrize("healthy_steps", [0, 45])
def test_a_job_whose_updates_are_all_skipped_has_diverged(guard, healthy_steps):
    verdict = Loop(guard=guard).run(healthy_steps).run(120, bad_gradients=True).verdict()
    assert outcome(verdict) == ("diverged", [0, 1, 2], f"Diverged at step {healthy_steps + 1}")
    assert "no optimizer step has been taken for 12 s" in text(verdict)
    assert verdict.suspects[0].where.function == "train_step"


@pytest.mark.parametrize("only_pass", [None, 0, 3])
def test_ranks_that_skip_for_a_peers_bad_losses_are_not_blamed(only_pass):
    loop = Loop(guard="scaler", accumulation=4).run(9).run(120, bad=[2], only_pass=only_pass)
    assert outcome(loop.verdict()) == ("diverged", [2], "Diverged at step 10")


def test_bad_gradients_that_come_first_single_out_no_rank():
    verdict = Loop(clips=True).run(9).run(bad_gradients=True).run(100).verdict()
    assert outcome(verdict) == ("diverged", [0, 1, 2], "Diverged at step 10")
    assert "in one's gradients" in text(verdict)


def test_a_node_of_victims_pages_but_blames_nobody():
    loop = Loop(ranks=4).run(45).run(bad=[1]).run(100)
    assert loop.verdict(seen=[0, 1]).culprits == (1,)
    victims = loop.verdict(seen=[2, 3])
    assert (victims.kind, victims.culprits, victims.conclusive) == ("diverged", (), True)
    assert "another node" in text(victims)


@pytest.mark.parametrize("bad_one", [0, 1])
def test_one_bad_loss_of_a_gans_two_is_enough(bad_one):
    loop = Loop(ranks=1)
    for iteration in range(80):
        for model in (0, 1):
            loop.backward([nan if model == bad_one and iteration > 10 else 1.0])
            loop.update(is_step=model == 0)
    assert loop.verdict().kind == "diverged"


@pytest.mark.parametrize("losses", [(nan, 1.0), (1.0, nan)])
def test_so_it_is_if_both_backward_passes_come_before_the_updates(losses):
    loop = Loop(ranks=1)
    for iteration in range(80):
        for loss in losses:
            loop.backward([loss if iteration > 10 else 1.0])
        loop.update()
        loop.update(is_step=False)
    assert loop.verdict().kind == "diverged"


@pytest.mark.parametrize(("finite_losses", "clips"), [(7, False), (0, True)])
def test_a_few_batches_whose_labels_are_all_masked_spoil_nothing(finite_losses, clips):
    loop = Loop(ranks=1, seconds=5.0).run(5)
    for _ in range(8):
        for loss in [1.0] * finite_losses + [nan]:
            loop.backward([loss])
        if clips:
            loop.streaks[0].norm(loop.moment(), True, 0.0)
        loop.update()
        assert loop.verdict().kind == "healthy"


@pytest.mark.parametrize(("counts_dropped_steps", "skipped"), [(False, 20), (True, None)])
def test_dropped_batches_do_not_add_up_in_a_job_with_an_optimizer_of_its_own(counts_dropped_steps, skipped):
    loop = Loop(ranks=1)
    for number in range(205):
        loop.backward([1.0])
        loop.streaks[0].norm(loop.moment(), True, nan if number % 10 == 9 else 0.5)
        loop.steps += counts_dropped_steps or number % 10 != 9
    assert (loop.verdict().kind, loop.snapshot().ranks[0].steps_skipped) == ("healthy", skipped)


def test_one_overflow_is_one_skip_though_each_micro_batch_is_clipped():
    loop = Loop(ranks=1, seconds=1.0)
    for _ in range(16):
        loop.backward([1.0])
        loop.streaks[0].norm(loop.moment(), True, inf, loop.scale)
        assert loop.verdict().kind == "healthy"
    loop.streaks[0].scaled_update(loop.moment(), 1.0, loop.scale)
    assert loop.snapshot().ranks[0].steps_skipped == 1


@pytest.mark.parametrize("seconds", [0.01, 30.0])
@pytest.mark.parametrize("guard", ["scaler", "fused"])
def test_a_scalers_search_for_its_scale_is_no_incident(guard, seconds):
    loop = Loop(guard=guard, seconds=seconds, clips=True, scale=2.0**32)
    assert {loop.run(bad_gradients=True).verdict().kind for _ in range(36)} == {"healthy"}
    assert [rank.steps_skipped for rank in loop.run().snapshot().ranks] == [36] * 3


def test_a_pause_makes_no_streak_longer():
    loop = Loop(guard="norm").run(5).run(20, bad=[0])
    loop.now += 3600
    assert loop.verdict().kind == "healthy"


def test_a_job_that_recovers_is_healthy_again():
    loop = Loop(guard="scaler").run(5).run(120, bad=[0])
    assert (loop.verdict().kind, loop.run(2).verdict().kind) == ("diverged", "healthy")


@pytest.mark.parametrize(
    ("bad", "saved", "says"),
    [
        (
            [1],
            [20, 45, 46],
            "is of step 45, saved 15 s ago. A restart would lose 0 good steps. Do not resume from that of step 46",
        ),
        (
            [0, 1, 2],
            [20, 45],
            "is of step 20, saved 40 s ago. A restart would lose 24 good steps. Do not resume from that of step 45",
        ),
        ([1], [], "No checkpoint from before was seen, so a restart may lose 45 good steps."),
    ],
)
def test_the_last_sound_checkpoint_of_any_rank_is_named(bad, saved, says):
    snapshot = Loop().run(45).run(bad=bad).run(100).snapshot()
    saver = replace(snapshot.ranks[0], checkpoints=tuple(Checkpoint(step, 60.0 - step) for step in saved))
    assert says in text(diagnose(replace(snapshot, ranks=(saver, *snapshot.ranks[1:]))))


def test_the_verdict_on_a_failure_mentions_the_loss():
    snapshot = Loop().run(45).run(bad=[1]).run().snapshot()
    dead = replace(snapshot.ranks[0], state="failed", exit=Exit(1.0, 1), failure=Failure("ValueError"))
    verdict = diagnose(replace(snapshot, ranks=(dead, *snapshot.ranks[1:])))
    assert verdict.kind == "dead"
    assert "the loss of rank 1 had stopped being finite, at step 46" in text(verdict)


@pytest.mark.parametrize("seed", range(60))
def test_stray_bad_batches_raise_nothing_and_never_hide_the_origin(seed):
    pick = random.Random(seed)
    ranks, accumulation = pick.randint(2, 5), pick.choice([1, 2, 16])
    guard = pick.choice([None, "scaler", "fused", "norm"])
    loop = Loop(ranks, pick.choice([0.2, 1.0, 20.0]), accumulation, guard, clips=pick.random() < 0.5)
    for _ in range(6):
        for _ in range(pick.randint(1, 8 if guard else 3)):
            loop.run(bad=[pick.randrange(ranks)], only_pass=pick.choice([None, 0]), spoils=False)
            assert loop.verdict(seen=[0, 1]).kind == "healthy"
        loop.run(pick.randint(2, 9))
    origin, step = pick.randrange(ranks), loop.steps + 1
    fault = {"bad": [origin], "value": pick.choice([nan, inf]), "only_pass": pick.choice([None, 0, accumulation - 1])}
    assert outcome(loop.run(60, **fault).verdict()) == ("diverged", [origin], f"Diverged at step {step}")
