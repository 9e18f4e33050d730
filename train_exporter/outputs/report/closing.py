"""The lines with which `run` ends: where the time went, and the one change most worth making."""

from collections.abc import Mapping, Sequence

from train_exporter.diagnosis.device_lag import straggling_share
from train_exporter.model.snapshot import Rank, Snapshot
from train_exporter.model.wording import duration

_WORTH_A_CHANGE_SHARE, _WORTH_A_CHANGE_SECONDS = 0.05, 1.0
_SHORT_RUN_SECONDS = 600.0  # in a shorter run, the share of start-up says nothing of a real one
_WORDS = {"startup": "start-up", "checkpoint": "checkpoints", "compile": "compiling"}
_WORDS |= {"stall": "stalls", "restart": "restarts", "slowdown": "a slowdown", "diverged": "divergence"}
_REMEDIES = {
    "startup": "Shorten start-up: cache what it downloads or prepares, or train for longer in each run.",
    "checkpoint": "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
    "compile": "Keep TORCHINDUCTOR_CACHE_DIR between runs; TORCH_LOGS=recompiles says why it compiles again.",
    "stall": "Fix what stalled: `train-exporter report` shows the saved incident.",
    "restart": "Fix what made the job restart: `train-exporter report` shows the saved incident.",
    "slowdown": "Fix what made the steps slower: `train-exporter report` shows the saved incident.",
    "diverged": "Fix what made the job diverge: `train-exporter report` shows the saved incident.",
}


def closing_lines(snapshot: Snapshot) -> list[str]:
    """Empty for a job that took no steps, and on a node without rank 0, so that a job prints the lines once."""
    ranks, seconds = snapshot.ranks, snapshot.nodes[0].goodput_seconds if snapshot.nodes else {}
    if not any(rank.rank == 0 for rank in ranks) or not any(rank.steps for rank in ranks) or not any(seconds.values()):
        return []
    wall = sum(seconds.values())
    wasted = {name: lost for name, lost in sorted(seconds.items(), key=lambda item: -item[1]) if name != "productive"}
    here = ranks[0].host if len(ranks) > 1 else "rank 0"
    scope = "" if snapshot.complete else f" on {here}"
    lines = [f"Goodput{scope}: {seconds['productive'] / wall:.0%} of {duration(wall)} went to productive steps."]
    shares = (f"{_WORDS.get(name, name)} {lost / wall:.0%}" for name, lost in wasted.items() if lost >= wall / 100)
    if rest := ", ".join(shares):
        lines.append(f"The rest: {rest}.")
    lines.append(_advice(wasted, wall, ranks))
    if "input" not in seconds:
        lines.append(
            "Waits for input are unknown, and count as productive: pass the batches to train_exporter.watch()."
        )
    return lines


def _advice(wasted: Mapping[str, float], wall: float, ranks: Sequence[Rank]) -> str:
    least = max(_WORTH_A_CHANGE_SHARE * wall, _WORTH_A_CHANGE_SECONDS)
    for name, lost in wasted.items():
        if lost >= least and name != "other" and (name != "startup" or wall >= _SHORT_RUN_SECONDS):
            remedy = _for_input(ranks) if name == "input" else _REMEDIES.get(name) or _for_stragglers(ranks, lost)
            return f"To win back up to {duration(lost)}: {remedy}"
    if "stragglers" not in wasted:
        return "Little time is seen to be lost, but on NCCL stragglers show only where a node has two timed GPUs."
    return "Too little time was lost during training to be worth a change."


def _for_input(ranks: Sequence[Rank]) -> str:
    by_input = sorted(ranks, key=lambda rank: rank.phase_seconds.get("input", 0.0))
    worst, seconds = by_input[-1], by_input[-1].phase_seconds.get("input", 0.0)
    if worst.loader_startup_seconds > seconds / 2:
        return "Set persistent_workers=True: most of the wait for input was for loader workers to start."
    if by_input[(len(ranks) - 1) // 2].phase_seconds.get("input", 0.0) < seconds / 2:
        return f"Check the data and storage of rank {worst.rank}, whose batches kept the others waiting."
    return "Raise the DataLoader's num_workers, or make samples cheaper to load."


def _for_stragglers(ranks: Sequence[Rank], lost: float) -> str:
    times = {rank.rank: rank.device for rank in ranks if rank.device and rank.device.seconds}
    if len(times) == len(ranks) and any(group.runs_ahead for group in ranks[0].groups):
        slowest = max(times, key=lambda number: times[number].compute_seconds / times[number].seconds)
        if straggling_share(list(times.values())) * ranks[0].step_durations.total_seconds >= lost / 2:
            return f"Find why rank {slowest} has more work or a slower GPU: the others wait for it."
    by_compute = sorted(ranks, key=lambda rank: rank.phase_seconds.get("compute", 0.0))
    usual, most = (by_compute[index].phase_seconds.get("compute", 0.0) for index in ((len(ranks) - 1) // 2, -1))
    if most - usual >= lost / 2 and not any(group.runs_ahead for group in ranks[0].groups):
        return f"Find the work that only rank {by_compute[-1].rank} does, or why it is slower: the others wait for it."
    return "Even out the ranks' work, such as the lengths in their batches. A trace of a slow step shows who was late."
