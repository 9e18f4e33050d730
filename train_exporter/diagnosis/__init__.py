"""Pure functions from a snapshot to a verdict: no I/O and no clock."""
