"""Converts between whole KV blocks and their tensor-parallel shards, which each hold some of the KV heads."""

from collections.abc import Iterator, Sequence

import numpy as np

from baton_kernels import sharding
from baton_kernels.cache import Bytes, CacheShape


class KVShards:
    def __init__(self, whole: CacheShape, ranks: int) -> None:
        self._whole = whole
        self._shapes = [sharding.cache_shape(whole, rank, ranks) for rank in range(ranks)]
        self.max_bytes = max(shape.block_bytes for shape in self._shapes)  # every shard is padded to this

    def _slices(self, rank: int, table: int) -> Iterator[tuple[slice, slice, slice]]:
        """For each layer of a table, yield its blocks, and this rank's bytes in a block and in its shard."""
        shape, columns = self._shapes[rank], self._whole.tables[table].columns
        if self._whole.tables[table].is_state:  # recurrent state is replicated on every rank
            yield slice(None), slice(shape.block_bytes), slice(shape.block_bytes)
        for place, layer in self._whole.layers.items():
            if layer.table == table:
                shard, heads = shape.layers[place], sharding.kv_heads(layer.heads, len(self._shapes))[rank]
                start, stop = (layer.offset + head * layer.head_bytes for head in (heads.start, heads.stop))
                yield slice(layer.column, None, columns), slice(start, stop), slice(shard.offset, shard.end)

    def join(self, parts: Sequence[Bytes], table: int) -> Bytes:
        whole = np.zeros((len(parts[0]), self._whole.block_bytes), np.uint8)
        for rank, part in enumerate(parts):
            for blocks, in_whole, in_shard in self._slices(rank, table):
                whole[blocks, in_whole] = part[blocks, in_shard]
        return whole

    def split(self, whole: Bytes, table: int) -> list[Bytes]:
        parts = [np.zeros((len(whole), self.max_bytes), np.uint8) for _ in self._shapes]
        for rank, part in enumerate(parts):
            for blocks, in_whole, in_shard in self._slices(rank, table):
                part[blocks, in_shard] = whole[blocks, in_whole]
        return parts
