"""A snapshot's traces as arrays, and as one Parquet table. Neither needs TensorFlow."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.data import decoding
from compiler_opt.data import trace as traces
from compiler_opt.data.snapshot import manifest, records, shares, storage

_BYTES_IN_A_ROW_GROUP = 16 << 20


def arrays(committed: manifest.Manifest) -> Iterator[traces.Trace]:
    """It holds one block at a time."""
    if committed.element_spec != records.STRING_SPEC.hex():
        raise errors.SnapshotError(f"{committed.path} holds no traces. Use `snapshot.read`.")
    return _decoded(committed)


def _decoded(committed: manifest.Manifest) -> Iterator[traces.Trace]:
    blocks = (block for block in committed.blocks() if block.elements)
    for index, (tensor,) in enumerate(shares.elements_of(committed, *blocks)):
        try:
            yield decoding.arrays(decoding.string_of(tensor))
        except ValueError as cause:
            raise errors.SnapshotError(
                f"record {index} of {committed.path} cannot be read as arrays, since {cause}. Use "
                "`snapshot.read`."
            ) from None


def write_parquet(committed: manifest.Manifest, output_path: str) -> int:
    """With a row for each decision. Returns their number."""
    storage.require_writable(output_path)
    if importlib.util.find_spec("pyarrow") is None:
        raise errors.Error("Parquet needs pyarrow. Run: pip install pyarrow")
    import pyarrow
    from pyarrow import parquet

    def tables() -> Iterator[Any]:
        for index, trace in enumerate(arrays(committed)):
            yield pyarrow.table(_columns(pyarrow, index, trace))

    def joined(parts: list[Any]) -> Any:
        return pyarrow.concat_tables(parts, promote_options="permissive")

    try:
        # A first pass finds the columns, since only some traces may have logits or call sites.
        empty = pyarrow.table({})
        for table in tables():
            if table.schema != empty.schema:
                empty = joined([empty, table.schema.empty_table()]).schema.empty_table()
        rows, held, size = 0, [empty], 0
        with files.replacing(output_path) as file, parquet.ParquetWriter(file, empty.schema) as out:
            for table in tables():
                held.append(table)
                rows, size = rows + len(table), size + table.nbytes
                if size >= _BYTES_IN_A_ROW_GROUP:
                    out.write_table(joined(held))
                    held, size = [empty], 0
            out.write_table(joined(held))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as cause:
        raise errors.SnapshotError(
            f"the traces of {committed.path} do not make one table: {cause}. Use `snapshot.arrays`."
        ) from None
    return rows


def _columns(pyarrow: Any, index: int, trace: traces.Trace) -> dict[str, Any]:
    steps = max((len(values) for values in trace.values() if values.ndim), default=0)
    columns = {"trace": np.full(steps, index), "step": np.arange(steps)}
    for name, values in sorted(trace.items(), key=lambda item: (item[1].dtype != object, item[0])):
        kind = pyarrow.string() if values.dtype == object else None
        column = pyarrow.array(values.ravel() if values.ndim else values.repeat(steps), kind)
        if values.ndim == 2:
            offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
            column = pyarrow.ListArray.from_arrays(offsets, column)
        columns[name] = column
    return columns
