"""Snapshots, verdicts and incidents to and from JSON, driven by their dataclasses' type hints.

Only unknown values and empty lists are left out, so a later release may change any other default. Unknown fields are
ignored, so it may add some too. What is read may be anything at all, and is checked before the diagnosis sees it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from train_exporter.model.snapshot import Group, Histogram, Rank, Snapshot

FORMAT = 1
MOST_RANKS = 1 << 20
_LARGEST = 1e20  # above any 64-bit counter

T = TypeVar("T")
Convert = Callable[[Any], Any]


class FormatError(ValueError):
    """Says what is wrong with a document, and where."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path = ""

    def within(self, step: str) -> FormatError:
        self.path = step + self.path
        return self

    def __str__(self) -> str:
        return f"{self.path.lstrip('.')} {self.args[0]}".lstrip()


def encode(record: object) -> dict[str, Any]:
    return cast("dict[str, Any]", _encoder(cast(Any, type(record)))(record))


def decode(kind: type[T], value: object, name: str = "") -> T:
    """`name` is what errors call `value`."""
    try:
        return cast(T, _decoder(cast(Any, kind))(value))
    except FormatError as error:
        raise error.within(name) from None


def dump_document(content: Mapping[str, object]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def parse_document(data: bytes) -> dict[str, Any]:
    """The top-level object of a document in a format that this release reads."""
    if not data.strip():
        raise FormatError("it is empty")
    try:
        document = json.loads(data)
    except RecursionError:
        raise FormatError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        if not error.doc.lstrip().startswith("{"):
            raise FormatError("it is not JSON: it does not begin with {") from None
        problem = f"{error.msg.removesuffix(' at').lower()} at line {error.lineno}, column {error.colno}"
        raise FormatError(f"its JSON is cut short or damaged ({problem})") from None
    except ValueError:
        raise FormatError("it is not JSON in UTF-8") from None
    if not isinstance(document, dict) or "format" not in document:
        raise FormatError('it is JSON, but has no "format", so train-exporter did not write it')
    if decode(int, document["format"], "format") < 1:
        raise FormatError(f"its format is {document['format']}, which train-exporter has never written")
    if document["format"] > FORMAT:
        raise FormatError(
            f"it is in format {document['format']}, and this release reads format {FORMAT}: upgrade train-exporter"
        )
    return document


@cache
def _encoder(hint: Any) -> Convert:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is float:
        return _finite
    if origin in (Union, UnionType):
        present = _encoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _encoder(arguments[0])
        return lambda values: [item(value) for value in values]
    if origin is Mapping:
        item = _encoder(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        plan = [
            (
                f.name,
                f.metadata.get("stored_as", f.name),
                _encoder(hints[f.name]),
                f.default is None,
                f.default == () or f.default_factory is dict,
            )
            for f in fields(hint)
        ]
        return lambda record: {
            key: convert(value)
            for name, key, convert, unknown_by_default, empty_by_default in plan
            if not (
                ((value := getattr(record, name)) is None and unknown_by_default) or (empty_by_default and not value)
            )
        }
    return lambda value: value


def _finite(number: float) -> float:
    """JSON has no infinity, and a limit of `math.inf` must not cost us the evidence."""
    return number if -_LARGEST <= number <= _LARGEST else -_LARGEST if number < 0 else _LARGEST


def _wrong(value: object, expected: str) -> FormatError:
    shown = "a list" if type(value) is list else "an object" if type(value) is dict else json.dumps(value)[:40]
    return FormatError(f"is {shown}, but must be {expected}")


@cache
def _decoder(hint: Any) -> Convert:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if origin is Literal:
        return _choice(arguments)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        return _sequence(_decoder(arguments[0]), None if arguments[-1] is ... else len(arguments))
    if origin is Mapping:
        return _mapping(_decoder(arguments[1]))
    if is_dataclass(hint):
        return _record(hint)
    raise TypeError(f"{hint} has no JSON form")


def _whole(value: Any) -> int:
    if type(value) is int and -_LARGEST <= value <= _LARGEST:
        return value
    if type(value) is float and value.is_integer() and abs(value) <= _LARGEST:
        return int(value)
    raise _wrong(value, "a whole number of at most 20 digits")


def _number(value: Any) -> float:
    if type(value) in (float, int) and -_LARGEST <= value <= _LARGEST:
        return float(value)
    raise _wrong(value, "a finite number of at most 20 digits")


def _exactly(kind: type, expected: str) -> Convert:
    def convert(value: Any) -> Any:
        if type(value) is kind:
            return value
        raise _wrong(value, expected)

    return convert


_SCALARS: dict[type, Convert] = {
    int: _whole,
    float: _number,
    str: _exactly(str, "text"),
    bool: _exactly(bool, "true or false"),
}


def _choice(choices: tuple[str, ...]) -> Convert:
    def convert(value: Any) -> Any:
        if value in choices:
            return value
        raise _wrong(value, f"one of {', '.join(choices)} (did a newer train-exporter write it?)")

    return convert


def _sequence(item: Convert, length: int | None) -> Convert:
    def convert(values: Any) -> tuple[Any, ...]:
        if type(values) is not list or length not in (None, len(values)):
            raise _wrong(values, "a list" if length is None else f"a list of {length}")
        items: list[Any] = []
        try:
            items.extend(map(item, values))
        except FormatError as error:
            raise error.within(f"[{len(items)}]") from None
        return tuple(items)

    return convert


def _mapping(item: Convert) -> Convert:
    def convert(values: Any) -> dict[str, Any]:
        if type(values) is not dict:
            raise _wrong(values, "an object")
        try:
            return {key: item(value) for key, value in values.items()}
        except FormatError as error:
            raise error.within(".*") from None

    return convert


def _record(kind: Any) -> Convert:
    hints = get_type_hints(kind)
    converters = {f.metadata.get("stored_as", f.name): (f.name, _decoder(hints[f.name])) for f in fields(kind)}
    required = [f.name for f in fields(kind) if f.default is MISSING and f.default_factory is MISSING]
    check = _CHECKS.get(kind)

    def convert(values: Any) -> Any:
        if type(values) is not dict:
            raise _wrong(values, "an object")
        known = {}
        try:
            for name, value in values.items():
                if name in converters:
                    known[converters[name][0]] = converters[name][1](value)
            for name in required:
                if name not in known:
                    raise FormatError("is missing")
        except FormatError as error:
            raise error.within(f".{name}") from None
        record = kind(**known)
        if check and (problem := check(record)):
            raise FormatError(problem)
        return record

    return convert


def _check_group(group: Group) -> str | None:
    sound = all(0 <= start <= stop <= MOST_RANKS and step > 0 for start, stop, step in group.members)
    if not sound or sum(len(range(*run)) for run in group.members) > MOST_RANKS:
        return "has members that are not ranges of ranks"
    return None


def _check_rank(rank: Rank) -> str | None:
    return None if 0 <= rank.rank < MOST_RANKS else f"has the impossible rank {rank.rank}"


def _check_histogram(histogram: Histogram) -> str | None:
    return "has a negative count" if min(histogram.counts, default=0) < 0 else None


def _check_snapshot(snapshot: Snapshot) -> str | None:
    return None if 0 <= snapshot.world_size <= MOST_RANKS else f"has the impossible world_size {snapshot.world_size}"


_CHECKS: dict[type, Callable[[Any], str | None]] = {
    Group: _check_group,
    Rank: _check_rank,
    Histogram: _check_histogram,
    Snapshot: _check_snapshot,
}
