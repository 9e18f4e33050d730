"""Asks a job's nodes for their snapshots, and merges them into one."""
