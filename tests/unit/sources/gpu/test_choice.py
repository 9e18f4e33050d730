import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.sources.gpu.choice import GpuChoice, Installed, chosen_uuid

ALIKE = [Installed(uuid, "H100") for uuid in ("GPU-aa11", "GPU-ab22", "GPU-cc33")]
MIXED = [Installed("GPU-aa11", "T400"), Installed("GPU-ab22", "H100")]
PARTITIONED = [Installed("GPU-aa11", "H100", partitioned=True), Installed("GPU-ab22", "H100")]
ONE_UNREADABLE = [Installed(None), Installed("GPU-ab22", "H100")]


@pytest.mark.parametrize(
    ("visible", "local_rank", "expected"),
    [
        (None, 2, "GPU-cc33"),
        (None, 3, None),
        (None, -1, None),
        (None, None, None),
        ("2,0", 0, "GPU-cc33"),
        ("2, 0", 1, "GPU-aa11"),
        ("1", 5, "GPU-ab22"),  # one GPU for each task, as Slurm can bind them
        ("1", None, "GPU-ab22"),
        ("0,1,-1,2", 2, None),
        ("0,7,1", 0, "GPU-aa11"),
        ("0,0", 0, None),
        ("", 0, None),
        ("NoDevFiles", 0, None),
        ("GPU-c,GPU-ab", 1, "GPU-ab22"),
        ("GPU-a", 0, None),
        ("MIG-GPU-cc33/1/0", 0, "GPU-cc33"),
        ("MIG-1234", 0, "MIG-1234"),
    ],
)
def test_visible_devices_and_local_rank_stand_in_until_torch_has_chosen(visible, local_rank, expected):
    assert chosen_uuid(GpuChoice(None, visible, None, local_rank), ALIKE) == expected


@pytest.mark.parametrize("installed", [MIXED, PARTITIONED, ONE_UNREADABLE])
def test_an_index_means_nothing_where_cuda_may_count_differently(installed):
    assert chosen_uuid(GpuChoice(local_rank=1), installed) is None
    assert chosen_uuid(GpuChoice(visible_devices="1"), installed) is None
    assert chosen_uuid(GpuChoice(visible_devices="GPU-ab"), installed) == "GPU-ab22"


def test_bus_order_makes_indices_of_unlike_gpus_safe():
    assert chosen_uuid(GpuChoice(device_order="PCI_BUS_ID", local_rank=1), MIXED) == "GPU-ab22"


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["0", "1", "2", "9", "GPU-", "GPU-c", "²", "9" * 5000]) | st.text()), st.integers())
def test_any_variable_gives_an_installed_gpu_or_none(entries, local_rank):
    uuid = chosen_uuid(GpuChoice(None, ",".join(entries), None, local_rank), ALIKE)
    assert uuid in (None, *(gpu.uuid for gpu in ALIKE))
