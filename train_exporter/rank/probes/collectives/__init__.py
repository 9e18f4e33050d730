"""Collectives and send/recv, with one model for gloo and NCCL.

An op goes one way. torch's `hooks`, or before torch 2.14 our dispatcher `kernels`, report it to the `ledger`, which
numbers it and keeps it until it is over. `waits` shows when the training thread is held up by one, and `polling` finds
the completions that the training thread does not see.
"""
