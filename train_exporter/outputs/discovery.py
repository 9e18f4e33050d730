"""Keeps this endpoint in a folder that Prometheus reads with `file_sd_configs`."""

from __future__ import annotations

import json
import os
import re
import socket
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from train_exporter.system.files import slug, write_atomically
from train_exporter.system.retry_queue import DeliveryError, RetryQueue

if TYPE_CHECKING:
    from train_exporter.system.health import Health

_JOB_LABEL = "__meta_train_job"  # not `train_job`: Prometheus would rename the series' own label to make room


class DiscoveryEntry:
    def __init__(self, directory: str | Path, health: Health) -> None:
        self._directory = Path(directory)
        self._queue = RetryQueue("discovery", health)
        self._path: Path | None = None

    def publish(self, job: str, host: str, port: int, tls: bool) -> None:
        """Never blocks. `host` is how Prometheus reaches us; one that means all interfaces gives this host's name."""
        self._queue.put("entry", lambda: self._write(job, host, port, tls))

    def withdraw(self, seconds: float) -> bool:
        self._queue.put("entry", self._remove)
        return self._queue.flush(seconds)

    def _write(self, job: str, host: str, port: int, tls: bool) -> None:
        host = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        labels = {_JOB_LABEL: job} | ({"__scheme__": "https"} if tls else {})
        entry = [{"targets": [f"[{host}]:{port}" if ":" in host else f"{host}:{port}"], "labels": labels}]
        path = self._directory / f"{_machine()}_{port}_{os.getpid()}.json"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(entry).encode() + b"\n", 0o644)  # Prometheus runs as another user
            if path != self._path:
                self._remove()
        except OSError as error:
            raise DeliveryError(
                f"cannot write to discovery_dir {self._directory} ({error.strerror}), "
                "so Prometheus will not find this node; will keep trying"
            ) from None
        self._path = path
        self._sweep()

    def _remove(self) -> None:
        if self._path:
            try:
                self._path.unlink(missing_ok=True)
            except OSError as error:
                raise DeliveryError(f"cannot remove {self._path} ({error.strerror})") from None
            self._path = None

    def _sweep(self) -> None:
        """Removes what killed watchers left, where their process ids mean the same as ours."""
        ours = re.compile(re.escape(_machine()) + r"_\d+_(\d{1,7})\.json")
        with suppress(OSError):
            for path in self._directory.iterdir():
                if (found := ours.fullmatch(path.name)) and _writer_is_gone(int(found[1])):
                    with suppress(OSError):  # another user's, or another watcher was quicker
                        path.unlink()


def _machine() -> str:
    """Containers can share a host name, but not see each other's processes."""
    host, namespace = socket.gethostname(), ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"train-exporter_{slug(host)}_{zlib.crc32(repr((host, namespace)).encode()):08x}"


def _writer_is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # unlike /proc, this tells the truth under hidepid
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except ProcessLookupError:
        return True
    except (OSError, psutil.Error):
        return False
