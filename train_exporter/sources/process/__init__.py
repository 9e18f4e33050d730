"""CPU time, memory and activity of processes, and the limits of their node."""
