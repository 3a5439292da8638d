"""ZeroMQ sockets for hand-offs, with none of ZeroMQ's unbounded defaults."""

import zmq
import zmq.asyncio

from baton.shared.errors import SetupError
from baton.shared.kv import wire

QUEUE_LENGTH = 16  # messages, for each peer and direction


def _socket(kind: int, host: str, max_frame: int) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.setsockopt(zmq.IPV6, ":" in host)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, max_frame)
    socket.setsockopt(zmq.SNDHWM, QUEUE_LENGTH)
    socket.setsockopt(zmq.RCVHWM, QUEUE_LENGTH)
    return socket


def _endpoint(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}"


def listen(host: str, port: int) -> tuple[zmq.asyncio.Socket, int]:
    """A ROUTER and its port. It receives no payloads, so its frames are small."""
    socket = _socket(zmq.ROUTER, host, wire.MAX_HEADER_BYTES)
    socket.setsockopt(zmq.ROUTER_MANDATORY, True)
    try:
        socket.bind(_endpoint(host, port))
    except zmq.ZMQError as error:
        socket.close()
        raise SetupError(f"Cannot listen on kv_port {port}: {error}. Choose another.") from None
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def connect(host: str, port: int, token_bytes: int) -> zmq.asyncio.Socket:
    socket = _socket(zmq.DEALER, host, max(wire.CHUNK_BYTES, token_bytes))
    try:
        socket.connect(_endpoint(host, port))
    except zmq.ZMQError:
        socket.close()
        raise
    return socket
