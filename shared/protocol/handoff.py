"""`kv_transfer_params`: what a proxy tells prefill, and what prefill tells decode."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.shared.protocol.body import convert

FIELD = "kv_transfer_params"

LeaseId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class PrefillOrder(Struct, frozen=True):
    """Asks a worker to compute the prompt and to hold its KV cache. Only our router sets more
    than the first field."""

    do_remote_decode: bool = True
    lease: LeaseId | None = None  # Chosen by the caller, which can then always end it.
    decoder_max_model_len: int | None = None  # So that a hopeless request is refused at once.


class Ticket(Struct, frozen=True):
    """Where to collect a prompt's KV cache. Opaque to proxies."""

    remote_host: Annotated[str, Meta(pattern=r"\A[\w.:%-]{1,255}\Z")]
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    lease: LeaseId
    cached_tokens: Annotated[int, Meta(ge=0)] = 0
    do_remote_prefill: bool = True
    do_remote_decode: bool = False


def parse_handoff(params: dict[str, Any] | None) -> PrefillOrder | Ticket | None:
    if params and params.get("do_remote_decode"):
        return convert(params, PrefillOrder, FIELD)
    if params and params.get("do_remote_prefill"):
        return convert(params, Ticket, FIELD)
    return None
