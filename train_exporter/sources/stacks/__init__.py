"""Python stacks of other processes, and what each thread is blocked on."""
