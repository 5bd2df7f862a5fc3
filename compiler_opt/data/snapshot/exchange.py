"""Moves traces between snapshots and the files that MLGO and TensorFlow's legacy op write."""

from __future__ import annotations

import glob
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import cramjam

from compiler_opt.data.tf_import import tf  # isort: split

from google.protobuf import message
from tensorflow.core.framework import tensor_pb2
from tensorflow.core.protobuf import snapshot_pb2

from compiler_opt import errors
from compiler_opt.base import files, progress
from compiler_opt.data import sequence_example
from compiler_opt.data.snapshot import datasets, options, records, runs, shares, storage, writer

_GZIP_MAGIC = b"\x1f\x8b\x08"
_UNREADABLE = (
    *(tf.errors.OpError, message.DecodeError, cramjam.DecompressionError),
    *(EOFError, zlib.error, gzip.BadGzipFile, struct.error, ValueError, IndexError),
)


def export(path: str, output_path: str, chosen: options.Snapshot) -> int:
    """Writes a snapshot of strings as one TFRecord file. Returns the number of records."""
    storage.require_writable(output_path)
    committed = datasets.lease(path, chosen)
    if committed.element_spec != records.STRING_SPEC.hex():
        raise errors.SnapshotError(f"{path} does not hold single strings, as a TFRecord file must.")
    with files.replacing(output_path) as file:
        blocks = (block for block in committed.blocks() if block.elements)
        for (tensor,) in shares.elements_of(committed, *blocks):
            file.write(records.frame(_string(tensor_pb2.TensorProto.FromString(tensor))))
    return committed.elements


def import_(path: str, output_path: str, chosen: options.Snapshot) -> int:
    """Makes a snapshot of a TFRecord file or a legacy directory. Returns the element count."""
    if storage.is_url(path):
        raise errors.SnapshotError(f"{path} is a URL. Copy it here, and import the copy.")
    if not os.path.exists(path):
        raise errors.SnapshotError(f"{path} does not exist.")
    sources = _legacy_files(path) if os.path.isdir(path) else [path]
    count = empty = 0
    metadata: dict[str, Any] = {"made_by": "import", "source": os.path.abspath(path)}
    identity = chosen.snapshot_name or files.digest(*sources)
    target = chosen.writer_path(output_path)
    earlier = runs.committed(target)
    is_recorded = earlier is not None and earlier.metadata.get("made_by") in ("collect", "tune")
    with writer.Writer(target, identity, chosen, keeps_other_data=is_recorded) as run:
        for source in sources:
            try:
                for value in _legacy_records(source) if os.path.isdir(path) else _records(source):
                    if _is_empty(value):
                        empty += 1
                        continue
                    if not count:
                        metadata["features"] = [
                            s.to_json() for s in sequence_example.features(value)
                        ]
                    run.add(value)
                    count += 1
            except _UNREADABLE as error:
                cause = getattr(error, "message", None) or error
                raise errors.SnapshotError(f"{source} is damaged or cut short: {cause}") from None
        if not count:
            raise errors.SnapshotError(f"{path} holds {'only empty' if empty else 'no'} records.")
        if not run.commit(metadata):
            raise errors.SnapshotError(f"another process wrote {output_path} meanwhile.")
    if empty:
        progress.say(f"Skipped {empty} empty records.")
    return count


def _is_empty(record: bytes) -> bool:
    """MLGO writes such a record for a module with no decisions, and its trainers skip it."""
    if not sequence_example.is_empty(record):
        return False
    trace = tf.train.SequenceExample.FromString(record)
    # Other bytes can parse as a trace too, and are kept.
    return not record or trace.HasField("feature_lists") or "module_name" in trace.context.feature


def _records(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        head = file.read(12)
        is_plain = not head or records.masked_crc(head[:8]) == head[8:]
        if not is_plain and not head.startswith(_GZIP_MAGIC):
            raise errors.SnapshotError(f"{path} is not a TFRecord file, plain or gzipped.")
        file.seek(0)
        # Read here, because TensorFlow's reader takes some cut files for whole ones.
        stream: Any = file if is_plain else gzip.open(file)
        while head := stream.read(12):
            if records.masked_crc(head[:8]) != head[8:]:
                raise ValueError("a record's length does not match its checksum")
            value = stream.read(struct.unpack("<Q", head[:8])[0])
            if records.masked_crc(value) != stream.read(4):
                raise ValueError("a record does not match its checksum")
            yield value


def _legacy_files(path: str) -> list[str]:
    patterns = (os.path.join(glob.escape(path), sub, "snapshot.metadata") for sub in ("", "*"))
    matches = [file for pattern in patterns for file in glob.glob(pattern)]
    if len(matches) != 1:
        raise errors.SnapshotError(
            f"{path} holds {len(matches)} snapshots of the legacy op. Give the directory that has "
            "the snapshot.metadata you want."
        )
    try:
        record = snapshot_pb2.SnapshotMetadataRecord.FromString(files.read_bytes(matches[0]))
    except message.DecodeError:
        raise errors.SnapshotError(f"{matches[0]} is damaged.") from None
    if record.version > 1 or not files.is_inside(record.run_id):
        raise errors.SnapshotError(
            f"{matches[0]} was not written by the legacy SnapshotDataset op."
        )
    if not record.finalized:
        raise errors.SnapshotError(f"{matches[0]} says that its writer never finished.")
    if list(record.dtype) != [records.STRING_DTYPE]:
        raise errors.SnapshotError(f"{matches[0]} does not describe serialized traces.")
    run = os.path.join(os.path.dirname(matches[0]), record.run_id)
    shards = sorted(glob.glob(os.path.join(glob.escape(run), "*.snapshot")))
    for index, shard in enumerate(shards):
        if shard != (expected := os.path.join(run, f"{index:08d}.snapshot")):
            raise errors.SnapshotError(f"shard {expected} is missing.")
    return shards


def _legacy_records(path: str) -> Iterator[bytes]:
    """The legacy op frames records by length alone, and does not note its compression."""
    data = files.read_bytes(path)
    stream = io.BytesIO(gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data)

    def frames() -> Iterator[bytes]:
        while head := stream.read(8):
            (length,) = struct.unpack("<Q", head)
            if len(frame := stream.read(min(length, 1 << 40))) != length:
                raise EOFError("it ends inside a record")
            yield frame

    pending = frames()
    for frame in pending:
        if frame[:1] == b"\n" and _first_field(frame).startswith(b"\x08"):  # A dtype.
            yield _string(snapshot_pb2.SnapshotRecord.FromString(frame).tensor[0])
        else:  # SNAPPY: the tensor's shape, then the tensor.
            tensor = bytes(cramjam.snappy.decompress_raw(next(pending, b"")))
            yield _string(tensor_pb2.TensorProto.FromString(tensor))


def _first_field(frame: bytes) -> bytes:
    return frame[next(at for at in range(1, len(frame)) if frame[at] < 0x80) + 1 :]


def _string(tensor: Any) -> bytes:
    if tensor.tensor_shape.dim:
        raise ValueError("its elements are not single strings")
    return bytes(tf.io.parse_tensor(tensor.SerializeToString(), tf.string).numpy())
