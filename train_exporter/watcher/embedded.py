"""`serve=rank`: the same watcher on a thread of the rank, for places that allow no side process."""

import socket
from contextlib import suppress
from importlib import import_module

from train_exporter.system.threads import UnlistedThread
from train_exporter.watcher.loop import Watcher

# A loader worker that is forked while one of our threads is importing a module would hang if it imported that module.
_IMPORTED_ON_FIRST_USE = (
    "encodings.idna",
    "hmac",
    "importlib.metadata",
    "train_exporter.outputs.discovery",
    "train_exporter.outputs.http.connection",
    "train_exporter.outputs.metrics.exposition",
    "train_exporter.outputs.incidents.notify",
    "train_exporter.outputs.report.page.document",
    "train_exporter.system.urls",
    "train_exporter.sources.gpu.watch",
    "train_exporter.sources.gpu.nvml",
)


class EmbeddedWatcher:
    def __init__(self, listener: socket.socket) -> None:
        for module in _IMPORTED_ON_FIRST_USE:
            with suppress(ImportError):  # the part that needs it will say so
                import_module(module)
        self._watcher = Watcher(listener)
        self._thread = UnlistedThread(self._run)

    def _run(self) -> None:
        self._watcher.run()
        with suppress(Exception):
            self._watcher.rank_is_leaving()
        with suppress(Exception):
            self._watcher.close(flush_seconds=1.0)

    def stop(self) -> None:
        """Waits for one last scrape if the rank was being scraped, since nothing of ours outlives it."""
        self._thread.join(timeout=4.0 + self._watcher.stop())

    def forked(self) -> None:
        self._watcher.close_in_forked_child()
