"""Turns snapshots into batches that are the same however many replicas share them.

A snapshot is read as a fixed number of lanes, each a disjoint share with its own random stream.
A replica owns some lanes, and every lane gives an equal part of each batch. An epoch spreads a
lane's decisions evenly over its steps, and pads with rows of weight 0. So shapes are static,
uneven shares end together, and no decision counts twice.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt import errors
from compiler_opt.data import sequence_example
from compiler_opt.data import trace as traces
from compiler_opt.data.snapshot import datasets, options
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import interface
from compiler_opt.problems import catalogue
from compiler_opt.problems import problem as problems
from compiler_opt.training import host, strategy

_LANES = 8
# Columns with one row per decision: "inputs", "decision", "weight", and what an algorithm adds.
Table = dict[str, np.ndarray]
# Gives all of a trace's columns but "inputs". For each column whose name ends in "_step" and that
# holds indices of steps, the table gets those steps' inputs, under a name that ends in "_inputs".
Examples = Callable[[traces.Trace, problems.Problem], Table]


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a snapshot's traces hold."""

    features: list[protocol.TensorSpec]  # In the compiler's order.
    others: dict[str, protocol.TensorSpec]
    identity: str
    problem: problems.Problem
    vocabulary: str | None  # Its hash.

    @classmethod
    @host.on_host()
    def of(cls, path: str, chosen: options.Snapshot) -> Contents:
        records = _traces(path, chosen, (0, 1)).as_numpy_iterator()
        first = next(itertools.filterfalse(sequence_example.is_empty, records), None)
        specs = {spec.name: spec for spec in sequence_example.feature_lists(first or b"")}
        problem = catalogue.deciding(specs)
        if problem is None:
            decisions = " or ".join(p.decision for p in catalogue.problems())
            state = "is empty" if first is None else f"has no {decisions} in its records"
            raise errors.TrainingError(f"{path} {state}. Give a snapshot from `collect`.")
        others = {name: s for name, s in specs.items() if name in traces.not_features(problem)}
        found = datasets.lease(path, chosen)
        stored = map(protocol.TensorSpec.from_json, found.metadata.get("features") or ())
        features = list(stored) or [spec for name, spec in specs.items() if name not in others]
        if name := found.metadata.get("problem"):  # Two problems may share a channel.
            problem = catalogue.named(name)
        vocabulary = found.metadata.get("vocabulary_sha256")
        return cls(features, others, found.identity, problem, vocabulary)


def _traces(path: str, chosen: options.Snapshot, share: tuple[int, int]) -> tf.data.Dataset:
    return datasets.read(path, tf.TensorSpec([], tf.string), share, chosen)


def decisions_taken(trace: traces.Trace, problem: problems.Problem) -> Table:
    """Each decision as the index of its logit, all with the same weight."""
    decisions = problem.actions(trace[problem.decision][:, 0])
    return {"decision": decisions, "weight": np.ones(len(decisions), np.float32)}


def lottery_number(name: bytes) -> float:
    """A module's fixed place in [0, 1). Those with the lowest are held out."""
    return int.from_bytes(hashlib.sha256(name).digest()[:6], "big") / 2**48


def held_out_below(share: float, lowest: float, highest: float) -> float:
    """The lottery number that splits modules, leaving some on each side if there are two."""
    if not share or lowest == highest:
        return 0.0
    return min(max(share, math.nextafter(lowest, 1)), highest)


class Lanes:
    """The decisions that this process's replicas own."""

    def __init__(self, placement: strategy.Placement, tables: dict[int, Table]) -> None:
        self._placement, self.tables = placement, tables
        self.count = _lane_count(placement)
        self.sizes = self.gather(lambda table: np.array([len(table["weight"])]))[:, 0]
        self._orders: tuple[object, dict[int, np.ndarray]] = (None, {})

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def gather(self, summarise: Callable[[Table], np.ndarray]) -> np.ndarray:
        """A row for each lane, other processes' too."""
        rows = {lane: summarise(table) for lane, table in self.tables.items()}
        result = np.zeros((self.count, *next(iter(rows.values())).shape))
        for lane, row in rows.items():
            result[lane] = row
        return self._placement.sum(result)

    def total(self, summarise: Callable[[Table], np.ndarray]) -> np.ndarray:
        return self.gather(summarise).sum(axis=0)

    def map(self, change: Callable[[Table], Table]) -> Lanes:
        return Lanes(self._placement, {lane: change(table) for lane, table in self.tables.items()})

    def split(self, share: float) -> Split:
        """Holds out a share of the modules."""
        ends = self.gather(
            lambda t: np.array([t["lottery"].min(initial=1), t["lottery"].max(initial=0)])
        )
        limit = held_out_below(share, ends[:, 0].min(), ends[:, 1].max())
        return Split(
            self.map(lambda table: _rows(table, table["lottery"] >= limit)),
            self.map(lambda table: _rows(table, table["lottery"] < limit)),
        )

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs' mean and scale. Of candidates, only the legal count."""

        def rows(table: Table) -> np.ndarray:
            inputs = table["inputs"]
            return inputs if inputs.ndim == 2 else inputs[inputs[..., -1] > 0]

        count = self.total(lambda table: np.array([len(rows(table))]))
        mean = self.total(lambda table: rows(table).sum(axis=0, dtype=np.float64)) / count
        variance = self.total(lambda table: ((rows(table) - mean) ** 2).sum(axis=0)) / count
        # A feature that hardly varies here must not explode on other code.
        return mean.astype(np.float32), np.sqrt(np.maximum(variance, 0.1)).astype(np.float32)

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, math.ceil(self.sizes.max() / math.ceil(batch_size / self.count)))

    def batches(self, step: int, batch_size: int, seed: Sequence[int]) -> list[Table]:
        """Each local replica's part of a step's batch. The step is all the position there is."""
        steps, width = self.steps_per_epoch(batch_size), math.ceil(batch_size / self.count)
        epoch, position = divmod(step, steps)
        if self._orders[0] != (key := (*seed, epoch)):
            self._orders = (
                key,
                {
                    lane: np.random.default_rng([*key, lane]).permutation(len(table["weight"]))
                    for lane, table in self.tables.items()
                },
            )
        result = []
        for replica in self._placement.local_ids:
            lanes = _lanes_of(replica, self._placement)
            batch = {
                name: np.zeros((width * len(lanes), *column.shape[1:]), column.dtype)
                for name, column in self.tables[lanes[0]].items()
                if name != "lottery"
            }
            for slot, lane in enumerate(lanes):
                rows = self._orders[1][lane][position::steps]
                for name, column in batch.items():
                    column[slot * width :][: len(rows)] = self.tables[lane][name][rows]
            result.append(batch)
        return result


