"""Prints, as JSON for `doctor`, what the installed torch lets us see."""

from __future__ import annotations

import json
from importlib import import_module
from typing import Any

_C10D = "torch._C._distributed_c10d"
# For each feature: the module and attribute that it needs, and what it gives.
_FEATURES = {
    "steps": ("torch.optim.optimizer", "register_optimizer_step_post_hook", "steps, from optimizer calls"),
    "backward": ("torch.autograd.graph", "_engine_run_backward", "backward passes as progress"),
    "loader": ("torch.utils.data.dataloader", "_BaseDataLoaderIter", "the wait for each batch"),
    "groups": ("torch.distributed.distributed_c10d", "_new_group_with_tag", "process groups and their timeouts"),
    "kernels": ("torch._C", "_dispatch_keyset_full_after", "DDP's and functional collectives"),
    "gloo recorder": (_C10D, "_dump_fr_trace_json", "a lower cost on gloo, by timing a sample of fast steps"),
    "compile": ("torch._dynamo", "callback_handler", "time in torch.compile"),
}
_CUDA_FEATURES = {"nccl status": (_C10D, "_dump_nccl_trace_json", "which NCCL collectives have completed")}


def _has(module: str, attribute: str) -> bool:
    try:
        return hasattr(import_module(module), attribute)
    except Exception:
        return False


def capabilities() -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        return {"torch": None, "cuda": False, "features": {}}
    cuda = torch.version.cuda is not None
    features = {
        name: {"available": _has(module, attribute), "gives": gives}
        for name, (module, attribute, gives) in (_FEATURES | (_CUDA_FEATURES if cuda else {})).items()
    }
    return {"torch": str(torch.__version__), "cuda": cuda, "features": features}


if __name__ == "__main__":
    print(json.dumps(capabilities()))
