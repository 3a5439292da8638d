"""Typed msgpack messages between a worker's leader and one follower.

They use plain TCP, because ZeroMQ hides what matters most here: that the other end has gone.
"""

import contextlib
import socket
import struct
from typing import TypeVar

import msgspec

T = TypeVar("T")
_LENGTH = struct.Struct("<Q")


class Channel:
    """One TCP connection that carries messages, each prefixed with its length. Calls block."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.connection = connection

    def send(self, message: object) -> None:
        data = bytearray(_LENGTH.size)
        msgspec.msgpack.Encoder().encode_into(message, data, _LENGTH.size)
        _LENGTH.pack_into(data, 0, len(data) - _LENGTH.size)
        self.connection.sendall(data)

    def receive(self, kind: type[T], limit: int = 1 << 32) -> T:
        """Waits for the next message and decodes it as `kind`. `limit` is its most bytes."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > limit:
            raise ConnectionError(f"a message of {length} bytes is too long")
        return msgspec.msgpack.decode(self._read(length), type=kind)

    def shutdown(self) -> None:
        """Ends the connection, which wakes any thread that is sending or receiving."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shutdown()
        self.connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            if not (count := self.connection.recv_into(missing)):
                raise ConnectionError("the other end has closed the connection")
            missing = missing[count:]
        return data
