"""Snapshots: `tf.data.Dataset.save` shards that are committed whole and checked when read.

Only reading a dataset needs TensorFlow, so it is imported on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from compiler_opt.base import settings


def read(
    path: str, *, element_spec: Any = None, share: tuple[int, int] = (0, 1), **options: Any
) -> Any:
    """Returns a snapshot as a `tf.data.Dataset`; for `collect`'s, of serialized traces.

    Args:
      path: The snapshot's directory, or its URL on a file system that `tf.io.gfile` has.
      element_spec: If given, what the elements must be.
      share: (i, n) makes this reader i of n. The n shares are disjoint and cover the snapshot.
      **options: Fields of `options.Snapshot`, which gin can set as well.

    Raises:
      errors.SnapshotError: The snapshot is missing or damaged. The message names the file.
    """
    from compiler_opt.data.snapshot import datasets

    return datasets.read(
        path, element_spec, share, settings.configured(datasets.options.Snapshot, **options)
    )


def arrays(path: str, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields each trace as a dict of numpy arrays. A local snapshot needs no TensorFlow.

    A list has a row for each decision, and a value of the context has no dimension.
    """
    from compiler_opt.data.snapshot import tables

    return tables.arrays(opened(path, **options))


def opened(path: str, **options: Any) -> Any:
    """The manifest of a snapshot, whose files then stay in place."""
    from compiler_opt.data.snapshot import options as groups
    from compiler_opt.data.snapshot import runs, storage

    path = settings.configured(groups.Snapshot, **options).reader_path(path)
    if not storage.is_url(path):
        return runs.lease(path)
    from compiler_opt.data.snapshot import remote

    return runs.lease(path, remote.file_system_of(path))


def snapshot(path: str, **options: Any) -> Callable[[Any], Any]:
    """Returns a transformation for `dataset.apply` that stores the dataset under `path`.

    The first complete pass over the result writes the snapshot, and later ones read it.
    """
    from compiler_opt.data.snapshot import transformation

    chosen = settings.configured(transformation.options.Snapshot, **options)
    return lambda dataset: transformation.apply(dataset, path, chosen)


def statistics(path: str) -> dict[str, dict[str, float]]:
    """Elements, bytes and seconds of this process's last "read" and "write" under `path`."""
    from compiler_opt.data.snapshot import meters

    return meters.report(path)