class Split(NamedTuple):
    training: Lanes
    held_out: Lanes

    @property
    def for_judging(self) -> Lanes:
        return self.held_out or self.training


def _rows(table: Table, chosen: np.ndarray) -> Table:
    return {name: column[chosen] for name, column in table.items()}


def _lane_count(placement: strategy.Placement) -> int:
    return math.lcm(_LANES, placement.num_replicas)


def _lanes_of(replica: int, placement: strategy.Placement) -> range:
    return range(replica, _lane_count(placement), placement.num_replicas)


@host.on_host()
def load(
    placement: strategy.Placement,
    paths: Sequence[str],
    chosen: options.Snapshot,
    inputs: network_inputs.Inputs,
    examples: Examples,
) -> Lanes:
    """Reads this process's lanes."""
    lanes = [lane for replica in placement.local_ids for lane in _lanes_of(replica, placement)]
    parts: dict[int, list[Table]] = {lane: [] for lane in lanes}
    for turn, path in enumerate(paths):
        contents = Contents.of(path, chosen)
        interface.check_features(inputs.features, contents.features, f"the snapshot {path}")
        specs = [*inputs.features, *contents.others.values()]
        nothing = {spec.name: np.zeros((0, spec.size)) for spec in specs}
        for lane in lanes:
            # Turning the shares evens out snapshots with fewer traces than there are lanes.
            share = ((lane + turn) % _lane_count(placement), _lane_count(placement))
            for name, trace in [(b"", nothing), *_parsed(path, chosen, share, specs)]:
                table = examples(trace, inputs.problem)
                table["decision"] = table["decision"].astype(np.int32)
                table["inputs"] = _inputs(trace, inputs, contents)
                for key in [key for key in table if key.endswith("_step")]:
                    table[key.replace("_step", "_inputs")] = table["inputs"][table.pop(key)]
                # Traces from MLGO have no module name.
                number = lottery_number(name or table["inputs"].tobytes())
                parts[lane].append({**table, "lottery": np.full(len(table["inputs"]), number)})
    tables = {
        lane: {name: np.concatenate([part[name] for part in found]) for name in found[0]}
        for lane, found in parts.items()
    }
    return Lanes(placement, tables)


def _parsed(
    path: str,
    chosen: options.Snapshot,
    share: tuple[int, int],
    specs: Sequence[protocol.TensorSpec],
) -> Iterator[tuple[bytes, traces.Trace]]:
    for serialized in _traces(path, chosen, share):
        try:
            name, lists = sequence_example.parse(serialized, specs)
        except tf.errors.InvalidArgumentError as error:
            if sequence_example.is_empty(serialized.numpy()):
                continue
            raise errors.TrainingError(
                f"a trace in {path} differs from the first: {error.message}"
            ) from None
        trace = {key: value.numpy() for key, value in lists.items()}
        if len(set(map(len, trace.values()))) > 1:
            raise errors.TrainingError(f"a trace in {path} has lists of different lengths.")
        yield name.numpy(), trace


def _inputs(trace: traces.Trace, inputs: network_inputs.Inputs, contents: Contents) -> np.ndarray:
    history = None
    if inputs.uses_history and traces.HISTORY in trace:
        # With one byte an element, a header's spans are columns.
        spans = protocol.Header(spec._replace(type="int8_t") for spec in contents.features).spans
        history = np.hstack([trace[traces.HISTORY][:, spans[s.name]] for s in inputs.features])
    return inputs.rows(trace, history).astype(np.float32)
