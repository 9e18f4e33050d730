"""Sockets, files, /proc, deadlines and retries: what we need of the operating system, with no knowledge of training."""
