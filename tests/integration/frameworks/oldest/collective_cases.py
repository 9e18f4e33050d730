"""The collective cases, less those that torch 2.4 cannot run on gloo."""

import datetime
import runpy
from pathlib import Path

import cases
import torch.distributed.fsdp
from kit import dist, join

torch.distributed.fsdp.fully_shard = None
dist.reduce_scatter = lambda output, parts: dist.reduce_scatter_tensor(output, torch.cat(parts))  # gloo lacks it
namespace = runpy.run_path(str(Path(cases.__file__).with_name("collective_cases.py")))
for name in ("fsdp", "ddp_with_several_buckets"):
    del namespace[f"case_{name}"]
cases.run(namespace, join(timeout=datetime.timedelta(seconds=177)))
dist.destroy_process_group()
