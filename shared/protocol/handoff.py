"""The `kv_transfer_params` field, with which a proxy arranges a hand-off as it does for vLLM."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.shared.protocol.body import Body, convert

FIELD = "kv_transfer_params"

LeaseId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class RemoteDecode(Struct, frozen=True):
    """Asks a worker to compute the prompt and to hold its KV cache for another worker."""

    do_remote_decode: bool = True


class Ticket(Struct, frozen=True):
    """Tells decode where to collect a prompt's KV cache. Proxies pass it on without reading it."""

    remote_host: Annotated[str, Meta(pattern=r"\A[\w.:%-]{1,255}\Z")]
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    lease: LeaseId
    do_remote_prefill: bool = True
    do_remote_decode: bool = False
    more_leases: tuple[LeaseId, ...] = ()  # for the further prompts of a batch

    @classmethod
    def joined(cls, tickets: Sequence["Ticket"]) -> "Ticket":
        """One ticket for all the prompts of a batch, since a reply has room for only one."""
        first, *others = tickets
        return replace(first, more_leases=tuple(other.lease for other in others))

    def for_each_prompt(self) -> list["Ticket"]:
        leases = self.lease, *self.more_leases
        return [Ticket(self.remote_host, self.remote_port, lease) for lease in leases]


def parse_handoff(body: Body) -> RemoteDecode | Ticket | None:
    params = convert(body.get(FIELD, {}), dict[str, Any], FIELD)
    if params.get("do_remote_decode"):
        return convert(params, RemoteDecode, FIELD)
    if params.get("do_remote_prefill"):
        return convert(params, Ticket, FIELD)
    return None
