"""Turns snapshots into batches that are the same however many replicas share them.

A snapshot is read as a fixed number of lanes, each a disjoint share with its own random stream.
A replica owns some lanes, and every lane gives an equal part of each batch. An epoch spreads a
lane's decisions evenly over its steps, and pads with rows of weight 0. So shapes are static,
uneven shares end together, and no decision counts twice.
"""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.data import decoding, sequence_example, wire
from compiler_opt.data import trace as traces
from compiler_opt.data.snapshot import options
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.policies import interface
from compiler_opt.problems import problem as problems
from compiler_opt.training import held_out, host, strategy
from compiler_opt.training.contents import Contents, records

_LANES = 8
# Added to a trace as it is read: at each step, its compile's default cost less its cost.
COST_SAVED = "cost saved"
# Columns with one row per decision: "inputs", "decision", "weight", and what an algorithm adds.
Table = dict[str, np.ndarray]
# Gives all of a trace's columns but "inputs". For each column whose name ends in "_step" and that
# holds indices of steps, the table gets those steps' inputs, under a name that ends in "_inputs".
Examples = Callable[[traces.Trace, problems.Problem], Table]


class Unusable(errors.TrainingError):
    """`Examples` raises this for a trace that lacks what it learns from, which is then left out."""


def decisions_taken(trace: traces.Trace, problem: problems.Problem) -> Table:
    """Each decision as the index of its logit, all with the same weight."""
    decisions = problem.actions(trace[problem.decision][:, 0])
    return {"decision": decisions, "weight": np.ones(len(decisions), np.float32)}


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
        limit = held_out.limit(share, ends[:, 0].min(), ends[:, 1].max())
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
    originals: Mapping[str, str] | None = None,
) -> Lanes:
    """Reads this process's lanes. `originals` are `held_out.originals`."""
    lanes = [lane for replica in placement.local_ids for lane in _lanes_of(replica, placement)]
    parts: dict[int, list[Table]] = {lane: [] for lane in lanes}
    left_out: collections.Counter[str] = collections.Counter()  # By reason.
    for turn, path in enumerate(paths):
        contents = Contents.of(path, chosen)
        interface.check_features(inputs.features, contents.features, f"the snapshot {path}")
        parser = _Parser(path, chosen, inputs, contents)
        for lane in lanes:
            # Turning the shares evens out snapshots with fewer traces than there are lanes.
            share = ((lane + turn) % _lane_count(placement), _lane_count(placement))
            for name, trace in [("", parser.no_steps), *parser.traces(share)]:
                try:
                    table = examples(trace, inputs.problem)
                except Unusable as reason:
                    if trace is parser.no_steps:
                        raise
                    left_out[str(reason)] += 1
                    continue
                table["decision"] = table["decision"].astype(np.int32)
                table["inputs"] = _inputs(trace, inputs, contents)
                for key in [key for key in table if key.endswith("_step")]:
                    table[key.replace("_step", "_inputs")] = table["inputs"][table.pop(key)]
                # Traces from MLGO have no module name.
                ticket = os.fsencode((originals or {}).get(name, name)) or table["inputs"].tobytes()
                number = held_out.lottery_number(ticket)
                parts[lane].append({**table, "lottery": np.full(len(table["inputs"]), number)})
    tables = {
        lane: {name: np.concatenate([part[name] for part in lane_parts]) for name in lane_parts[0]}
        for lane, lane_parts in parts.items()
    }
    data = Lanes(placement, tables)
    for why, count in left_out.items():
        if not len(data):
            raise errors.TrainingError(why)
        progress.say(f"warning: leaving out {count} traces: {why}")
    return data


class _Parser:
    """Every trace must have the features and the decision. Each may have any of our other lists."""

    def __init__(
        self, path: str, chosen: options.Snapshot, inputs: network_inputs.Inputs, contents: Contents
    ) -> None:
        self._path, self._options, problem = path, chosen, inputs.problem
        widths = dict.fromkeys(sorted(traces.not_features(problem)), 1)
        widths[problem.logits_name] = inputs.actions
        widths[traces.HISTORY] = sum(spec.size for spec in contents.features)
        widths |= {spec.name: spec.size for spec in inputs.features}
        self.no_steps = {name: np.zeros((0, width)) for name, width in widths.items()}
        self._needed = {problem.decision, *(spec.name for spec in inputs.features)}
        self._specs = {spec.name: spec for spec in inputs.features}

    def traces(self, share: tuple[int, int]) -> Iterator[tuple[str, traces.Trace]]:
        for serialized in records(self._path, self._options, share).as_numpy_iterator():
            unseen = self.no_steps.keys() - self._specs.keys()
            # As a list's key is encoded. Python's parser is too slow to look at every trace.
            if any(wire.bytes_field(1, name.encode()) in serialized for name in unseen):
                lists = sequence_example.feature_lists(serialized)
                self._specs |= {spec.name: spec for spec in lists if spec.name in unseen}
            try:
                name, parsed = sequence_example.parse(serialized, list(self._specs.values()))
            except tf.errors.InvalidArgumentError as error:
                raise self._differs(error.message) from None
            trace = {key: value.numpy() for key, value in parsed.items() if len(value)}
            if missing := self._needed - trace.keys():
                if sequence_example.is_empty(serialized):
                    continue
                raise self._differs(f"it has no {min(missing)}")
            if len(set(map(len, trace.values()))) > 1:
                raise errors.TrainingError(
                    f"a trace in {self._path} has lists of different lengths."
                )
            if (saved := decoding.cost_saved(serialized)) is not None:
                trace[COST_SAVED] = np.full((len(next(iter(trace.values()))), 1), saved)
            yield os.fsdecode(name.numpy()), trace

    def _differs(self, how: str) -> errors.TrainingError:
        return errors.TrainingError(f"a trace in {self._path} differs from the first: {how}")


def _inputs(trace: traces.Trace, inputs: network_inputs.Inputs, contents: Contents) -> np.ndarray:
    history = None
    if inputs.uses_history and traces.HISTORY in trace:
        # With one byte an element, a header's spans are columns.
        spans = protocol.Header(spec._replace(type="int8_t") for spec in contents.features).spans
        history = np.hstack([trace[traces.HISTORY][:, spans[s.name]] for s in inputs.features])
    return inputs.rows(trace, history).astype(np.float32)
