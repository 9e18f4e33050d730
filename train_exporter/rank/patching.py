"""Reversible changes to other modules. Every process of a job imports this at start-up, so it imports nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Patches:
    """Keeps the undo of each change. For `after_import` it is also a `sys.meta_path` finder that defers to the rest."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._awaited: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self._awaited.clear()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        while self._undo:
            self._undo.pop()()

    def replace(self, owner: Any, name: str, new: object) -> None:
        """If another tool wraps `new` in turn, `undo` cannot remove it, so it must pass calls on once we are off."""
        missing = object()
        old = vars(owner).get(name, missing)
        setattr(owner, name, new)

        def restore() -> None:
            if vars(owner).get(name) is new and old is missing:
                delattr(owner, name)
            elif vars(owner).get(name) is new:
                setattr(owner, name, old)

        self.on_undo(restore)

    def replace_everywhere(self, module: Any, name: str, new: object) -> None:
        """Replaces a function in its module, and in every module that has run `from module import name`."""
        old = getattr(module, name)
        _rebind(name, old, new)
        self.on_undo(lambda: _rebind(name, new, old))

    def after_import(self, name: str, action: Callable[[Any], object]) -> None:
        if name in sys.modules:
            _run(action, sys.modules[name])
            return
        self._awaited.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]  # a new list, since an import may be walking the old one

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._awaited or name in self._finding:
            return None
        self._finding.add(name)  # another tool's finder may defer to us in turn, which would never end
        try:
            finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, lambda module: self._imported(name, module))  # type: ignore[assignment]
        return spec

    def _imported(self, name: str, module: Any) -> None:
        for action in self._awaited.pop(name, ()):
            _run(action, module)


class _NotifyingLoader:
    def __init__(self, loader: Any, notify: Callable[[Any], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._loader.exec_module(module)
            self._notify(module)
        except BaseException as error:
            from train_exporter.rank.wrapping import hide_our_frames

            hide_our_frames(error)
            raise


def _run(action: Callable[[Any], object], module: Any) -> None:
    try:
        action(module)
    except Exception as error:
        from train_exporter.rank.signals import raised_by_handler
        from train_exporter.system.terminal import warn

        if raised_by_handler(error):
            raise
        warn(f"cannot watch {module.__name__} ({type(error).__name__}: {error}); training is not affected")


def _rebind(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        try:
            namespace = object.__getattribute__(module, "__dict__")  # getattr would wake lazy modules
        except AttributeError:
            continue
        if type(namespace) is dict and namespace.get(name) is old:
            namespace[name] = new
