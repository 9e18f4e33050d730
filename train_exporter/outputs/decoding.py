"""Reads snapshots, verdicts and incidents from JSON, with msgspec. A watcher only writes them, and never imports this.

A document may hold anything at all, so it is checked before the diagnosis sees it. Unknown fields are ignored, which
lets a later release add some.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

from train_exporter.model.snapshot import BadLosses, Group, Histogram, Rank, Skips, Snapshot
from train_exporter.outputs.codec import FORMAT, LARGEST_NUMBER, NOT_FINITE, is_unbounded, json_key
from train_exporter.outputs.size_limits import (
    LONGEST_TEXT,
    MOST_LISTED_RANKS,
    MOST_PER_RANK,
    MOST_RANGES,
    MOST_RANKS,
    json_size,
)

T = TypeVar("T")

_NUMBER = Annotated[float, msgspec.Meta(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
_WHOLE_NUMBER = Annotated[float, msgspec.Meta(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER, multiple_of=1)]
_ANY_NUMBER: Any = float | Literal[tuple(NOT_FINITE.values())] | None
# msgspec raises the others for a lone surrogate in a key or a choice and, before 0.22, for an integer beyond any float.
_REFUSED = (msgspec.ValidationError, UnicodeError, OverflowError, SystemError)
_DEFAULT_OPTIONS = ("default", "default_factory")
_EXPECTED = {
    int: "a whole number of at most 20 digits",
    float: "a finite number of at most 20 digits",
    str: f"text of at most {LONGEST_TEXT:,} characters",
    bool: "true or false",
}
_LONGEST_LISTS: dict[tuple[type, str], int] = {
    (Snapshot, "ranks"): MOST_LISTED_RANKS,
    (Snapshot, "absent_ranks"): MOST_RANKS,
    (Rank, "groups"): MOST_PER_RANK,
    (Rank, "links"): MOST_PER_RANK,
    (Rank, "pending"): MOST_PER_RANK,
    (Group, "members"): MOST_RANGES,
}


def _members_are_ranks(group: Group) -> bool:
    sound = all(0 <= start <= stop <= MOST_RANKS and step > 0 for start, stop, step in group.members)
    return sound and sum(len(range(*run)) for run in group.members) <= MOST_RANKS


_RANK_LIMIT = f"the limit is {MOST_RANKS:,} ranks"
# What must hold of a record beyond its fields' types, and the complaint if it does not.
_RULES: list[tuple[type, Callable[[Any], bool], str]] = [
    (Group, _members_are_ranks, f"has members that are not ranges of ranks; {_RANK_LIMIT}"),
    (Rank, lambda rank: 0 <= rank.rank < MOST_RANKS, "has the impossible rank {0.rank}; " + _RANK_LIMIT),
    (Histogram, lambda histogram: min(histogram.counts, default=0) >= 0, "has a negative count"),
    (BadLosses, lambda streak: streak.count >= 0, "has a negative count"),
    (Skips, lambda streak: streak.count >= 0, "has a negative count"),
    (Snapshot, lambda job: 0 <= job.world_size <= MOST_RANKS, "has the world_size {0.world_size}; " + _RANK_LIMIT),
    (Snapshot, lambda job: len({rank.rank for rank in job.ranks}) == len(job.ranks), "lists a rank twice"),
]


class FormatError(ValueError):
    """Says what is wrong with a document, and where."""


def parse_document(data: bytes) -> dict[str, Any]:
    """The top-level object of a document, provided that this release reads its format."""
    share, excess = json_size(data)
    if share > 1:
        raise FormatError(f"it {excess}, which is the limit")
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
    """`hint` with bounds on its numbers and lengths, and each dataclass as a Struct, which can rename a field."""
    if hint in (int, float):
        return integer if hint is int else _NUMBER
    if hint is str:
        return Annotated[str, msgspec.Meta(max_length=LONGEST_TEXT)]
    if origin := get_origin(hint):
        generic: Any = Union if origin is UnionType else origin
        return generic[tuple(_schema(argument, integer) for argument in get_args(hint))]
    if not (isinstance(hint, type) and is_dataclass(hint)):
        return hint
    hints, members = get_type_hints(hint), []
    for field in fields(hint):
        given = {name: getattr(field, name) for name in _DEFAULT_OPTIONS if getattr(field, name) is not MISSING}
        schema = _schema(hints[field.name], integer)
        if is_unbounded(field):  # the second pass is not strict, and so reads the texts as floats
            schema = hints[field.name] if integer is int else _ANY_NUMBER
        if longest := _LONGEST_LISTS.get((hint, field.name)):
            schema = Annotated[schema, msgspec.Meta(max_length=longest)]
        members.append((field.name, schema, msgspec.field(name=json_key(field), **given)))
    rules = [(holds, complaint) for kind, holds, complaint in _RULES if kind is hint]

    def check(record: object) -> None:
        for holds, complaint in rules:
            if not holds(record):
                raise ValueError(complaint.format(record))

    methods = {"__post_init__": check} if rules and integer is int else {}
    return msgspec.defstruct(hint.__name__, members, namespace=methods, kw_only=True, gc=False)


def _describe(hint: Any, value: Any, error: Exception) -> str:
    """The path to the innermost part of `value` that was refused, and what is wrong with it."""
    if get_origin(hint) in (Union, UnionType):
        hint = get_args(hint)[0]
    origin, arguments = get_origin(hint), get_args(hint)
    parts: Iterable[tuple[str, Any, Any]] = ()
    expected = _EXPECTED.get(hint, "an object")
    if origin is Literal:
        expected = f"one of {', '.join(arguments)} (did a newer train-exporter write it?)"
    elif origin is tuple:
        expected = "a list" if ... in arguments else f"a list of {len(arguments)}"
        if type(value) is list:
            parts = ((f"[{index}]", arguments[0], item) for index, item in enumerate(value))
    elif origin is Mapping and type(value) is dict:
        parts = (part for key, item in value.items() for part in ((".(a key)", str, key), (".*", arguments[1], item)))
    elif is_dataclass(hint) and type(value) is dict:
        hints, parts = get_type_hints(hint), []
        for field in fields(hint):
            key, longest = json_key(field), _LONGEST_LISTS.get((cast(type, hint), field.name))
            if longest and type(value.get(key)) is list and len(value[key]) > longest:
                return f".{key} has more than {longest:,} items, which is the limit"
            if is_unbounded(field) and (type(value.get(key)) is float or value.get(key) in [*NOT_FINITE.values()]):
                continue
            if key in value:
                parts.append((f".{key}", hints[field.name], value[key]))
            elif field.default is MISSING and field.default_factory is MISSING:
                return f".{key} is missing"
    for step, part_hint, part in parts:
        try:
            _convert(part_hint, part)
        except _REFUSED as inner:
            return step + _describe(part_hint, part, inner)
    if is_dataclass(hint) and type(value) is dict:
        return f" {error.__cause__ or error}"  # each field is sound, so a check of the whole record has failed
    if isinstance(value, (list, dict)):
        return f" is {'a list' if isinstance(value, list) else 'an object'}, but must be {expected}"
    return f" is {json.dumps(value[:40] if isinstance(value, str) else value)[:40]}, but must be {expected}"
