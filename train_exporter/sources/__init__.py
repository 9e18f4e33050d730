"""Reads the machine from outside the ranks: processes, stacks and GPUs."""
