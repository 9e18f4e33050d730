"""Learns how a multiprocessing child ends, which neither `sys.excepthook` nor `atexit` hears of.

Every process of a job imports this at start-up, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from train_exporter.rank.patching import Patches


def report_how_children_end(module: Any, patches: Patches, report: Callable[[BaseException | None], object]) -> None:
    bootstrap = module.BaseProcess._bootstrap

    def _bootstrap(self: Any, *args: Any, **kwargs: Any) -> Any:
        from contextlib import suppress

        users_run = self.run

        def run() -> None:
            del self.run  # the child may pickle its own Process object
            try:
                users_run()
            except BaseException as error:
                from train_exporter.rank.wrapping import hide_our_frames

                report(error)
                hide_our_frames(error)
                raise
            report(None)

        if "run" not in vars(self):
            with suppress(AttributeError):
                self.run = run
        return bootstrap(self, *args, **kwargs)

    patches.replace(module.BaseProcess, "_bootstrap", _bootstrap)
