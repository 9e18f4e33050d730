"""Asks the kernel for its table of TCP connections, as `ss -ti` does. See sock_diag(7).

A process's counters in /proc leave out what it moves with `send` and `recv`, and /proc/net/tcp has no byte counts.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _INFO = 4, 20, 0x301, 2
_CONNECTED_STATES = 0xFFF & ~(1 << 6 | 1 << 10)  # all but TIME_WAIT and LISTEN
_HEADER = struct.Struct("IHHII")  # nlmsghdr
_REQUEST = struct.Struct("BBBxI48x")  # inet_diag_req_v2
_SOCKET = struct.Struct("B5x2s16x16s28xI")  # of inet_diag_msg: the family, the remote port and address, and the inode
_BYTE_COUNTS = struct.Struct("120xQQ")  # of tcp_info: bytes acknowledged and received


class Connection(NamedTuple):
    remote: str  # HOST:PORT
    bytes: int


def connections() -> dict[str, Connection]:
    """By the text that a descriptor links to in /proc, "socket:[INODE]". Empty if the kernel does not tell."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):
            for message in _dump(family):
                _, port, address, inode = _SOCKET.unpack_from(message)
                host = socket.inet_ntop(family, address[: 4 if family == socket.AF_INET else 16])
                host = host.removeprefix("::ffff:")
                remote = f"{f'[{host}]' if ':' in host else host}:{int.from_bytes(port, 'big')}"
                found[f"socket:[{inode}]"] = Connection(remote, _bytes_moved(message[_SOCKET.size :]))
    return found


def _dump(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INFO - 1, _CONNECTED_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.2)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _BY_FAMILY:  # the end, or an error
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += _aligned(length)


def _bytes_moved(attributes: bytes) -> int:
    while len(attributes) >= 4:
        length, kind = struct.unpack_from("HH", attributes)
        if kind == _INFO and length >= 4 + _BYTE_COUNTS.size:
            return int(sum(_BYTE_COUNTS.unpack_from(attributes, 4)))
        attributes = attributes[_aligned(length) :]
    return 0


def _aligned(length: int) -> int:
    return max(length + 3 & ~3, 4)
