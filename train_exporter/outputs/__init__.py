"""Ways to present snapshots and verdicts."""
