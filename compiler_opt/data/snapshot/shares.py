"""Divides a snapshot between readers, so that none touches more of it than it needs."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from compiler_opt.data.snapshot import manifest, records


def whole_shards(committed: manifest.Manifest, index: int, count: int) -> list[int]:
    """Reader `index`'s shards, when there is at least one for each reader."""
    loads = [(0, reader) for reader in range(count)]
    mine = []
    for shard in sorted(
        range(len(committed.shards)), key=lambda shard: -committed.shards[shard].size
    ):
        load, reader = loads[0]
        heapq.heapreplace(loads, (load + committed.shards[shard].size, reader))
        if reader == index:
            mine.append(shard)
    return sorted(mine)


def part_of_shards(committed: manifest.Manifest, index: int, count: int) -> Iterator[list[bytes]]:
    """Reader `index`'s elements, when shards are too few: a run of about 1/count of the bytes."""
    blocks = [block for block in committed.blocks() if block.elements]
    if not blocks:
        return
    counts = [block.elements for block in blocks]
    ends = np.cumsum(np.repeat([block.size / block.elements for block in blocks], counts))
    bounds = [0]
    for reader in range(1, count):
        even = int(np.searchsorted(ends, ends[-1] * reader / count * (1 + 1e-9), side="right"))
        # Every reader gets an element, for as long as they last.
        bounds.append(min(max(min(even, len(ends) - (count - reader)), bounds[-1] + 1), len(ends)))
    start, stop = [*bounds, len(ends)][index : index + 2]
    firsts = [0, *itertools.accumulate(counts)]
    mine = [i for i in range(len(blocks)) if max(firsts[i], start) < min(firsts[i + 1], stop)]
    if mine:
        elements = elements_of(committed, *(blocks[i] for i in mine))
        yield from itertools.islice(elements, start - firsts[mine[0]], stop - firsts[mine[0]])


def elements_of(committed: manifest.Manifest, *blocks: manifest.Block) -> Iterator[list[bytes]]:
    """Each element of the blocks, as the serialized TensorProto of each component."""
    # A shard is opened once, because at a URL each opening is a request.
    for shard, of_shard in itertools.groupby(blocks, lambda block: block.shard):
        for data in manifest.read_blocks(
            committed.check_size(shard), of_shard, committed.file_system
        ):
            tensors = records.unframe(records.decompress(data, committed.compression))
            while element := list(itertools.islice(tensors, len(committed.dtypes))):
                yield element
