"""Puts an exception on the board, and says whether it only follows from the loss of a peer."""

import re
from time import monotonic
from traceback import walk_tb

from train_exporter.board import layout
from train_exporter.rank.frames import MOST_FRAMES, describe_frame
from train_exporter.rank.recorder import Recorder

# Gloo raises plain RuntimeErrors, so only their text tells a lost peer from the rank's own mistake.
_PEER_ERROR_TEXTS = (
    "connection closed by peer",
    "connection reset by peer",
    "gloo/transport",
    "timed out waiting",
    "failed to pass monitoredbarrier",
    "remote process exited",
    "ncclremoteerror",
    "collective operation timeout",
    "nccl communicator was aborted",
    "is setting up nccl communicator",
)
_PEER_ERROR_TYPES = ("DistNetworkError", "DistStoreError")
_FILE_STORE_TIMEOUTS = ("Wait timeout", "Timeout waiting for key")  # too common to look for inside a text
_RELAYED_FRAME = re.compile(r'File "([^"\n]{1,300})", line (\d{1,9}), in (\S{1,100})')
MOST_CHARACTERS_READ = 65536  # of an exception's text, which may quote a whole batch, while the rank's exit waits


def record_exception(recorder: Recorder, error: BaseException, caught: bool = False) -> None:
    """Records its type, text and frames, but no variables. `caught` means that the script may yet survive it."""
    if isinstance(error, SystemExit):
        # torch.multiprocessing turns a rank's exception into exit status 1.
        if error.code in (0, None) or error.__context__ is None:
            return
        error = error.__context__
    frames = [describe_frame(frame, line) for frame, line in walk_tb(error.__traceback__)][::-1]
    publish_failure(recorder, error, frames, caught)


def publish_failure(recorder: Recorder, error: BaseException, frames: list[tuple[str, str, int]], caught: bool) -> None:
    if recorder.failure_id != id(error):
        recorder.failure_id, recorder.failure_at = id(error), monotonic()
        recorder.slots[layout.FAILED_UNTOLD_AT] = 0.0 if recorder.slots[layout.SIGNALLED_AT] else recorder.failure_at
    try:
        message = _ends(str(error))
    except Exception:
        message = ""
    # A loader worker's exception is raised again in the rank, with the worker's traceback as its text.
    relayed = _RELAYED_FRAME.findall(message.partition("Original Traceback")[2])
    frames = ([(function, file, int(line)) for file, line, function in reversed(relayed)] + frames)[:MOST_FRAMES]
    failure = {
        "at": recorder.failure_at,
        "caught": caught,
        "type": type(error).__name__[:100],
        "message": message if len(message) <= 1500 else f"{message[:500]} ... {message[-1000:]}",
        "frames": frames,
        "from_peer": _is_from_peer(error),
        "interrupted": isinstance(error, KeyboardInterrupt),
    }
    while not recorder.board.write(layout.FAILURE, failure):
        failure["frames"] = frames = frames[: len(frames) // 2]


def _ends(text: str) -> str:
    half = MOST_CHARACTERS_READ // 2
    return text if len(text) <= MOST_CHARACTERS_READ else f"{text[:half]}\n{text[-half:]}"


def _is_from_peer(error: BaseException | None) -> bool:
    for _ in range(8):  # frameworks wrap errors, and a chain may loop
        if error is None:
            break
        if type(error).__name__ in _PEER_ERROR_TYPES:
            return True
        if isinstance(error, RuntimeError) and error.args and isinstance(error.args[0], str):
            text = _ends(error.args[0])
            # A loader worker's own network error comes back with its traceback in the text.
            own = "DataLoader worker" in text
            if text.startswith(_FILE_STORE_TIMEOUTS):
                return True
            if not own and any(mark in text.lower() for mark in _PEER_ERROR_TEXTS):
                return True
        error = error.__cause__
    return False
