"""Follows the GPU's own progress and time, without ever waiting for it.

The CPU only queues work on a GPU and runs ahead, so its clock says little. Two things are queued along with the work:
`marks`, which show the watcher how far the GPU has come, and the CUDA events of the `timer`, which measure time.
`copies` fetches single numbers, such as the loss.
Other probes reach these through the `clock`, which decides when CUDA may be called. `runtime` is the binding to CUDA.
"""
