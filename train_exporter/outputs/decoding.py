"""Reads snapshots, verdicts and incidents from JSON, with msgspec. A watcher only writes them, and never imports this.

A document may hold anything at all, so it is checked before the diagnosis sees it. Unknown fields are ignored, which
lets a later release add some.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

from train_exporter.model.snapshot import Group, Histogram, Rank, Snapshot
from train_exporter.outputs.codec import FORMAT, LARGEST_NUMBER, json_key

T = TypeVar("T")

_MOST_RANKS = 1 << 20
_NUMBER = Annotated[float, msgspec.Meta(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
_WHOLE_NUMBER = Annotated[float, msgspec.Meta(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER, multiple_of=1)]
# msgspec raises the others for a lone surrogate in a key or a choice and, before 0.22, for an integer beyond any float.
_REFUSED = (msgspec.ValidationError, UnicodeError, OverflowError, SystemError)
_DEFAULT_OPTIONS = ("default", "default_factory")
_EXPECTED = {
    int: "a whole number of at most 20 digits",
    float: "a finite number of at most 20 digits",
    str: "text",
    bool: "true or false",
}


def _members_are_ranks(group: Group) -> bool:
    sound = all(0 <= start <= stop <= _MOST_RANKS and step > 0 for start, stop, step in group.members)
    return sound and sum(len(range(*run)) for run in group.members) <= _MOST_RANKS


# What must hold of a record beyond its fields' types, and the complaint if it does not.
_RULES: dict[type, tuple[Callable[[Any], bool], str]] = {
    Group: (_members_are_ranks, "has members that are not ranges of ranks"),
    Rank: (lambda rank: 0 <= rank.rank < _MOST_RANKS, "has the impossible rank {0.rank}"),
    Histogram: (lambda histogram: min(histogram.counts, default=0) >= 0, "has a negative count"),
    Snapshot: (lambda job: 0 <= job.world_size <= _MOST_RANKS, "has the impossible world_size {0.world_size}"),
}


class FormatError(ValueError):
    """Says what is wrong with a document, and where."""


def parse_document(data: bytes) -> dict[str, Any]:
    """The top-level object of a document, provided that this release reads its format."""
    document = _parse_json(data)
    if not isinstance(document, dict) or "format" not in document:
        raise FormatError('it is JSON, but has no "format", so train-exporter did not write it')
    number = decode(int, document["format"], "format")
    if number < 1:
        raise FormatError(f"its format is {number}, which train-exporter has never written")
    if number > FORMAT:
        raise FormatError(f"it is in format {number}, and this release reads format {FORMAT}: upgrade train-exporter")
    return document


def _parse_json(data: bytes) -> object:
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(data)
    # The slower `json` also takes a byte order mark, UTF-16, and the lone surrogates of undecodable paths.
    if not data.strip():
        raise FormatError("it is empty")
    try:
        return json.loads(data)
    except RecursionError:
        raise FormatError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        if not error.doc.lstrip().startswith("{"):
            raise FormatError("it is not JSON: it does not begin with {") from None
        problem = f"{error.msg.removesuffix(' at').lower()} at line {error.lineno}, column {error.colno}"
        raise FormatError(f"its JSON is cut short or damaged ({problem})") from None
    except ValueError:
        raise FormatError("it is not JSON in UTF-8") from None


def decode(kind: type[T], value: object, name: str = "") -> T:
    """Turns parsed JSON into a record. `name` is what a FormatError calls `value`."""
    try:
        return cast(T, _convert(kind, value))
    except _REFUSED as error:
        raise FormatError((name + _describe(kind, value, error)).lstrip(". ")) from None


def _convert(hint: Any, value: object) -> Any:
    # msgspec bounds integers only within 63 bits, so the first pass checks them as floats, and the second reads them.
    msgspec.convert(value, _schema(hint, _WHOLE_NUMBER))
    checked = msgspec.convert(value, _schema(hint, int), strict=False)
    return msgspec.convert(checked, hint, from_attributes=True)


@cache
def _schema(hint: Any, integer: Any) -> Any:
    """`hint` with bounds on its numbers, and each dataclass as a Struct, since only that can rename a field."""
    if hint in (int, float):
        return integer if hint is int else _NUMBER
    if origin := get_origin(hint):
        generic: Any = Union if origin is UnionType else origin
        return generic[tuple(_schema(argument, integer) for argument in get_args(hint))]
    if not (isinstance(hint, type) and is_dataclass(hint)):
        return hint
    hints, members = get_type_hints(hint), []
    for field in fields(hint):
        given = {name: getattr(field, name) for name in _DEFAULT_OPTIONS if getattr(field, name) is not MISSING}
        members.append((field.name, _schema(hints[field.name], integer), msgspec.field(name=json_key(field), **given)))

    def check(record: object) -> None:
        holds, complaint = _RULES[hint]
        if not holds(record):
            raise ValueError(complaint.format(record))

    methods = {"__post_init__": check} if hint in _RULES and integer is int else {}
    return msgspec.defstruct(hint.__name__, members, namespace=methods, kw_only=True, gc=False)


def _describe(hint: Any, value: Any, error: Exception) -> str:
    """The path to the innermost part of `value` that was refused, and what is wrong with it."""
    if get_origin(hint) in (Union, UnionType):
        hint = get_args(hint)[0]
    origin, arguments = get_origin(hint), get_args(hint)
    parts, expected = [], _EXPECTED.get(hint, "an object")
    if origin is Literal:
        expected = f"one of {', '.join(arguments)} (did a newer train-exporter write it?)"
    elif origin is tuple:
        expected = "a list" if ... in arguments else f"a list of {len(arguments)}"
        if type(value) is list:
            parts = [(f"[{index}]", arguments[0], item) for index, item in enumerate(value)]
    elif origin is Mapping and type(value) is dict:
        parts = [(".*", arguments[1], item) for item in value.values()]
    elif is_dataclass(hint) and type(value) is dict:
        hints = get_type_hints(hint)
        for field in fields(hint):
            if json_key(field) in value:
                parts.append((f".{json_key(field)}", hints[field.name], value[json_key(field)]))
            elif field.default is MISSING and field.default_factory is MISSING:
                return f".{json_key(field)} is missing"
    for step, part_hint, part in parts:
        try:
            _convert(part_hint, part)
        except _REFUSED as inner:
            return step + _describe(part_hint, part, inner)
    if is_dataclass(hint) and type(value) is dict:
        return f" {error.__cause__ or error}"  # each field is sound, so a check of the whole record has failed
    if isinstance(value, (list, dict)):
        return f" is {'a list' if isinstance(value, list) else 'an object'}, but must be {expected}"
    return f" is {json.dumps(value)[:40]}, but must be {expected}"
