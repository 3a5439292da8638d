"""Presents a replica's KV cache as one store, although each of its ranks holds only some heads. A
transfer therefore need not know either worker's parallel layout."""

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

Heads = tuple[range, ...]  # a rank's heads, for each shape of cache


class _Access(Struct, array_like=True):
    """The leader's request to read or write a follower's shard."""

    store: int  # its index among the rank's
    slots: list[int]
    data: bytearray | None  # to write, or None to read


def serve_shard(stores: Sequence[KVStore], leader: Leader) -> None:
    """Answers the leader's reads and writes on a follower, until the leader goes."""
    with contextlib.suppress(RankLostError), leader.heartbeat.guard():
        while True:
            access = leader.kv.receive(_Access)
            leader.kv.send(_apply(access, stores[access.store]))


def _apply(access: _Access, store: KVStore) -> memoryview:
    if access.data is None:
        return store.read(access.slots)
    store.write(access.slots, memoryview(access.data))
    return memoryview(b"")


class ShardedStore:
    """Gathers and scatters KV heads on the leader. Calls block, and only one may run at a time."""

    def __init__(
        self,
        local: KVStore,
        number: int,
        whole: Sequence[CacheSpec],
        layout: ParallelLayout,
        channels: Mapping[int, Channel],
    ) -> None:
        """`local` is the leader's store, and has this `number` among every rank's stores."""
        self._local, self._number = local, number
        self._groups = by_shape(whole)
        self._token_bytes = token_bytes(whole, local.dtype)
        self._channels = channels
        self._tp = layout.tp
        groups = (RankInfo(layout, index).tp_group for index in range(layout.tp))
        self._heads: list[Heads] = [
            tuple(t.kv_heads(g[0].heads) for g in self._groups) for t in groups
        ]

    def read(self, replica: int, slots: list[int]) -> memoryview:
        """Returns all heads of `slots`. A head that several ranks hold, like MLA's latent, is read
        from the first of them alone."""
        indices = [self._heads.index(heads) for heads in dict.fromkeys(self._heads)]
        shards = self._ask(
            replica, {index: _Access(self._number, slots, None) for index in indices}
        )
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
            shard = bytearray(len(slots) * self._local.token_bytes)
            for in_whole, in_shard in self._pairs(data, memoryview(shard), index):
                in_shard[:] = in_whole
            accesses[index] = _Access(self._number, slots, shard)
        self._ask(replica, accesses)

    def _ask(self, replica: int, accesses: Mapping[int, _Access]) -> dict[int, memoryview]:
        """Sends each rank of a replica its access, by index in the replica, and returns the
        replies."""
        channels = {index: self._channels.get(replica * self._tp + index) for index in accesses}
        for index, channel in channels.items():
            if channel:
                channel.send(accesses[index])
        return {
            index: memoryview(channel.receive(bytearray))
            if channel
            else _apply(accesses[index], self._local)
            for index, channel in channels.items()
        }

    def _pairs(
        self, whole: memoryview, shard: memoryview, index: int
    ) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """For each shape of cache, yields two views of one rank's heads: in `whole`, and in
        `shard`."""
        tokens, dtype = len(shard) // self._local.token_bytes, self._local.dtype
        rest, local_rest = np.frombuffer(whole, np.uint8), np.frombuffer(shard, np.uint8)
        for (spec, *others), heads in zip(self._groups, self._heads[index], strict=True):
            count, size = tokens * (1 + len(others)), spec.stored_width(dtype) * dtype.itemsize
            rows, rest = np.split(rest, [count * spec.heads * size])
            local, local_rest = np.split(local_rest, [count * len(heads) * size])
            yield (
                rows.reshape(count, spec.heads, -1)[:, heads.start : heads.stop],
                local.reshape(count, len(heads), -1),
            )
