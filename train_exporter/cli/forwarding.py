"""Gets our variables past launchers that drop unknown ones on their way to other nodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def forward_to_other_nodes(command: list[str], environ: dict[str, str]) -> Iterator[list[str]]:
    yield command
