"""A replica's KV cache as one store, although each of its ranks holds only some heads. So the wire
says nothing of either side's layout."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.shared.kv.store import KVStore, by_shape, empty_buffer, token_bytes
from baton.shared.ops.interface import CacheSpec
from baton.shared.parallel.channel import Channel
from baton.shared.parallel.followers import Leader
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.parallel.layout import ParallelLayout, RankInfo

Heads = tuple[range, ...]  # of each shape of cache


class _Access(Struct, array_like=True):
    slots: list[int]
    data: bytearray | None  # to write, or None to read


def serve_shard(store: KVStore, leader: Leader) -> None:
    """A follower's side."""
    with contextlib.suppress(RankLostError), leader.heartbeat.guard():
        while True:
            leader.kv.send(_carry_out(leader.kv.receive(_Access), store))


def _carry_out(access: _Access, store: KVStore) -> memoryview:
    if access.data is None:
        return store.read(access.slots)
    store.write(access.slots, memoryview(access.data))
    return memoryview(b"")


class ShardedStore:
    """The leader's side. Calls block, and only one may run at a time."""

    def __init__(
        self,
        own: KVStore,
        whole: Sequence[CacheSpec],
        layout: ParallelLayout,
        channels: Mapping[int, Channel],
    ) -> None:
        self._own = own
        self._groups = by_shape(whole)
        self._token_bytes = token_bytes(whole, own.dtype)
        self._channels = channels
        self._tp = layout.tp
        groups = (RankInfo(layout, index).tp_group for index in range(layout.tp))
        self._heads: list[Heads] = [
            tuple(t.kv_heads(g[0].heads) for g in self._groups) for t in groups
        ]

    def read(self, replica: int, slots: list[int]) -> memoryview:
        """Heads that several ranks hold, like MLA's latent, are read from the first alone."""
        indices = [self._heads.index(heads) for heads in dict.fromkeys(self._heads)]
        shards = self._ask(replica, {index: _Access(slots, None) for index in indices})
        if len(indices) == 1:
            return shards[0]
        data = empty_buffer(len(slots) * self._token_bytes)
        for index, shard in shards.items():
            for in_whole, in_shard in self._pairs(data, shard, index):
                in_whole[:] = in_shard
        return data

    def write(self, replica: int, slots: list[int], data: memoryview) -> None:
        accesses = {}
        for index in range(self._tp):
            shard = bytearray(len(slots) * self._own.token_bytes)
            for in_whole, in_shard in self._pairs(data, memoryview(shard), index):
                in_shard[:] = in_whole
            accesses[index] = _Access(slots, shard)
        self._ask(replica, accesses)

    def _ask(self, replica: int, accesses: Mapping[int, _Access]) -> dict[int, memoryview]:
        channels = {index: self._channels.get(replica * self._tp + index) for index in accesses}
        for index, channel in channels.items():
            if channel:
                channel.send(accesses[index])
        return {
            index: memoryview(channel.receive(bytearray))
            if channel
            else _carry_out(accesses[index], self._own)
            for index, channel in channels.items()
        }

    def _pairs(
        self, whole: memoryview, shard: memoryview, index: int
    ) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """For each shape, a rank's heads as they lie in the whole and in its own bytes."""
        tokens, size = len(shard) // self._own.token_bytes, self._own.dtype.itemsize
        rest, own_rest = np.frombuffer(whole, np.uint8), np.frombuffer(shard, np.uint8)
        for (spec, *others), heads in zip(self._groups, self._heads[index], strict=True):
            count = tokens * (1 + len(others))
            rows, rest = np.split(rest, [count * spec.heads * spec.width * size])
            own, own_rest = np.split(own_rest, [count * len(heads) * spec.width * size])
            yield (
                rows.reshape(count, spec.heads, -1)[:, heads.start : heads.stop],
                own.reshape(count, len(heads), -1),
            )
