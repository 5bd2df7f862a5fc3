"""How a snapshot is written and read. docs/settings.md describes each option."""

from __future__ import annotations

import dataclasses
import glob
import os
from typing import Any, Literal, TypeVar

from compiler_opt import errors
from compiler_opt.base import files, settings
from compiler_opt.data.snapshot import manifest, storage

CODECS = ("SNAPPY", "GZIP", "")
_Group = TypeVar("_Group", bound=Any)


def _minus_one_means_default(group: _Group) -> _Group:
    """For each number that has a range, as in TensorFlow's snapshot op."""
    check = group.__post_init__

    def resolve_and_check(self: Any) -> None:
        for field in dataclasses.fields(self):
            if "range" in field.metadata and getattr(self, field.name) == -1:
                object.__setattr__(self, field.name, field.default)
        check(self)

    group.__post_init__ = resolve_and_check
    return group


@_minus_one_means_default
@settings.group
class Snapshot:
    """How snapshots are written and read."""

    mode: Literal["auto", "read", "write", "passthrough"] = "auto"
    snapshot_name: str | None = None
    pending_snapshot_expiry_seconds: float = settings.within(86400.0, 1)
    compression: Literal[None, "", "none", "NONE", "GZIP", "SNAPPY"] = "SNAPPY"
    shard_size_bytes: int = settings.within(16 << 20, 1)
    num_reader_threads: int = settings.within(1, 1, 1024)
    reader_buffer_size: int = settings.within(1, 1)
    num_writer_threads: int = settings.within(1, 1, 1024)
    writer_buffer_size: int = settings.within(1, 1)
    reader_path_prefix: str = ""
    writer_path_prefix: str = ""
    shuffle_on_read: bool = False
    seed: int = 0
    seed2: int = 0
    count_reads: bool = False

    @property
    def codec(self) -> str:
        return self.compression if self.compression in CODECS else ""

    def reader_path(self, path: str) -> str:
        """An absolute path, or a URL."""
        return self._named(_joined(self.reader_path_prefix, os.fspath(path)))

    def writer_path(self, path: str) -> str:
        path = self._named(_joined(self.writer_path_prefix, os.fspath(path)))
        storage.require_writable(path)
        return path

    def _named(self, path: str) -> str:
        name = self.snapshot_name
        if name and (not files.is_inside(name) or "/" in name or name.startswith(".")):
            raise errors.SnapshotError(f"snapshot_name {name!r} must be a plain directory name.")
        path = os.path.join(path, name or "")
        return path.rstrip("/") if storage.is_url(path) else os.path.abspath(path)


def _joined(prefix: str, path: str) -> str:
    """As in TensorFlow, an absolute path goes under the prefix too."""
    if not prefix:
        return path
    joined = os.path.join(prefix, path.lstrip("/"))
    # The first release put no slash between the two, and its snapshots are still found.
    earlier = prefix + path
    patterns = (os.path.join(glob.escape(earlier), name, manifest.NAME) for name in ("", "*"))
    return earlier if not os.path.exists(joined) and any(map(glob.glob, patterns)) else joined
