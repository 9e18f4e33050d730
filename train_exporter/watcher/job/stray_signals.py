"""Tells a signal that was sent to one rank, as by a stray `kill` or earlyoom, from the cancellation of its job.

Both end with every rank terminated, since a launcher answers the loss of one rank by terminating the rest. Linux does
not tell us who sent a signal, but the order does. A cancellation signals all of a node's ranks before any has had time
to die. So a rank was signalled alone if some peer, its witness, still had no signal when that rank was already gone.
"""

import os
import signal
from collections.abc import Collection
from functools import cache

from train_exporter.diagnosis.endings import SAME_LOOK_SECONDS, TERMINATED
from train_exporter.launch.launchers import find_launcher
from train_exporter.model.snapshot import Failure
from train_exporter.system import procfs
from train_exporter.watcher.job.member import Member

_EXIT_LAG_SECONDS = 5.0  # a dying process closes its sockets, and so fails its peers, before its exit shows
_STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def unsignalled(peers: Collection[Member], status: int | None) -> list[Member]:
    """The peers that surely have not been sent the signal of which a rank has just died with this status."""
    number = signal.SIGTERM if status is None else -status
    # Python removes its handlers as it exits, so /proc cannot tell whether a rank on its way out has handled a signal.
    training = (peer for peer in peers if peer.live and not (peer.signalled_at or peer.board.returned_at))
    return [peer for peer in training if number in _STOPPING and _is_unsignalled(peer.pid, number)]


def _is_unsignalled(pid: int, number: int) -> bool:
    lines = (line.partition(":") for line in procfs.read_or_empty(f"/proc/{pid}/status").splitlines())
    status = {name: value for name, _, value in lines}
    if not {"VmSize", "SigPnd", "ShdPnd", "SigCgt", "SigIgn"} <= status.keys():  # an exiting process has no VmSize
        return False
    # A signal that a process catches or ignores leaves no trace, and a fatal one stays pending while it dies.
    pending, handled = (
        int(status[a], 16) | int(status[b], 16) for a, b in (("SigPnd", "ShdPnd"), ("SigCgt", "SigIgn"))
    )
    return not ((pending | handled) >> (number - 1) & 1 or pending >> (signal.SIGKILL - 1) & 1)


def was_signalled_alone(member: Member, ranks: Collection[Member]) -> bool:
    """Whether this rank ended of a signal that its peers did not get, and they have come to harm by it."""
    board, peers = member.board, [peer for peer in ranks if peer is not member]
    if member.ended_at is None or not board.identity.joined or _stops_ranks_in_turn():
        return False
    if board.has_lost_peer or not (member.signalled_at or board.interrupted or member.status in (*TERMINATED, None)):
        return False
    told_at = member.signalled_at or member.ended_at
    if any(0 < at < told_at for at in (board.returned_at, board.left_group_at)) and not board.interrupted:
        return False  # Its training was over.
    if any(member.pid in peer.ancestors for peer in peers):
        return False  # It has started the other ranks, so a signal to it is meant for the job.
    since = member.signalled_at or told_at - _EXIT_LAG_SECONDS
    sees_all = len(ranks) >= (board.identity.world_size or 1)
    # With ranks on other nodes, a peer may have lost one of those a moment before its own signal came.
    failed = [p for p in peers if p.board.lost_peer_untold_at > since and (sees_all or p.status == 1)]
    for peer in peers:
        # A launcher terminates ranks once another has ended badly, so only the first to go is a candidate.
        first_by = told_at - SAME_LOOK_SECONDS if peer in failed else member.ended_at + SAME_LOOK_SECONDS
        if peer.ended_at is not None and peer.status != 0 and peer.ended_at < first_by:
            return False
    return bool(failed) or any(not peer.live and peer.status != 0 for peer in member.spared)


def ended_of_own_error(member: Member, failure: Failure | None) -> bool:
    """Whether it took a step after its signal and then raised, so that the exception says more than the signal."""
    return failure is not None and failure.type != "SystemExit" and member.board.step_at > member.signalled_at > 0


@cache
def _stops_ranks_in_turn() -> bool:
    """DeepSpeed's launcher cancels a job by ending each rank before it signals the next, so the order tells nothing."""
    return find_launcher(os.environ).kind == "deepspeed"
