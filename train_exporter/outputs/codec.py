"""Writes snapshots, verdicts and incidents as JSON. `decoding.py` reads them.

Only unknown values and empty collections are left out, so a later release may change any other default.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass
from functools import cache
from typing import Any

FORMAT = 1
LARGEST_NUMBER = 1e20  # above any 64-bit counter
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON has no such numbers, so they are text
_PLAIN_TYPES = frozenset({int, str, bool, type(None)})


def dump_document(content: Mapping[str, object]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def encode(value: Any) -> Any:
    """A record, or any part of one, as the dicts, lists and scalars that `json` takes."""
    if isinstance(value, float):
        # Readers bound times and sizes, and a stall limit of `math.inf` must not cost us an incident's evidence.
        return value if abs(value) <= LARGEST_NUMBER else max(min(LARGEST_NUMBER, value), -LARGEST_NUMBER)
    if isinstance(value, tuple):
        return [item if type(item) in _PLAIN_TYPES else encode(item) for item in value]
    if layout := _layout(value.__class__):
        stored = {}
        for name, key, omitted, unbounded in layout:
            item = getattr(value, name)
            if unbounded and item is not None:
                stored[key] = item if math.isfinite(item) else NOT_FINITE[str(item)]
            elif item or item not in omitted:
                stored[key] = item if type(item) in _PLAIN_TYPES else encode(item)
        return stored
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    return value


def json_key(field: Field[Any]) -> str:
    """A field that was renamed keeps its released key, which it names as `stored_as` in its metadata."""
    return str(field.metadata.get("stored_as", field.name))


def is_unbounded(field: Field[Any]) -> bool:
    """A gauge of a probe, such as the loss, is the job's own number. It may be of any size, or not finite."""
    return field.metadata.get("type") == "gauge" and field.type == float | None


@cache
def _layout(kind: Any) -> list[tuple[str, str, list[object], bool]]:
    """For each field of a record: its name, its JSON key, the empty value that is left out, and `is_unbounded`."""
    layout = []
    for field in fields(kind) if is_dataclass(kind) else ():
        default = {} if field.default_factory is dict else field.default
        layout.append(
            (field.name, json_key(field), [default] if default in (None, (), {}) else [], is_unbounded(field))
        )
    return layout
