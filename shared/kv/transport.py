"""ZeroMQ sockets for KV transfers, with limits in place of ZeroMQ's unbounded defaults."""

import contextlib
import ctypes
import functools
import hashlib

import zmq
import zmq.asyncio
from zmq.utils import z85

from baton.shared.errors import SetupError
from baton.shared.kv import wire

QUEUE_LENGTH = 16  # messages, for each peer and direction
# ZeroMQ frees a queue's places half a queue at a time, so more than half would overflow it.
CHUNKS_IN_FLIGHT = QUEUE_LENGTH // 2 - 1
# A socket buffer this small stays in cache. A real network needs the larger, automatic size.
LOOPBACK_BUFFER = 256 << 10
CURVE_OVERHEAD = 64  # bytes in a frame, at most


@functools.cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # Each transfer has its own.
    return context


@functools.cache
def _keep_freed_chunks() -> None:
    """Tells glibc to keep the memory of freed chunks. It would otherwise return each one to the
    system and fault it in again for the next, which halves the rate. Only a receiver does this,
    because it also raises peak memory."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(mmap_threshold, 2 * wire.CHUNK_BYTES)
        ctypes.CDLL(None).mallopt(trim_threshold, (CHUNKS_IN_FLIGHT + 1) * wire.CHUNK_BYTES)


def _server_secret(key: bytes) -> bytes:
    """Derives the server's CURVE secret key from the shared key. The public key follows from it and
    so is secret too: without the shared key, a client cannot even finish the handshake."""
    return bytes(z85.encode(hashlib.sha256(key).digest()))


def _socket(kind: int, host: str, max_frame: int) -> zmq.asyncio.Socket:
    socket = _context().socket(kind)
    socket.setsockopt(zmq.IPV6, ":" in host)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, max_frame)
    socket.setsockopt(zmq.SNDHWM, QUEUE_LENGTH)
    socket.setsockopt(zmq.RCVHWM, QUEUE_LENGTH)
    if host.startswith("127.") or host == "::1":
        socket.sndbuf = socket.rcvbuf = LOOPBACK_BUFFER
    return socket


def _endpoint(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}"


def listen(host: str, port: int, key: bytes | None = None) -> tuple[zmq.asyncio.Socket, int]:
    """Returns prefill's ROUTER socket and its port. It receives no payloads, so frames are
    small."""
    socket = _socket(zmq.ROUTER, host, wire.MAX_HEADER_BYTES)
    socket.setsockopt(zmq.ROUTER_MANDATORY, True)
    if key:
        socket.curve_server, socket.curve_secretkey = True, _server_secret(key)
    try:
        socket.bind(_endpoint(host, port))
    except zmq.ZMQError as error:
        socket.close()
        raise SetupError(f"Cannot listen on kv_port {port}: {error}. Choose another.") from None
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def connect(host: str, port: int, token_bytes: int, key: bytes | None = None) -> zmq.asyncio.Socket:
    """Returns a DEALER socket for one transfer, which accepts frames as large as one chunk."""
    _keep_freed_chunks()
    socket = _socket(zmq.DEALER, host, max(wire.CHUNK_BYTES, token_bytes) + CURVE_OVERHEAD)
    if key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(_server_secret(key))
    try:
        socket.connect(_endpoint(host, port))
    except zmq.ZMQError:
        socket.close()
        raise
    return socket
