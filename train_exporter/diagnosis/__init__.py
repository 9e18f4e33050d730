"""Pure functions from a snapshot to a verdict, with no I/O and no clock. Start reading at `judge.py`."""
