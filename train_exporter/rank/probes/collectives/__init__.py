"""Follows each collective, send and recv (an "op") from its call to its completion, on gloo and on NCCL.

The watcher needs three facts to explain a hang: which ops each rank has entered, which have completed, and in which
one the training thread is blocked. An op goes one way through this package:

1. torch reports the call, before and after the backend gets it: through its `hooks`, or, before torch 2.14, through
   our `kernels` in its dispatcher. Both tell `calls`.
2. `calls` has the `tracker` give the op its position in its communicator (see `communicators`) and keep it as pending.
3. The call returns before the op has run, so we need a way to learn of its end. On gloo the tracker keeps its Work.
   On NCCL `device_ops` finds another way, and `device_timing` times the op by the GPU's clock.
4. The tracker finishes the op, and counts its bytes and duration. That is prompted by the script's wait (`waits`), by
   the end of the backward pass, or by the housekeeping thread (`polling`).

`groups` sees process groups come and go, and has the `observer` set all of this up and take it down. `graphs` enters
the ops of a CUDA graph at each replay.
"""
