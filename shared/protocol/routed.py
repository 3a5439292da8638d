"""The HTTP calls that Baton's router makes to its workers. Clients never see them.

The router has no tokenizer, so it takes a request through up to three calls:

1. PREPARE, to a decode worker. It takes the client's body, and returns `Prepared`: the request as
   a `Task`, and how many of each prompt's tokens are missing from that worker's cache.
2. LEASES, to a prefill worker, for each prompt that misses many. It takes the task from
   `Task.for_prefill`, and returns a `Ticket` as a line of JSON. The ticket tells decode where to
   fetch the prompt's KV cache. The call then stays open, and closing it ends the lease.
3. GENERATE, to the same decode worker. It takes an `Assignment`, and returns the client's reply.
   A streamed reply comes in frames, which are described below.

When another decode worker takes a request over, LOOKUP replaces PREPARE. It takes the task, and
returns only the numbers of missing tokens.

The paths of PREPARE and GENERATE end with the client's route, as in /prepare/v1/completions.
`Task`, `Prepared` and `Assignment` travel as msgpack.
"""

import struct
from typing import TypeVar

import msgspec
from msgspec import Struct

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.limits import NonNegative, TokenId
from baton.shared.protocol.task import Task

T = TypeVar("T")

STATUS_HEADER = "X-Baton-Worker"
PREPARE, LOOKUP, LEASES, GENERATE = "/prepare", "/lookup", "/leases", "/generate"
MSGPACK = "application/msgpack"
MAX_CALL_BYTES = 64 << 20  # A task can be several times as large as the body that it came from.
OTHER_FINGERPRINT = 409  # the status with which a worker refuses a task that is not for it
CLOSED = 423  # the status with which it declines a lease while it is paused or changes its weights
KV_PARTS = "weights", "precision", "kernels"  # the parts of a fingerprint that decide a KV cache
TRANSFER_FAILURE = "X-Baton-Transfer-Failure"  # on decode's reply, if it had to do prefill's work
CACHED_TOKENS = "X-Baton-Cached-Tokens"  # on decode's stream for one prompt: its prefix-cache hits
NO_LEASE = "the lease has ended or never existed"  # the one such cause that is no worker's fault

# A streamed reply reaches the router as frames: a header, then bytes for the client. The header
# names the token that the bytes stand for, so that the router can resume the request elsewhere
# without understanding them. The last frame has the choice CLOSING and stands for no token. In the
# token's place it has the status of the error that ended the stream, or 0.
FRAMES = "application/x-baton-frames"
FRAME_HEADER = struct.Struct("<iII")  # choice, token, number of bytes
CLOSING = -1


def frame(data: bytes, choice: int = CLOSING, token: int = 0) -> bytes:
    """Returns `data` as a frame, by default as the last one of its stream."""
    return FRAME_HEADER.pack(choice, token, len(data)) + data


def transfer_failure(cause: str) -> dict[str, str]:
    """Returns the header with which decode tells the router why a KV transfer failed."""
    return {TRANSFER_FAILURE: ascii(cause[:300])[1:-1]}


def kv_half(fingerprint: str) -> str:
    """Returns the half of a fingerprint that covers KV_PARTS."""
    return fingerprint.rpartition("_")[0]


class Status(Struct, frozen=True):
    """A worker's description of itself. The router's health check asks for /v1/models, and finds
    this as JSON in the reply's STATUS_HEADER."""

    instance: str = ""  # new with every start or update, and empty for a server that is not Baton
    fingerprint: str = ""  # equal for workers that give the same answers
    parts: dict[str, str] = {}  # what the fingerprint was made from, by name
    produces: bool = True  # whether it can be a prefill worker
    consumes: bool = True  # whether it can fetch a KV cache from one
    draining: bool = False  # whether it refuses new requests, as some pauses make it do
    pid: int | None = None
    paused: bool = False


class Prepared(Struct, frozen=True):
    """A decode worker's answer to PREPARE."""

    task: Task
    uncached_tokens: list[int]  # for each prompt: how many this worker would have to compute


class Assignment(Struct, frozen=True):
    """Asks a decode worker to answer a task."""

    task: Task
    tickets: list[Ticket | None] = []  # for each prompt; empty if none is handed off
    sent: list[list[TokenId]] = []  # for each choice: the tokens that the client has had already
    cached_tokens: NonNegative | None = None  # the CACHED_TOKENS of the worker that sent them


def decode(data: bytes, kind: type[T]) -> T:
    """Decodes the msgpack of a call or of its reply, or raises a 400."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise ApiError(f"The body is not what a Baton router sends: {str(error)[:200]}") from None
