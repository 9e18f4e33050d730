"""A GpuMonitor in a process of its own, since a process loads NVML only once. Answers each choice on stdin."""

import dataclasses
import json
import sys

from train_exporter.sources.gpu.choice import GpuChoice
from train_exporter.sources.gpu.monitor import GpuMonitor
from train_exporter.system.health import Health

log = []
health = Health(log.append)
monitor = GpuMonitor(health, period_seconds=float(sys.argv[2]), hung_after_seconds=float(sys.argv[1]))
monitor.start()
for line in sys.stdin:
    gpu = monitor.for_rank(GpuChoice(**json.loads(line)))
    answer = {"gpu": gpu and dataclasses.asdict(gpu), "up": health.up, "errors": health.errors, "log": log}
    print(json.dumps(answer), flush=True)
monitor.stop()
