"""Follows each collective, send and recv (an "op") from its call to its completion, on gloo and on NCCL.

The watcher needs three facts to explain a hang: which ops each rank has entered, which have completed, and in which
one the training thread is blocked. An op goes one way through this package:

1. torch reports the call, before and after the backend gets it: through its `hooks`, or, before torch 2.14, through
   our `kernels` in its dispatcher. Both tell `calls`.
2. `calls` has the `tracker` number the op within its process group and backend (`communicators`), and keep it pending.
3. The call returns before the op has run, so we need a way to learn of its end. On gloo the tracker keeps its Work.
   On NCCL, `device_ops` uses the op's result future, or else a mark behind it, or else the `flight_recorder`. A mark
   is a byte that the GPU writes when it reaches that point in a stream. `device_timing` queues marks and CUDA events.
4. The tracker finishes the op, which counts its bytes and duration. Five times a second, our housekeeping thread in
   the rank asks each pending op whether it is over (`polling`). An op on gloo is usually finished sooner: by the
   script's wait (`waits`), at the end of the backward pass, or at the next call.

`groups` sees process groups come and go, and has the `observer` set all of this up and take it down. `graphs` enters
the ops of a CUDA graph at each replay. Wrappers find these objects through `part()` of the rank's `Recorder`.
"""
