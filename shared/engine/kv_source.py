"""Where a prompt's KV cache can come from, other than computing it. A prefill worker is one."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from baton.shared.kv.pool import BlockTable
from baton.shared.protocol.sampling import TokenLogprobs


class KVUnavailableError(Exception):
    """The source has failed. What it did not deliver is computed instead."""


class Loaded(NamedTuple):
    """One more stretch of a prompt is in its blocks."""

    end: int  # the position up to which the blocks are filled now
    logprobs: list[TokenLogprobs]  # of this stretch, if they were asked for
    cached_tokens: int  # the source's own prefix-cache hits
    seconds: float  # spent on moving the stretch, not on waiting for it


class KVSource(Protocol):
    async def keep_until(self, admitted: asyncio.Event) -> None:
        """Keeps the KV cache available while a sequence waits for blocks to put it in."""

    def load(
        self, table: BlockTable, start: int, end: int, prompt_logprobs: int | None
    ) -> AsyncIterator[Loaded]:
        """Fills the positions from `start` up to `end`, in order."""
