"""`dataset.apply(snapshot(path))`: a dataset whose every pass reads, writes or passes through.

Python chooses when a pass begins, and the choice is the one element that a `flat_map` expands. So
it is saved with the iterator, and a pass that reads runs no more Python.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import numpy as np

from compiler_opt.data.snapshot import (
    datasets,
    fingerprints,
    manifest,
    meters,
    options,
    passes,
    remote,
    runs,
    specs,
    writer,
)
from compiler_opt.data.tf_import import tf

_READ, _WRITE, _PASS_THROUGH = range(3)


def apply(dataset: Any, path: str, chosen: options.Snapshot) -> Any:
    if chosen.mode == "passthrough":
        return dataset
    if not chosen.snapshot_name:
        name = fingerprints.snapshot_name(dataset, path, chosen)
        chosen = dataclasses.replace(chosen, snapshot_name=name)
    spec = dataset.element_spec
    stored_elements: int | None
    if chosen.mode == "read":
        result = datasets.read(path, spec, (0, 1), chosen)
        stored_elements = datasets.lease(path, chosen).elements
    else:
        chooser = _Chooser(path, spec, chosen)
        result = _by_choice(specs.restructured(dataset, specs.flat(spec)), chooser, chosen)
        stored_elements = chooser.found.elements if chooser.found else None
        weakref.finalize(result, passes.abandon_all, chooser)
    cardinality = tf.get_static_value(dataset.cardinality())
    if cardinality is not None and cardinality != tf.data.UNKNOWN_CARDINALITY:
        # Under a name, what is stored need not be what the input would give.
        count = cardinality if stored_elements is None else stored_elements
        result = result.apply(tf.data.experimental.assert_cardinality(count))
    return specs.restructured(result, spec).with_options(dataset.options())


class _Chooser:
    """Decides what each pass does, so that a second epoch reads what the first one wrote."""

    def __init__(self, path: str, spec: Any, chosen: options.Snapshot) -> None:
        self._path, self._spec, self._options = path, spec, chosen
        self._reader_path, self._writer_path = chosen.reader_path(path), chosen.writer_path(path)
        self._identity = str(chosen.snapshot_name)
        self._directories: list[bytes] = []
        self.found: manifest.Manifest | None = None
        self.meter = meters.ReadMeter()
        # The reading op is built now, and for one compression.
        self.compression = self._open().compression if self._mode() == "read" else chosen.codec

    def begin_pass(self, _: Any) -> tuple[Any, Any, Any, Any]:
        """Returns the choice, a writer's token, and the shards and number of elements to read."""
        choice, token, directories, elements = _PASS_THROUGH, 0, [], 0
        mode = self._mode()
        if mode == "read" and (committed := self._open()).compression == self.compression:
            choice, directories, elements = _READ, self._directories, committed.elements
        elif mode == "write":
            run = writer.Writer(
                self._writer_path,
                self._identity,
                self._options,
                element_spec=specs.encode(self._spec),
                dtypes=[spec.dtype.as_datatype_enum for spec in specs.flat(self._spec)],
            )
            choice, token = _WRITE, passes.begin(self._writer_path, run, self)
        return np.int64(choice), np.int64(token), np.array(directories, object), np.int64(elements)

    def _mode(self) -> str:
        return runs.decide(
            self._reader_path,
            self._writer_path,
            self._identity,
            self._options,
            file_system=remote.file_system_of(self._reader_path),
            ignored_runs=passes.run_paths(),
        )

    def _open(self) -> manifest.Manifest:
        committed = datasets.lease(self._path, self._options)
        # A run is checked once. After that, each record's own checksum guards it.
        if committed != self.found:
            datasets.check_spec(committed, self._spec)
            self._directories = datasets.checked_directories(
                committed, list(range(len(committed.shards)))
            )
            self.found = committed
            if self._options.count_reads:
                self.meter.watch(committed)
        return committed


def _by_choice(source: Any, chooser: _Chooser, chosen: options.Snapshot) -> Any:
    flat = source.element_spec

    def begin_pass(nothing: Any) -> tuple[Any, ...]:
        types = [tf.int64, tf.int64, tf.string, tf.int64]
        values = tf.numpy_function(chooser.begin_pass, [nothing], types, stateful=False)
        return tuple(map(tf.reshape, values, ([], [], [-1], [])))

    def one_pass(choice: Any, token: Any, directories: Any, elements: Any) -> Any:
        stored = datasets.from_shards(directories, chooser.compression, flat, chosen)
        branches = {
            _READ: datasets.delivered(stored, elements, chooser.meter, chosen),
            _WRITE: _written(source, token),
            _PASS_THROUGH: source,
        }
        # Only the one that is picked gets an iterator. A `switch_case` would count as stateful.
        variants = [tf.data.experimental.to_variant(branches[key]) for key in sorted(branches)]
        return tf.data.experimental.from_variant(tf.gather(tf.stack(variants), choice), flat)

    return tf.data.Dataset.from_tensors(0).map(begin_pass).flat_map(one_pass)


def _written(source: Any, token: Any) -> Any:
    flat = source.element_spec
    rows = source.map(lambda *tensors: (True, tf.stack(list(map(tf.io.serialize_tensor, tensors)))))
    # The end is numbered like an element, so that the writer sees a gap left by an input's error.
    end = tf.data.Dataset.from_tensors((False, [b""] * len(flat)))
    return (
        rows.concatenate(end)
        .enumerate()
        .take_while(
            lambda index, row: datasets.call_python(passes.offer, [token, index, *row], tf.bool)
        )
        .map(lambda _, row: datasets.decode(row[1], flat))
    )
