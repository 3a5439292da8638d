"""The messages of a KV transfer from prefill to decode, as in docs/formats.md. Loads no torch."""

from collections.abc import Sequence
from typing import Annotated

import msgpack
import msgspec
import xxhash
from msgspec import Meta, Struct

VERSION = 2
CHUNK_BYTES = 8 << 20  # Small enough that one transfer's copy barely holds up another's.
MAX_HEADER_BYTES = 4096
MAX_SCORES = 2048  # in one message

Bytes = bytes | bytearray | memoryview
Position = Annotated[int, Meta(ge=0)]


class WireError(Exception):
    """A message is damaged or malformed."""


class Fingerprint(Struct, frozen=True):
    """What two workers must have in common to share a KV cache."""

    weights: str
    precision: str
    cache_format: str
    wire_version: int = VERSION

    def differences(self, other: "Fingerprint") -> list[str]:
        """Describes each field that differs, for an error message."""
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return [
            f"{name.replace('_', ' ')} ({value} against {theirs[name]})"
            for name, value in ours.items()
            if value != theirs[name]
        ]


class Hello(Struct, frozen=True, tag=True):
    """Opens a transfer. Sent again, it keeps the lease alive."""

    lease: str
    fingerprint: Fingerprint
    prompt_hash: bytes


class Welcome(Struct, frozen=True, tag=True):
    """Prefill's answer to `Hello`."""

    lease_seconds: Annotated[float, Meta(gt=0)]
    kernels: str


class Await(Struct, frozen=True, tag=True):
    """Asks for a `Progress` once more than `beyond` tokens are ready, or else after `seconds`."""

    lease: str
    beyond: Position
    seconds: Annotated[float, Meta(ge=0, le=86400)]


class Progress(Struct, frozen=True, tag=True):
    """Says how many of the prompt's tokens are ready to be pulled."""

    ready: Position
    cached_tokens: Position  # prefill's own prefix-cache hits


class Pull(Struct, frozen=True, tag=True):
    """Asks for a `Chunk` with the tokens from `start` up to `end`."""

    lease: str
    start: Position
    end: Position


class PullState(Struct, frozen=True, tag=True):
    """Asks for a `Chunk` with some rows of the state: recurrent layers at the prompt's checkpoint,
    or else positions of the windowed layers."""

    lease: str
    start: Position
    end: Position


class Chunk(Struct, frozen=True, tag=True):
    """Answers a `Pull` or a `PullState`. Its payload has the rows from `start` up to `end`."""

    start: Position
    end: Position


class PullScores(Struct, frozen=True, tag=True):
    """Asks for the prompt logprobs of some positions, each with so many `alternatives`."""

    lease: str
    start: Position
    end: Position
    alternatives: Position


class Scores(Struct, frozen=True, tag=True):
    """Answers a `PullScores`. Its payload is a msgpack list of prompt logprobs."""


class Release(Struct, frozen=True, tag=True):
    """Ends a lease, so that prefill can free its blocks."""

    lease: str


class Refusal(Struct, frozen=True, tag=True):
    """Says why prefill cannot serve a message."""

    reason: str
    incompatible: bool = False


Message = (
    Hello
    | Welcome
    | Await
    | Progress
    | Pull
    | PullState
    | Chunk
    | PullScores
    | Scores
    | Release
    | Refusal
)


def chunk_tokens(token_bytes: int) -> int:
    """Returns the most tokens that one `Pull` may ask for. It is a multiple of 16 where possible,
    because whole pages are the quickest to copy."""
    tokens = max(1, CHUNK_BYTES // max(1, token_bytes))
    return tokens // 16 * 16 or tokens


def _checksum(header: Bytes, payload: Bytes) -> bytes:
    digest = xxhash.xxh3_128(header)
    digest.update(payload)
    return digest.digest()


def encode(message: Message, payload: Bytes = b"") -> list[Bytes]:
    """Returns a message's three frames: a checksum, the header and the payload."""
    header = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    return [_checksum(header, payload), header, payload]


def decode(frames: Sequence[Bytes]) -> tuple[Message, memoryview]:
    """Returns the message and the payload in `frames`, or raises `WireError`."""
    if len(frames) != 3 or len(frames[1]) > MAX_HEADER_BYTES:
        raise WireError("the message is not a checksum, a short header and a payload")
    checksum, header, payload = frames
    if _checksum(header, payload) != checksum:
        raise WireError("the checksum does not match")
    try:
        # msgpack allocates an array before it reads it, so arrays are refused. No message has any.
        fields = msgpack.unpackb(header, max_array_len=0, max_map_len=16)
        return msgspec.convert(fields, Message), memoryview(payload)
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise WireError(f"the header is malformed: {error!r}") from None
