"""Runs our bookkeeping around a call of torch's, so that no mistake in it can change what the caller gets."""

from collections.abc import Callable
from typing import Any

from train_exporter.rank.context import Context
from train_exporter.rank.wrapping import hide_our_frames


class Call:
    """The caller's call. Calling this object makes it, and remembers how it ended."""

    made, result = False, None
    error: BaseException | None = None

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self.args, self.kwargs = function, args, kwargs

    def __call__(self) -> Any:
        self.made = True
        try:
            self.result = self._function(*self.args, **self.kwargs)
        except BaseException as error:
            self.error = error
            raise
        return self.result


def guarded(context: Context, original: Any, observe: Callable[[Context, Call], object]) -> Callable[..., Any]:
    """Returns a wrapper that calls `original` exactly once, even if `observe` fails or does not make the call."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs)
        try:
            try:
                observe(context, call)
            except Exception as error:
                if error is call.error:
                    raise
                context.failed("collectives", error)
            if call.error is not None:
                raise call.error
            return call.result if call.made else original(*args, **kwargs)
        except BaseException as error:
            call.error = None  # the error's traceback can lead back to `call`, and a cycle would keep tensors alive
            hide_our_frames(error)
            raise

    return wrapper
