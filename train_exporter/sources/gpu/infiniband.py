"""The state of the node's InfiniBand and RoCE ports, from sysfs.

A port that is down or losing packets can hang a collective in which every rank has arrived. What is found here is a
hint and not a culprit: the job may not use the port, and its counters include errors from before the job. Each read
can ask the adapter's firmware, so this is called only when a job looks stuck.
"""

import glob
from pathlib import Path

from train_exporter.system.procfs import read_or_empty

MOST_PHRASES = 4
# A port's phrase names only the first of these counters that is above zero, so the most telling come first.
_ERROR_COUNTERS = {
    "link_downed": "has gone down {count} time{s}",
    "link_error_recovery": "has recovered from {count} link error{s}",
    "local_link_integrity_errors": "has had {count} link integrity error{s}",
    "excessive_buffer_overrun_errors": "has had {count} buffer overrun{s}",
    "port_rcv_errors": "has received {count} bad packet{s}",
    "symbol_error": "has had {count} symbol error{s}",
}


def link_faults(root: str = "/sys/class") -> tuple[str, ...] | None:
    """A phrase for each troubled port, worst first. The result is None if the node has no port that can be read."""
    ports = map(Path, glob.glob(f"{glob.escape(root)}/infiniband/*/ports/*"))
    states = {port: _state(port / "state") for port in ports}
    troubles = (_trouble(port, state) for port, state in states.items())
    phrases = [phrase for _, phrase in sorted(filter(None, troubles))]
    if len(phrases) > MOST_PHRASES:
        shown = MOST_PHRASES - 1
        phrases[shown:] = [f"{len(phrases) - shown} more ports are not active or have had errors"]
    return tuple(phrases) if any(states.values()) or phrases else None


def _trouble(port: Path, state: str) -> tuple[int, str] | None:
    """The port's sort order (the worst is 0) and its phrase, or None if it looks well."""
    name, errors = f"{port.parent.parent.name} port {port.name}", _errors(port)
    if state in ("", "ACTIVE"):
        return (2, f"{name} {errors}") if errors else None
    physical = _state(port / "phys_state")
    words = f"{name} is {state} ({physical})" if physical else f"{name} is {state}"
    # Many nodes have spare ports that were never connected. Those have no errors, and must not hide a port that failed.
    return (0, f"{words} and {errors}") if errors else (1, words)


def _errors(port: Path) -> str | None:
    for counter, words in _ERROR_COUNTERS.items():
        text = read_or_empty(f"{port}/counters/{counter}").strip()  # an adapter may lack it, or say "N/A (no PMA)"
        if text.isdecimal() and (count := int(text)):
            return words.format(count=count, s="" if count == 1 else "s") + " since boot"
    return None


def _state(file: Path) -> str:
    """The name in a line such as "4: ACTIVE", or "" if the kernel gives none."""
    name = read_or_empty(str(file)).strip().rpartition(": ")[2]
    return "" if name == "<unknown>" else name
