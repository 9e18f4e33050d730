"""What the programs that run out of something share."""

from kit import Path, os, report, time

__all__ = ["MIB", "limit_memory", "paced"]

MIB = 1 << 20


def limit_memory(room_bytes):
    """Moves this process to the test's cgroup. What it holds already stays charged to the old one."""
    folder = Path(os.environ["KIT_CGROUP"])
    for name, value in (
        ("memory.max", room_bytes),
        ("memory.swap.max", 0),
        ("memory.limit_in_bytes", room_bytes),
        ("memory.swappiness", 0),
    ):
        if (folder / name).exists():
            (folder / name).write_text(str(value))
    (folder / "cgroup.procs").write_text(str(os.getpid()))


def paced(step, per_second):
    """Takes steps for ever, and yields `per_second` times a second by the clock, however busy the machine is."""
    step()
    report("began", time.time())
    began, done = time.monotonic(), 0
    while True:
        step()
        while done < (time.monotonic() - began) * per_second:
            yield done
            done += 1
