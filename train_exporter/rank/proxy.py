"""An object that stands in for an iterable of the script's, and differs from it only in how it is iterated."""

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from train_exporter.rank.torch_compat import dynamo_tracer
from train_exporter.rank.wrapping import hide_our_frames

_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
# Python looks these up on an object's type, so `__getattribute__` alone would not pass them on.
_SPECIAL = [
    f"__{name}__"
    for name in (
        "len length_hint getitem setitem delitem contains reversed enter exit aenter aexit aiter anext await call "
        "repr str format bytes bool hash eq ne lt le gt ge int float index neg pos abs invert dir sizeof fspath "
        f"{_OPERATORS} r{_OPERATORS.replace(' ', ' r')} i{_OPERATORS.replace(' ', ' i')}"
    ).split()
]
# `copy.copy` finds `__copy__` on the type. `itertools.tee` asks the object, and must hear whether the target has one.
_OWN = frozenset(("__iter__", "__next__", "__reduce_ex__", "__reduce__", "__deepcopy__"))


class _Proxy:
    """`isinstance` accepts it as its target's class, since that asks for `__class__`, which is passed on too."""

    __slots__ = ("__weakref__", "parts")

    def __getattribute__(self, name: str) -> Any:
        # Dynamo would believe `__class__`, and call the C methods of `list` or `dict` on the proxy.
        if name in _OWN or (name == "__class__" and dynamo_tracer() is not None):
            return object.__getattribute__(self, name)
        try:
            return getattr(_parts(self)[0], name)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __setattr__(self, name: str, value: object) -> None:
        try:
            setattr(_parts(self)[0], name, value)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __delattr__(self, name: str) -> None:
        delattr(_parts(self)[0], name)

    def __iter__(self) -> Any:
        target, advance, remake = _parts(self)
        try:
            iterator = iter(target)
        except BaseException as error:
            hide_our_frames(error)
            raise
        return self if iterator is target else proxy_for(iterator, advance, remake)

    def __reduce__(self) -> tuple[Any, ...]:
        target, _, remake = _parts(self)
        return remake, (target,)

    def __copy__(self) -> Any:
        target, _, remake = _parts(self)
        return remake(copy.copy(target))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target, _, remake = _parts(self)
        return remake(copy.deepcopy(target, memo))


def proxy_for(target: Any, advance: Callable[[Iterator[Any]], Any], remake: Callable[[Any], Any]) -> Any:
    """`advance` takes the place of `next`. `remake` is a picklable function that makes a proxy for a copy."""
    kind: Any = type(target)
    proxy = object.__new__(_proxy_class(kind))
    object.__setattr__(proxy, "parts", (target, advance, remake))
    return proxy


def _parts(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "parts")


def _next(proxy: Any) -> Any:
    target, advance, _ = _parts(proxy)
    try:
        return advance(target)
    except BaseException as error:
        hide_our_frames(error)
        raise


def _passed_on(name: str, member: Any) -> Callable[..., Any]:
    def method(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = _parts(proxy)[0]
        operands = [_parts(arg)[0] if issubclass(type(arg), _Proxy) else arg for arg in args]
        try:
            # `getattr(target, name)` would be wrong for a target that is itself a class, such as an Enum.
            bound = member.__get__(target, type(target)) if hasattr(member, "__get__") else member
            result = bound(*operands, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise
        # What `with` binds is most often the object itself, and is then iterated.
        return proxy if result is target and name in ("__enter__", "__aenter__", "__iadd__") else result

    return method


@lru_cache(maxsize=64)
def _proxy_class(kind: type) -> Any:
    """The class has only the special methods of `kind`, since code tests for them, as in `isinstance(x, Sized)`."""
    defined = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    members: dict[str, Any] = {
        name: None if defined[name] is None else _passed_on(name, defined[name]) for name in _SPECIAL if name in defined
    }
    if "__next__" in defined:
        members["__next__"] = _next
    # Lightning rebuilds a loader as `type(loader)(...)`.
    members["__new__"] = lambda _, /, *args, **kwargs: kind(*args, **kwargs)
    return type(kind.__name__, (_Proxy,), {**members, "__slots__": ()})
