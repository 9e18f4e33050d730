"""Writes snapshots, verdicts and incidents as JSON. `decoding.py` reads them.

Only unknown values and empty collections are left out, so a later release may change any other default.
"""

import json
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass
from functools import cache
from typing import Any

FORMAT = 1
LARGEST_NUMBER = 1e20  # above any 64-bit counter
_PLAIN_TYPES = frozenset({int, str, bool, type(None)})


def dump_document(content: Mapping[str, object]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def encode(value: Any) -> Any:
    """A record, or any part of one, as the dicts, lists and scalars that `json` takes."""
    if isinstance(value, float):
        # JSON has no infinity or NaN, and a stall limit of `math.inf` must not cost us an incident's evidence.
        return value if abs(value) <= LARGEST_NUMBER else max(min(LARGEST_NUMBER, value), -LARGEST_NUMBER)
    if isinstance(value, tuple):
        return [item if type(item) in _PLAIN_TYPES else encode(item) for item in value]
    if layout := _layout(value.__class__):
        stored = {}
        for name, key, omitted in layout:
            item = getattr(value, name)
            if item or item not in omitted:
                stored[key] = item if type(item) in _PLAIN_TYPES else encode(item)
        return stored
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    return value


def json_key(field: Field[Any]) -> str:
    """A field that was renamed keeps its released key, which it names as `stored_as` in its metadata."""
    return str(field.metadata.get("stored_as", field.name))


@cache
def _layout(kind: Any) -> list[tuple[str, str, list[object]]]:
    """For each field of a record: its name, its JSON key, and the unknown or empty value that is left out, if any."""
    layout = []
    for field in fields(kind) if is_dataclass(kind) else ():
        default = {} if field.default_factory is dict else field.default
        layout.append((field.name, json_key(field), [default] if default in (None, (), {}) else []))
    return layout
