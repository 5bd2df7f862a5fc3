"""Who is using which run of a snapshot. File locks tell, so a dead process holds nothing.

A writer holds its run's lock exclusively, and readers share it. A run is removed only by someone
who can take that lock, and who also holds the snapshot's own lock.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator

from compiler_opt import errors, files
from compiler_opt.data.snapshot import manifest, options

_LOCK = ".snapshot-lock"
_LOCK_PATIENCE_SECONDS = 60
_OURS = re.compile(rf"{re.escape(_LOCK)}|{manifest.RUN_PATTERN.pattern}")
_leases: dict[str, int] = {}


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Held for a moment, to start, commit or remove runs."""
    files.claim_directory(path, "snapshot", lambda name: bool(_OURS.fullmatch(name)))
    lock = os.path.join(path, _LOCK)
    os.makedirs(lock, exist_ok=True)
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while (descriptor := files.try_lock(lock)) is None:
        if time.monotonic() > deadline:
            raise errors.SnapshotError(f"another process holds {lock}. Is it suspended?")
        time.sleep(0.01)
    try:
        yield
    finally:
        os.close(descriptor)


def committed(path: str) -> manifest.Manifest | None:
    """The snapshot's manifest, unless it is missing or damaged. A newer format is an error."""
    try:
        return manifest.load(path)
    except errors.NewerSnapshotError:
        raise
    except errors.SnapshotError:
        return None


def others(path: str) -> list[str]:
    """The directories of all runs but the committed one."""
    current = committed(path)
    names = filter(manifest.RUN_PATTERN.fullmatch, os.listdir(path) if os.path.isdir(path) else ())
    return [os.path.join(path, n) for n in sorted(names) if current is None or n != current.run]


def has_pending_writer(path: str, expiry_seconds: float) -> bool:
    for run in others(path):
        if (descriptor := files.try_lock(run, shared=True)) is not None:
            os.close(descriptor)
            continue
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.path.getmtime(os.path.join(run, manifest.PENDING)) < expiry_seconds:
                return True
    return False


def remove_unused(path: str) -> None:
    for run in others(path):
        if (descriptor := files.try_lock(run)) is not None:
            shutil.rmtree(run, ignore_errors=True)
            os.close(descriptor)


def lease(path: str) -> manifest.Manifest:
    """Opens a snapshot, and keeps its files in place for as long as this process lives.

    An iterator outlives the Python dataset that made it, so nothing shorter would be safe.
    """
    for run in [run for run in _leases if not os.path.isdir(run)]:
        os.close(_leases.pop(run))
    path = manifest.locate(path)
    for _ in range(100):
        found = manifest.load(path)
        if found.run_path in _leases:
            return found
        descriptor = files.try_lock(found.run_path, shared=True)
        if descriptor is not None:
            _leases[found.run_path] = descriptor
        # An overwrite may have come between reading the manifest and locking its run.
        if manifest.load(path).run == found.run:
            if descriptor is not None or not os.path.isdir(found.run_path):
                return found
        time.sleep(0.05)
    raise errors.SnapshotError(f"{path} is locked by another process, or keeps being replaced.")


def decide(reader_path: str, writer_path: str, identity: str, chosen: options.Snapshot) -> str:
    """Resolves the mode to "read", "write" or "passthrough"."""
    if chosen.mode != "auto":
        return chosen.mode
    current = committed(reader_path)
    if current is not None and current.identity == identity:
        return "read"
    pending = has_pending_writer(writer_path, chosen.pending_snapshot_expiry_seconds)
    return "passthrough" if pending else "write"
