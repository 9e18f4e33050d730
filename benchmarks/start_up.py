"""What the `.pth` adds to the start of every Python process, with the exporter off and on.

    python benchmarks/start_up.py [--rounds 100]

Each round starts an interpreter without `site`, and times `site` reading our one file, as it would at start-up.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = f"""
import site, sys, time
sys.path.append({str(ROOT)!r})
began = time.perf_counter()
site.addpackage({str(ROOT)!r}, "train_exporter.pth", set())
print(time.perf_counter() - began, "train_exporter" in sys.modules)
"""


def milliseconds(on):
    env = {name: value for name, value in os.environ.items() if "TRAIN_EXPORTER" not in name}
    env |= {"TRAIN_EXPORTER": "1"} if on else {}
    seconds, imported = subprocess.check_output([sys.executable, "-S", "-c", PROGRAM], env=env, text=True).split()
    assert imported == str(on)
    return float(seconds) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    rounds = [(milliseconds(False), milliseconds(True)) for _ in range(parser.parse_args().rounds)]
    off, on = map(statistics.median, zip(*rounds, strict=True))
    print(f"off: {off:.2f} ms; the budget is 1\non:  {on:.2f} ms, until torch is imported")
    return off > 1


if __name__ == "__main__":
    raise SystemExit(main())
