"""Collectives and send/recv, with one model for gloo and NCCL.

`calls` sees what Python calls, for a microsecond or two. `kernels` sees what C++ issues (DDP's reducer, functional
collectives) at some hundred times that, so `sampler` turns it off for most steps of a fast job. Both write to the
`ledger`, and `polling` finds the completions that the training thread cannot see.
"""
