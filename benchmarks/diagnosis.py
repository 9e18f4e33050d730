"""Times the diagnosis of simulated jobs of up to 16,384 ranks, and measures its report.

    python -m benchmarks.diagnosis [RANKS...]

Each job has tensor groups of 8, pipelines of 8 stages, and data groups across the rest. The simulation is not timed.
Exits with 1 if a verdict is wrong, takes a second, grows faster than the job, or does not fit on a screen.
"""

import gc
import sys
import textwrap
import time

from tests.support.simulated_boards import snapshot_of
from tests.support.simulated_jobs import HEALTHY, Job, Plan
from train_exporter.diagnosis.judge import diagnose

CASES = (  # the fault, how far the host runs ahead, and the share of victims that hold the GIL
    ("loader", 0, 0),
    ("loader", 16, 0),
    ("loader", 16, 1),
    ("gil", 16, 0),
    ("killed", 16, 0),
    ("skipped", 16, 0),
    ("extra", 0, 0),
    ("link", 16, 0),
    ("declared_phase", 16, 0),
)
SCREEN_LINES, SCREEN_COLUMNS = 24, 80
REPEATS = 3


def measure(fault, depth, gil_share, ranks):
    gc.disable()  # or building the job takes several times as long
    job = Job(Plan(fault, data=ranks // 64, stages=8, tensor=8, depth=depth, pipeline="batched", seed=3))
    snapshot, expected = snapshot_of(job, gil_share=gil_share), () if fault in ("link", *HEALTHY) else (job.culprit,)
    del job
    gc.enable()
    gc.collect()
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        verdict = diagnose(snapshot)
        times.append(time.process_time() - began)
    report = (verdict.headline, *verdict.details, verdict.advice)
    lines = sum(len(textwrap.wrap(line, SCREEN_COLUMNS)) for line in report)
    return (
        sorted(times)[REPEATS // 2],
        lines,
        verdict.culprits == expected and verdict.is_incident != (fault in HEALTHY),
    )


def main(sizes):
    print(f"Median CPU seconds of {REPEATS} runs.")
    print(f"{'':36}" + "".join(f"{size:>8}" for size in sizes) + "  growth  lines")
    passed = True
    for fault, depth, gil_share in CASES:
        seconds, lines, right = zip(*(measure(fault, depth, gil_share, size) for size in sizes), strict=True)
        growth = (seconds[-1] / sizes[-1]) / (seconds[0] / sizes[0])  # of the time for each rank: 1 is linear
        good = all(right) and seconds[-1] < 1 and growth < 2.5 and max(lines) <= SCREEN_LINES
        passed &= good
        name = f"{fault}, {'NCCL' if depth else 'gloo'}{', victims hold the GIL' * gil_share}"
        figures = "".join(f"{each:8.3f}" for each in seconds)
        print(f"{name:36}{figures}{growth:8.2f}{max(lines):7}{'' if good else '  FAILED'}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main([int(size) for size in sys.argv[1:]] or [1024, 4096, 16384]))
