"""What Baton's router and its workers say to each other, beyond what an outside proxy does."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.shared.protocol.body import convert
from baton.shared.protocol.handoff import FIELD
from baton.shared.protocol.requests import MAX_SAMPLES, TokenId

STATUS_HEADER = "X-Baton-Worker"
PREPARE = "/prepare"  # before a generation route
LEASES = "/leases"
KEY = "routed"  # within kv_transfer_params

# In a routed stream, a mark precedes each token's event and the closing ones. JSON has no raw
# newline, so no text can pass for one.
END_MARK = b"id: end\n"
TOKEN_MARK = re.compile(rb"id: (\d+) (\d+)\n")


def token_mark(sample: int, token: int) -> bytes:
    return b"id: %d %d\n" % (sample, token)


class Status(Struct, frozen=True):
    """A worker's header on /v1/models, which the router probes."""

    instance: str = ""  # new with every start
    fingerprint: str = ""  # equal where answers are
    produces: bool = True
    consumes: bool = True
    draining: bool = False
    pid: int | None = None


class Pinned(Struct, frozen=True):
    """All that a worker would otherwise decide anew. A chat template may print the date."""

    prompt: list[TokenId]
    seed: int
    id: Annotated[str, Meta(max_length=64)]
    created: int


class Prepared(Struct, frozen=True):
    pinned: Pinned
    cached_tokens: int


class Routed(Struct, frozen=True):
    pinned: Pinned
    # The tokens of each sample that the client has had already.
    sent: Annotated[list[list[TokenId]], Meta(max_length=MAX_SAMPLES)] = []


class LeaseOrder(Struct, frozen=True):
    """Asks for a ticket now, and for the prompt's KV cache once decode calls for it."""

    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    cache_salt: str = ""


def parse_routed(params: dict[str, Any] | None) -> Routed | None:
    return convert(params[KEY], Routed, f"{FIELD}.{KEY}") if params and KEY in params else None
