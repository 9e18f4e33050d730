"""Remembers something about an object of the script's, without keeping that object alive."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar
from weakref import ref

Value = TypeVar("Value")


class WeakTable(Generic[Value]):
    """Unlike `WeakKeyDictionary`, this runs no code when a key dies, and clears out dead keys at the next `put`.

    A signal handler can run inside a weak reference's callback, and Python discards any exception from there.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[ref[Any], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def put(self, key: object, value: Value) -> None:
        for number, (reference, _) in list(self._entries.items()):
            if reference() is None:
                self._entries.pop(number, None)
        self._entries[id(key)] = ref(key), value

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)

    def __iter__(self) -> Iterator[Any]:
        return iter([key for reference, _ in list(self._entries.values()) if (key := reference()) is not None])
