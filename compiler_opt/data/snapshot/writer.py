"""Writes a snapshot into a fresh run, which takes the last one's place only when it is whole.

The shards are laid out as `Dataset.save`'s, but are written here. That lets a
killed run resume, lets shards be cut by their size on disk, and spares `collect` and `tune`
the import of TensorFlow.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import datetime
import json
import os
import shutil
import time
from collections.abc import Sequence
from typing import Any, BinaryIO

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import wire
from compiler_opt.data.snapshot import locks, manifest, meters, options, records, runs

_BLOCK_BYTES = 32 << 10


def _check_same(stored: manifest.Manifest | None, path: str, identity: str) -> None:
    if stored is None or stored.identity != identity:
        held = (
            f"a snapshot of {stored.elements} elements that other modules, settings or code gave"
            if stored
            else f"a snapshot whose {manifest.NAME} is damaged"
        )
        raise errors.SnapshotError(
            f"{path} holds {held}, and it was left as it is. Choose another --output_path, or "
            "replace it with --gin_bindings=\"Snapshot.mode='write'\"."
        )


class Writer:
    """Use in a `with` block.

    Leaving it without a commit discards the run, unless it has a
    `resume_key`: then the next writer with that key takes it over. With `keeps_other_data`, a
    snapshot of another identity is replaced only in the mode "write", or if the run `extends` it.
    """

    def __init__(
        self,
        path: str,
        identity: str,
        chosen: options.Snapshot,
        *,
        resume_key: str | None = None,
        keeps_other_data: bool = False,
        extends: manifest.Manifest | None = None,
        element_spec: bytes = records.STRING_SPEC,
        dtypes: Sequence[int] = (records.STRING_DTYPE,),
    ) -> None:
        self._path, self._identity, self._options = path, identity, chosen
        self._resume = resume_key is not None
        self._element_spec, self._dtypes = element_spec, list(dtypes)
        self._started = time.monotonic()
        self._shards: list[list[int]] = []  # [elements, bytes]
        self._file: BinaryIO | None = None
        self._frames: list[bytes] = []
        self._frame_bytes = 0
        self._queue: collections.deque[tuple[Any, int, Any]] = collections.deque()
        self._threads = concurrent.futures.ThreadPoolExecutor(chosen.num_writer_threads)
        self._committed = False
        self.elements = 0  # Added by this writer.
        self.earlier_notes: list[Any] = []  # Those of the run that this one resumes.
        self.earlier_blocks = 0
        pending = {"key": resume_key, "compression": chosen.codec}
        with runs.exclusive(path):
            previous = runs.committed(path)
            if extends:
                if not previous or previous.run != extends.run:
                    raise errors.SnapshotError(
                        f"another process wrote {path} meanwhile. Try again."
                    )
            elif keeps_other_data and chosen.mode != "write" and manifest.exists(path):
                _check_same(previous, path, identity)
            self._replaces = previous and previous.run
            if not (self._resume and self._take_over(pending)):
                self.run_path = os.path.join(path, f"run-{os.urandom(8).hex()}")
                os.mkdir(self.run_path)
                self._lock = locks.wait_for(os.path.join(self.run_path, manifest.LOCK))
            files.write_json(os.path.join(self.run_path, manifest.PENDING), pending)
            if previous is not None or not manifest.exists(path):
                runs.remove_unused(path)
        self._journal = open(os.path.join(self.run_path, manifest.JOURNAL), "ab")

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for file in filter(None, (self._file, self._journal)):
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                file.close()
        is_discarded = not self._committed and not self._resume
        if is_discarded:
            shutil.rmtree(self.run_path, ignore_errors=True)
        os.close(self._lock)
        if is_discarded:
            with contextlib.suppress(OSError):  # NFS keeps an open file, and so its directory.
                os.rmdir(self.run_path)

    def add(self, value: bytes | None, note: Any = None) -> None:
        """Adds a string. It and its note survive a crash together or not at all."""
        self.add_tensors(() if value is None else (records.string_tensor(value),), note)

    def add_all(self, values: Sequence[bytes], note: Any) -> None:
        """Adds strings as one block, which survives a crash with its note or not at all."""
        self.elements += len(values)
        self._frames += [records.frame(records.string_tensor(value)) for value in values]
        self._end_block(note)

    def add_tensors(self, tensors: Sequence[bytes], note: Any = None) -> None:
        """Adds an element, as the serialized TensorProto of each component."""
        if tensors:
            self.elements += 1
            self._frames.append(b"".join(map(records.frame, tensors)))
            self._frame_bytes += len(self._frames[-1])
        block_bytes = min(_BLOCK_BYTES, self._options.shard_size_bytes // 4)
        if note is not None or self._frame_bytes >= block_bytes:
            self._end_block(note)

    def discard(self) -> None:
        self._resume = False

    def commit(self, metadata: dict[str, Any]) -> bool:
        """Makes this run the snapshot. False if a writer that ran beside it did so first."""
        if self._frames:
            self._end_block(None)
        self._drain(0)
        self._end_shard()
        self._journal.close()
        files.sync(self._journal.name)
        result = self._manifest(metadata)
        with runs.exclusive(self._path):
            current = runs.committed(self._path)
            if current is not None and current.run != self._replaces:
                self.discard()
                return False
            files.sync(self.run_path)
            try:
                result.commit()
            finally:  # An interrupt may come just after the rename.
                current = runs.committed(self._path)
                self._committed = current is not None and current.run == result.run
            locks.share(self._lock)
            os.unlink(os.path.join(self.run_path, manifest.PENDING))
            self._describe_for_tensorflow(result)
            runs.remove_unused(self._path)
        meters.attach(
            self._path, "write", lambda: (result.elements, result.size, result.write_seconds)
        )
        return True

    def _manifest(self, metadata: dict[str, Any]) -> manifest.Manifest:
        shards = [
            manifest.Shard.of(manifest.shard_path(self.run_path, index), elements, size)
            for index, (elements, size) in enumerate(self._shards)
        ]
        return manifest.Manifest(
            path=self._path,
            run=os.path.basename(self.run_path),
            identity=self._identity,
            compression=self._options.codec,
            element_spec=self._element_spec.hex(),
            dtypes=self._dtypes,
            shards=shards,
            journal_sha256=files.digest(self._journal.name),
            created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            write_seconds=round(time.monotonic() - self._started, 6),
            metadata=metadata,
        )

    def _describe_for_tensorflow(self, result: manifest.Manifest) -> None:
        record = [  # A SnapshotMetadataRecord.
            wire.bytes_field(2, result.run.encode()),
            wire.number_field(4, 2),
            wire.bytes_field(5, b"".join(map(wire.varint, result.dtypes))),
            wire.number_field(6, result.elements),
            wire.number_field(1000, True),
        ]
        files.write_atomically(os.path.join(self._path, "dataset_spec.pb"), self._element_spec)
        files.write_atomically(os.path.join(self._path, "snapshot.metadata"), b"".join(record))

    def _end_block(self, note: Any) -> None:
        data, elements = b"".join(self._frames), len(self._frames)
        self._frames, self._frame_bytes = [], 0
        self.add_block(data, elements, note)

    def add_block(self, data: bytes, elements: int, note: Any) -> None:
        """Adds the framed records of some elements."""
        block = self._threads.submit(records.compress, data, self._options.codec if data else "")
        self._queue.append((block, elements, note))
        self._drain(self._options.writer_buffer_size * self._options.num_writer_threads - 1)

    def _drain(self, waiting: int) -> None:
        while len(self._queue) > waiting:
            block, elements, note = self._queue.popleft()
            try:
                self._append(block.result(), elements, note)
            except OSError as error:
                raise errors.SnapshotError(
                    f"cannot write to {self.run_path}: {error.strerror}. Any earlier snapshot "
                    "there is whole. Make room, and run the command again."
                ) from None

    def _append(self, data: bytes, elements: int, note: Any) -> None:
        offset = 0
        if data:
            if not self._shards or self._shards[-1][1] + len(data) > self._options.shard_size_bytes:
                self._end_shard()
                self._shards.append([0, 0])
            if self._file is None:
                path = manifest.shard_path(self.run_path, len(self._shards) - 1)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._file = open(path, "ab")
            self._file.write(data)
            self._file.flush()
            offset = self._shards[-1][1]
            self._shards[-1] = [self._shards[-1][0] + elements, offset + len(data)]
        line = [len(self._shards) - 1, offset, len(data), elements, records.checksum(data), note]
        self._journal.write(json.dumps(line).encode() + b"\n")
        self._journal.flush()

    def _end_shard(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
        if self._shards:
            path = manifest.shard_path(self.run_path, len(self._shards) - 1)
            files.sync(path)
            files.sync(os.path.dirname(path))

    def _take_over(self, pending: dict[str, Any]) -> bool:
        """Adopts a dead writer's run of the same data."""
        for run in runs.others(self._path):
            with contextlib.suppress(errors.SnapshotError, FileNotFoundError):
                if (
                    files.read_json(os.path.join(run, manifest.PENDING), errors.SnapshotError)
                    == pending
                ):
                    if (lock := locks.try_lock(runs.lock_file(run))) is not None:
                        self.run_path, self._lock = run, lock
                        self._recover()
                        return True
        return False

    def _recover(self) -> None:
        """Keeps the blocks that are both journalled and whole, and cuts off the rest."""
        with open(os.path.join(self.run_path, manifest.JOURNAL), "a+b") as journal:
            journal.seek(0)
            kept = 0
            for line in journal:
                if not line.endswith(b"\n") or not self._recover_block(line):
                    break
                kept += len(line)
            journal.truncate(kept)
        for name in os.listdir(self.run_path):
            if name.endswith(".shard") and name >= f"{len(self._shards):08d}":
                shutil.rmtree(os.path.join(self.run_path, name))
        if self._shards:
            os.truncate(
                manifest.shard_path(self.run_path, len(self._shards) - 1), self._shards[-1][1]
            )

    def _recover_block(self, line: bytes) -> bool:
        try:
            block = manifest.Block(*json.loads(line))
            if block.size:
                list(manifest.read_blocks(manifest.shard_path(self.run_path, block.shard), [block]))
        except (OSError, ValueError, TypeError, errors.SnapshotError):
            return False
        if block.size:
            if block.shard == len(self._shards):
                self._shards.append([0, 0])
            self._shards[-1] = [self._shards[-1][0] + block.elements, block.offset + block.size]
        if block.note is not None:
            self.earlier_notes.append(block.note)
        self.earlier_blocks += 1
        return True
