"""Who is using which run of a snapshot. File locks tell, so a dead process holds nothing.

A writer holds its run's lock exclusively, and readers share it. A run is removed only by someone
who finds that lock free, and who holds the snapshot's own lock.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data.snapshot import locks, manifest, options, storage

_LOCK = ".snapshot-lock"
_LOCK_PATIENCE_SECONDS = 60
_OURS = re.compile(rf"{re.escape(_LOCK)}|{manifest.RUN_PATTERN.pattern}")
_leases: dict[str, int] = {}


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Held for a moment, to start, commit or remove runs."""
    storage.require_writable(path)
    files.claim_directory(path, "snapshot", lambda name: bool(_OURS.fullmatch(name)))
    os.makedirs(os.path.join(path, _LOCK), exist_ok=True)
    locks.create(lock := os.path.join(path, _LOCK, manifest.LOCK))
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while (descriptor := locks.try_lock(lock)) is None:
        if time.monotonic() > deadline:
            raise errors.SnapshotError(f"another process holds {lock}. Is it suspended?")
        time.sleep(0.01)
    try:
        yield
    finally:
        os.close(descriptor)


def lock_file(run: str) -> str:
    """A run of the first release has no file for its lock, so its journal serves."""
    lock = os.path.join(run, manifest.LOCK)
    return lock if os.path.exists(lock) else os.path.join(run, manifest.JOURNAL)


def _is_locked(run: str, *, by_writer: bool) -> bool:
    try:
        descriptor = locks.try_lock(lock_file(run), shared=by_writer)
    except (FileNotFoundError, NotADirectoryError):
        return False
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


def committed(
    path: str, file_system: storage.FileSystem = storage.LOCAL
) -> manifest.Manifest | None:
    """The snapshot's manifest, unless it is missing or damaged. A newer format is an error."""
    try:
        return manifest.load(path, file_system)
    except errors.NewerSnapshotError:
        raise
    except errors.SnapshotError:
        return None


def others(path: str) -> list[str]:
    """The directories of all runs but the committed one."""
    current = committed(path)
    names = filter(manifest.RUN_PATTERN.fullmatch, os.listdir(path) if os.path.isdir(path) else ())
    return [os.path.join(path, n) for n in sorted(names) if current is None or n != current.run]


def _has_pending_writer(run: str, expiry_seconds: float) -> bool:
    try:
        age = time.time() - os.path.getmtime(os.path.join(run, manifest.PENDING))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return age < expiry_seconds and _is_locked(run, by_writer=True)


def remove_unused(path: str) -> None:
    """Call it under `exclusive`.

    No writer can then take a run over, and a reader that locks one finds that it is not the
    committed one. So the lock need not be held, which on NFS would keep its file in place.
    """
    for run in others(path):
        if not _is_locked(run, by_writer=False):
            shutil.rmtree(run, ignore_errors=True)


def lease(path: str, file_system: storage.FileSystem = storage.LOCAL) -> manifest.Manifest:
    """Opens a snapshot, and keeps its files in place for as long as this process lives.

    An iterator outlives the Python dataset that made it, so nothing shorter would be safe. Nothing
    of ours writes to a URL, so there a snapshot is only opened.
    """
    file_system.require_readable(path)
    path = manifest.locate(path, file_system)
    if not file_system.has_locks:
        return manifest.load(path, file_system)
    for run in [run for run in _leases if not os.path.isdir(run)]:
        os.close(_leases.pop(run))
    for _ in range(100):
        opened = manifest.load(path)
        if opened.run_path in _leases:
            return opened
        is_settled = True
        # A reader's checks name what is missing, and where nobody can lock, nobody writes.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, locks.UnavailableError):
            if (descriptor := locks.try_lock(lock_file(opened.run_path), shared=True)) is None:
                is_settled = False
            else:
                _leases[opened.run_path] = descriptor
        # An overwrite may have come between reading the manifest and locking its run.
        if is_settled and manifest.load(path).run == opened.run:
            return opened
        time.sleep(0.05)
    raise errors.SnapshotError(f"{path} is locked by another process, or keeps being replaced.")


def decide(
    reader_path: str,
    writer_path: str,
    identity: str,
    chosen: options.Snapshot,
    *,
    file_system: storage.FileSystem = storage.LOCAL,
    ignored_runs: Collection[str] = (),
) -> str:
    """Resolves the mode to "read", "write" or "passthrough"."""
    if chosen.mode != "auto":
        return chosen.mode
    file_system.require_readable(reader_path)
    current = committed(reader_path, file_system)
    if current is not None and current.identity == identity:
        return "read"
    rivals = (run for run in others(writer_path) if run not in ignored_runs)
    pending = any(_has_pending_writer(r, chosen.pending_snapshot_expiry_seconds) for r in rivals)
    return "passthrough" if pending else "write"
