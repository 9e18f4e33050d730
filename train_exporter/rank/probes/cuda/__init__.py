"""Follows the GPU's own progress and time, without ever waiting for it.

`clock` is what the other probes call. It queues `marks`, which tell the watcher how far the GPU has come, and has the
`timer` record CUDA events. `runtime` is the binding to CUDA, and `graphs` follows captures and replays.
"""
