"""Reads a committed snapshot as a `tf.data.Dataset`."""

from __future__ import annotations

import os
import random
from typing import Any

from compiler_opt import errors
from compiler_opt.data.snapshot import manifest, meters, options, remote, runs, shares, specs
from compiler_opt.data.tf_import import tf

_SHARD_FORMAT = 2  # Of Dataset.save's files.
_SHUFFLE_BUFFER = 256


def lease(path: str, chosen: options.Snapshot) -> manifest.Manifest:
    """`runs.lease` for a path as the user gave it, which may be a URL."""
    path = chosen.reader_path(path)
    return runs.lease(path, remote.file_system_of(path))


def stored_spec(committed: manifest.Manifest) -> Any:
    """The spec of a snapshot's elements."""
    return specs.decode(bytes.fromhex(committed.element_spec))


def check_spec(committed: manifest.Manifest, expected: Any) -> None:
    if not specs.is_compatible(spec := stored_spec(committed), expected):
        raise errors.SnapshotError(f"{committed.path} holds {spec}, but {expected} was expected.")


def read(path: str, expected: Any, share: tuple[int, int], chosen: options.Snapshot) -> Any:
    """`snapshot.read`, for a caller that has its options already."""
    index, count = share
    if not 0 <= index < count:
        raise errors.SnapshotError(f"share is {share}, and must be (i, n) with 0 <= i < n.")
    committed = lease(path, chosen)
    if expected is not None:
        check_spec(committed, expected)
    spec = stored_spec(committed)
    flat = specs.flat(spec)
    if len(committed.shards) >= count:
        mine = shares.whole_shards(committed, index, count)
        elements = sum(committed.shards[shard].elements for shard in mine)
        directories = tf.constant(checked_directories(committed, mine), tf.string)
        dataset = from_shards(directories, committed.compression, flat, chosen)
    else:
        part = list(shares.part_of_shards(committed, index, count))
        elements = len(part)
        rows = tf.constant(part, tf.string, shape=[elements, len(flat)])
        dataset = tf.data.Dataset.from_tensor_slices(rows).map(lambda row: decode(row, flat))
    meter = meters.ReadMeter()
    if chosen.count_reads:
        meter.watch(committed)
    return specs.restructured(delivered(dataset, elements, meter, chosen), spec)


def checked_directories(committed: manifest.Manifest, shards: list[int]) -> list[bytes]:
    for shard in shards:
        committed.check_shard(shard)
    paths = (manifest.shard_path(committed.run_path, shard) for shard in shards)
    return [os.fsencode(os.path.dirname(path)) for path in paths]


def from_shards(
    directories: Any, compression: str, flat: tuple[Any, ...], chosen: options.Snapshot
) -> Any:
    def open_shard(directory: Any) -> Any:
        variant = tf.raw_ops.SnapshotDatasetReader(
            shard_dir=directory,
            start_index=0,
            compression=compression,
            version=_SHARD_FORMAT,
            **_outputs(flat),
        )
        return tf.data.experimental.from_variant(variant, flat)

    shards = tf.data.Dataset.from_tensor_slices(directories)
    if chosen.shuffle_on_read:
        shards = _shuffled(shards, tf.size(directories, tf.int64) + 1, chosen)
    threads = chosen.num_reader_threads
    if threads == 1:
        return shards.flat_map(open_shard)
    return shards.interleave(open_shard, threads, num_parallel_calls=threads)


def decode(row: Any, flat: tuple[Any, ...]) -> tuple[Any, ...]:
    """An element's tensors, from the serialized TensorProto of each."""
    return tuple(
        tf.ensure_shape(tf.io.parse_tensor(row[index], spec.dtype), spec.shape)
        for index, spec in enumerate(flat)
    )


def delivered(
    dataset: Any, elements: Any, meter: meters.ReadMeter, chosen: options.Snapshot
) -> Any:
    """Stored elements as the options want them: shuffled, counted and read ahead."""
    if chosen.shuffle_on_read:
        dataset = _shuffled(dataset, _SHUFFLE_BUFFER, chosen)
    if chosen.count_reads:
        # Not a `map`, which TensorFlow would run in parallel and ahead of the reader.
        dataset = dataset.scan(
            tf.constant(0, tf.int64),
            lambda index, element: (call_python(meter.count, [index], tf.int64), element),
        )
    # Catches a shard that is cut at a record boundary after it was checked.
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(elements))
    return dataset.prefetch(chosen.reader_buffer_size) if chosen.reader_buffer_size > 1 else dataset


def call_python(function: Any, arguments: list[Any], dtype: Any) -> Any:
    """The scalar that `function` returns. It must be used, or the call is optimised away.

    TensorFlow refuses to checkpoint an iterator that has a stateful op, so the call is declared
    stateless, and `function` must allow for a pass that was restored part of the way through.
    """
    return tf.reshape(tf.numpy_function(function, arguments, dtype, stateful=False), [])


def _shuffled(dataset: Any, buffer_size: Any, chosen: options.Snapshot) -> Any:
    # Dataset.shuffle would put the global seed in place of two zeros, and adds a stateful op.
    is_seeded = bool(chosen.seed or chosen.seed2)
    seed = random.Random(f"{chosen.seed} {chosen.seed2}").getrandbits(62) + 1 if is_seeded else 0
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=0,
        reshuffle_each_iteration=not is_seeded,
        **_outputs(specs.flat(dataset.element_spec)),
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _outputs(flat: tuple[Any, ...]) -> dict[str, list[Any]]:
    return {
        "output_types": [spec.dtype for spec in flat],
        "output_shapes": [spec.shape for spec in flat],
    }
