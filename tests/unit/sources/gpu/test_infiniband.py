"""InfiniBand ports, in a made-up sysfs."""

import pytest

from train_exporter.sources.gpu.infiniband import link_faults

DOWN = {"state": "1: DOWN", "phys_state": "2: Polling"}


def add_port(root, device, state="4: ACTIVE", phys_state="5: LinkUp", **counters):
    port = root / "infiniband" / device / "ports" / "1"
    (port / "counters").mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "phys_state").write_text(f"{phys_state}\n")
    for name, value in counters.items():
        (port / "counters" / name).write_text(f"{value}\n")
    return port


def test_a_node_without_a_readable_port_is_unknown_and_not_well(tmp_path):
    assert link_faults(str(tmp_path)) is None
    (add_port(tmp_path, "mlx5_0") / "state").unlink()
    assert link_faults(str(tmp_path)) is None


def test_traffic_and_counters_that_cannot_be_read_are_no_fault(tmp_path):
    port = add_port(tmp_path, "mlx5_0", link_downed=0, port_xmit_wait=10**9, symbol_error="N/A (no PMA)")
    (port / "counters" / "port_rcv_errors").mkdir()
    assert link_faults(str(tmp_path)) == ()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (DOWN, "is DOWN (Polling)"),
        ({"state": "1: DOWN", "phys_state": "0: <unknown>"}, "is DOWN"),
        ({"state": "2: INIT"}, "is INIT (LinkUp)"),
        ({"link_downed": 3, "symbol_error": 70}, "has gone down 3 times since boot"),
        ({"link_error_recovery": 2}, "has recovered from 2 link errors since boot"),
        ({"port_rcv_errors": 1}, "has received 1 bad packet since boot"),
        ({"symbol_error": 70}, "has had 70 symbol errors since boot"),
    ],
)
def test_a_troubled_port_gets_one_phrase(tmp_path, files, words):
    add_port(tmp_path, "mlx5_0")
    add_port(tmp_path, "mlx5_1", **files)
    assert link_faults(str(tmp_path)) == (f"mlx5_1 port 1 {words}",)


def test_ports_that_were_never_connected_do_not_hide_one_that_failed(tmp_path):
    for index in range(5):
        add_port(tmp_path, f"mlx5_{index}", **DOWN)
    add_port(tmp_path, "mlx5_9", **DOWN, link_downed=1)
    assert link_faults(str(tmp_path)) == (
        "mlx5_9 port 1 is DOWN (Polling) and has gone down 1 time since boot",
        "mlx5_0 port 1 is DOWN (Polling)",
        "mlx5_1 port 1 is DOWN (Polling)",
        "3 more ports are not active or have had errors",
    )
