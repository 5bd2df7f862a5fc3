"""A snapshot's manifest and journal, and the checks of its files against them.

manifest.json                        names the committed run; renaming it is the commit
RUN/00000000.shard/00000000.snapshot a shard
RUN/journal.jsonl                    a line for each block of a shard, as it is written
RUN/lock                             held by the run's writer, and shared by its readers
RUN/pending.json                     what the run is of, until it is committed
snapshot.metadata, dataset_spec.pb   so that a bare tf.data.Dataset.load works too
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data.snapshot import records, storage

NAME = "manifest.json"
JOURNAL = "journal.jsonl"
LOCK = "lock"
PENDING = "pending.json"
FORMAT_VERSION = 1
MODULE_DIGESTS = "module_digests"  # In the metadata of traces: a hash of each module's code.
RUN_PATTERN = re.compile(r"run-[0-9a-f]{16}")
_ADVICE = "Restore it from a copy, or make the snapshot again."


class Shard(NamedTuple):
    elements: int
    size: int
    sha256: str
    crc32c: int  # For readers: SHA-256 takes half as long as reading does.

    @classmethod
    def of(
        cls, path: str, elements: int, size: int, file_system: storage.FileSystem = storage.LOCAL
    ) -> Shard:
        sha256 = hashlib.sha256()
        for chunk in file_system.chunks(path):
            sha256.update(chunk)
        crc32c = records.running_checksum(file_system.chunks(path))
        return cls(elements, size, sha256.hexdigest(), crc32c)


class Block(NamedTuple):
    """A line of the journal. One with no elements only carries a note."""

    shard: int
    offset: int
    size: int
    elements: int
    checksum: int
    note: Any = None


def shard_path(run_path: str, index: int) -> str:
    return os.path.join(run_path, f"{index:08d}.shard", "00000000.snapshot")


def read_blocks(
    path: str, blocks: Iterable[Block], file_system: storage.FileSystem = storage.LOCAL
) -> Iterator[bytes]:
    """The checked bytes of some blocks of one shard."""
    with file_system.open(path) as file:
        for block in blocks:
            if file.tell() != block.offset:  # A seek may drop what was fetched ahead.
                file.seek(block.offset)
            data = file.read(block.size)
            if len(data) != block.size or records.checksum(data) != block.checksum:
                raise damaged(path)
            yield data


def _seal(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a committed snapshot holds, and what made it."""

    path: str
    run: str
    identity: str
    compression: str
    element_spec: str  # A StructuredValue, in hex.
    dtypes: list[int]
    shards: list[Shard]
    journal_sha256: str
    created: str
    write_seconds: float
    metadata: dict[str, Any]
    file_system: storage.FileSystem = dataclasses.field(default=storage.LOCAL, compare=False)

    @property
    def run_path(self) -> str:
        return os.path.join(self.path, self.run)

    @property
    def elements(self) -> int:
        return sum(shard.elements for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def commit(self) -> None:
        record = {"format_version": FORMAT_VERSION, **vars(self)}
        record["shards"] = [shard._asdict() for shard in self.shards]
        del record["path"], record["file_system"]
        record = json.loads(json.dumps(record))
        text = json.dumps({**record, "sha256": _seal(record)}, indent=1)
        files.write_atomically(os.path.join(self.path, NAME), text.encode(), durable=True)

    def check_size(self, index: int) -> str:
        """Returns the path of a shard that is there and has the right length."""
        path, expected = shard_path(self.run_path, index), self.shards[index].size
        if (size := self.file_system.size(path)) is None:
            raise errors.SnapshotError(f"shard {path} is missing. {_ADVICE}")
        if size != expected:
            raise errors.SnapshotError(
                f"shard {path} has {size} bytes, and should have {expected}. {_ADVICE}"
            )
        return path

    def check_shard(self, index: int) -> None:
        path = self.check_size(index)
        if records.running_checksum(self.file_system.chunks(path)) != self.shards[index].crc32c:
            raise damaged(path)

    def blocks(self) -> Iterator[Block]:
        path = os.path.join(self.run_path, JOURNAL)
        if self.file_system.size(path) is None:
            raise damaged(path)
        journal = b"".join(self.file_system.chunks(path))
        if hashlib.sha256(journal).hexdigest() != self.journal_sha256:
            raise damaged(path)
        for line in io.BytesIO(journal):
            yield Block(*json.loads(line))

    def notes(self) -> Iterator[Any]:
        return (block.note for block in self.blocks() if block.note is not None)

    def verify(self) -> None:
        for index, shard in enumerate(self.shards):
            path = self.check_size(index)
            if Shard.of(path, shard.elements, shard.size, self.file_system) != shard:
                raise damaged(path)
        next(self.blocks(), None)


def damaged(path: str) -> errors.SnapshotError:
    return errors.SnapshotError(f"{path} is damaged: it does not match its checksum. {_ADVICE}")


def exists(path: str, file_system: storage.FileSystem = storage.LOCAL) -> bool:
    """Whether a snapshot was committed at `path`."""
    return file_system.size(os.path.join(path, NAME)) is not None


def locate(path: str, file_system: storage.FileSystem = storage.LOCAL) -> str:
    """Returns `path`, or the only snapshot directly inside it."""
    if exists(path, file_system):
        return path
    entries = sorted(file_system.entries(path))
    inside = [name for name in entries if exists(os.path.join(path, name), file_system)]
    if len(inside) == 1:
        return os.path.join(path, inside[0])
    if inside:
        raise errors.SnapshotError(f"{path} holds several snapshots. Name one: {', '.join(inside)}")
    unfinished = any(map(RUN_PATTERN.fullmatch, entries))
    raise errors.SnapshotError(
        f"there is no finished snapshot: {os.path.join(path, NAME)} is missing. "
        + ("Run its writer again to finish it." if unfinished else "Make one with `collect`.")
    )


def load(path: str, file_system: storage.FileSystem = storage.LOCAL) -> Manifest:
    file = os.path.join(path, NAME)
    try:
        record = json.loads(b"".join(file_system.chunks(file)))
    except (ValueError, RecursionError) as cause:
        raise errors.SnapshotError(f"{file} is not valid JSON: {cause}. {_ADVICE}") from None
    files.check_version(record, sys.maxsize, file, errors.SnapshotError)
    files.check_version(record, FORMAT_VERSION, file, errors.NewerSnapshotError)
    if record.pop("sha256", None) != _seal(record):
        raise damaged(file)
    del record["format_version"]
    try:
        record["shards"] = [Shard(**shard) for shard in record["shards"]]
        if not RUN_PATTERN.fullmatch(record["run"]):
            raise errors.SnapshotError(f"{file} names a directory that is not one of its runs.")
        return Manifest(path, **record, file_system=file_system)
    except (KeyError, TypeError):
        raise damaged(file) from None
