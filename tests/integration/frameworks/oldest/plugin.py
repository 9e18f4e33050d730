"""`pytest -p tests.integration.frameworks.oldest.plugin` runs test_collectives.py on the oldest supported torch."""

from pathlib import Path

# FSDP2 on the CPU, and gloo's flight recorder, which one case reads.
TOO_NEW = ("[fsdp]", "[ddp_with_several_buckets]")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.name == "test_collectives.py":
            item.module.PROGRAM = Path(__file__).with_name("collective_cases.py").resolve()
    left_out = [item for item in items if any(name in item.name for name in TOO_NEW)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
