"""Shows as ranks the processes that have yet to act like one. They have no board, so their only progress is work."""

import re
from collections.abc import Callable, Container
from dataclasses import replace

from train_exporter.diagnosis.where import training_thread
from train_exporter.launch.starting import Starting, starting_processes
from train_exporter.model.snapshot import Rank
from train_exporter.watcher.job.limits import Limits

# A script that waits inside one of these packages drives a job that runs elsewhere, or serves its user.
_IDLE_BY_DESIGN = re.compile(
    r"-packages/(ray|submitit|dask|distributed|pyspark|sagemaker|torchx|monarch|modal|sky"
    r"|IPython|ipykernel|tornado|uvicorn)/|/_pyrepl/"
)
_LAUNCHERS_SHARE = 0.7  # of its timeout; this leaves time for a page before the launcher gives up


class Unattached:
    def __init__(self) -> None:
        self.found: list[Starting] = []
        self._worked_at: dict[int, float] = {}
        self._idle_by_design: set[int] = set()

    def find(self, root: int | None, numbers: Container[int] | None, quiet_since: float) -> None:
        """Looks below the process `root`, for the ranks with these numbers or, with None, for any."""
        found = starting_processes(root) if root else []
        self.found = [each for each in found if numbers is None or each.rank in numbers]
        self._worked_at = {each.pid: self._worked_at.get(each.pid, quiet_since) for each in self.found}

    def note_work(self, now: float) -> None:
        self._worked_at = dict.fromkeys(self._worked_at, now)

    def ranks(self, seen: Callable[[Rank, int], Rank], limits: Limits, now: float) -> list[Rank]:
        """`seen` adds what the machine knows of the process with that pid."""
        ranks = []
        for each in self.found:
            blank = Rank(each.rank or 0, state="starting", phase="startup", attached=False, launching=each.launching)
            rank = seen(blank, each.pid)
            thread = training_thread(rank)
            at_repl = thread is not None and not thread.frames and thread.blocked_on == "terminal"
            if at_repl or (thread and any(_IDLE_BY_DESIGN.search(frame.file) for frame in thread.frames)):
                self._idle_by_design.add(each.pid)
            if each.pid in self._idle_by_design or (rank.process and (rank.process.working or rank.suspended)):
                self._worked_at[each.pid] = now
            limit = limits.of(rank, now)
            if each.launching is not None:
                own_limit = _LAUNCHERS_SHARE * each.launching.timeout_seconds
                limit = own_limit if each.launching.timeout_is_given else min(limit, own_limit)
            ranks.append(replace(rank, progress_age_seconds=now - self._worked_at[each.pid], limit_seconds=limit))
        return ranks
