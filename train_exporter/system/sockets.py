"""How ranks, the watcher and `run` talk: JSON messages over abstract Unix sockets, between one user's processes."""

from __future__ import annotations

import array
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

RUN_VARIABLE = "_TRAIN_EXPORTER_RUN"  # the name on which `run` listens for ranks


def full_name(name: str) -> str:
    return f"train-exporter/{os.geteuid()}/{name}"


def _new() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.setblocking(False)
    return link


def listen(name: str) -> socket.socket:
    """Raises OSError if the name is taken, which is how one of several racing processes is elected."""
    listener = _new()
    try:
        listener.bind("\0" + full_name(name))
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: str) -> socket.socket:
    link = _new()
    try:
        link.connect("\0" + full_name(name))
        peer_pid(link)
    except OSError:
        link.close()
        raise
    return link


def accept(listener: socket.socket) -> socket.socket | None:
    """None if the caller has left or is another user."""
    try:
        link, _ = listener.accept()
    except OSError:
        return None
    try:
        peer_pid(link)
    except OSError:
        link.close()
        return None
    link.setblocking(False)
    return link


def peer_pid(link: socket.socket) -> int:
    pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        raise PermissionError(f"the socket's other end belongs to user {uid}")
    return int(pid)


def send(link: socket.socket, message: dict[str, Any], fds: Sequence[int] = ()) -> bool:
    """Never blocks, and never raises SIGPIPE."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    try:
        link.sendmsg([json.dumps(message).encode()], rights, socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def receive(link: socket.socket) -> tuple[dict[str, Any] | None, list[int]]:
    """The next message and its descriptors. The message is empty if none is waiting, and None once the link is dead."""
    try:
        data, fds, _, _ = socket.recv_fds(link, 65536, 4)
    except BlockingIOError:
        return {}, []
    except OSError:
        return None, []
    for fd in fds:
        os.set_inheritable(fd, False)
    try:
        message = json.loads(data)
    except ValueError:
        return None, fds
    return (message if isinstance(message, dict) else None), fds
