"""A trace as arrays, and its encoding as a `tf.train.SequenceExample`, without TensorFlow."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler_opt.data import wire
from compiler_opt.llvm import protocol, session
from compiler_opt.problems import problem as problems

REWARD = "reward"
# In traces of measured flips, and of a sampling policy that takes them as inputs.
IS_C, IS_LINK = "source_is_c", "is_link"
# Under Collect.exploration: 1 for a decision that was changed, and the action with no policy.
EXPLORED, DEFAULT_ACTION = "explored", "default_action"
# Only in traces of measured flips.
HISTORY = "history"
OBJECT_REWARD, SHARED_REWARD = "object_reward", "shared_reward"
# Under Collect.call_sites. These lists of text are stored in the context, as MLGO's readers take
# every feature list for numbers.
CALL_SITE = ("caller", "callee", "location")
_OURS = (REWARD, IS_C, IS_LINK, EXPLORED, DEFAULT_ACTION, HISTORY, OBJECT_REWARD, SHARED_REWARD)

# Each feature list as an array with one row per step.
Trace = dict[str, np.ndarray]
Context = Mapping[str, bytes | float]
_KINDS = {"int64_list": "int64_t", "float_list": "float"}
_Steps = tuple[bytes, int | np.ndarray]  # An encoded feature list, and the length of each step.


def from_observations(header: protocol.Header, observations: Sequence[bytes]) -> Trace:
    """Splits raw observations into their features."""
    raw = np.frombuffer(b"".join(observations), np.uint8).reshape(len(observations), header.nbytes)
    return {
        spec.name: np.ascontiguousarray(raw[:, header.spans[spec.name]]).view(spec.dtype)
        for spec in header.features
    }


def not_features(problem: problems.Problem) -> frozenset[str]:
    """The lists of a trace that did not come from the compiler."""
    return frozenset((problem.decision, problem.logits_name, *_OURS))


def from_episode(episode: session.Episode, problem: problems.Problem) -> Trace:
    """A compile's features and decisions."""
    trace = from_observations(episode.header, episode.observations)
    return {**trace, problem.decision: np.array(episode.decisions)}


def logits(scores: Sequence[float], problem: problems.Problem) -> Trace:
    """The list of the smallest logits that give a policy's scores."""
    weights = np.array(problem.score_weights)
    return {problem.logits_name: problem.logits(np.outer(scores, weights / (weights @ weights)))}


def lists_of(example: Any) -> list[protocol.TensorSpec]:
    """The numeric feature lists of a `tf.train.SequenceExample`, by name."""
    lists, specs = example.feature_lists.feature_list, []
    for name in sorted(lists):
        for step in lists[name].feature[:1]:
            if (kind := step.WhichOneof("kind")) in _KINDS:
                shape = (len(getattr(step, kind).value),)
                specs.append(protocol.TensorSpec(name, _KINDS[kind], shape))
    return specs


def context(module_name: str, default: float, under_policy: float) -> dict[str, bytes | float]:
    """What a trace says of its whole compile. Costs that are not whole have names of their own."""
    about: dict[str, bytes | float] = {"module_name": os.fsencode(module_name)}
    if all(cost == int(cost) and abs(cost) < 2**63 for cost in (default, under_policy)):
        return about | {"default_size": int(default), "policy_size": int(under_policy)}
    return about | {"default_cost": float(default), "policy_cost": float(under_policy)}


def encode(trace: Trace, context: Context) -> bytes:
    """Serializes a SequenceExample. Floats become float lists and all else int64 lists."""
    texts = {name: values for name, values in trace.items() if values.dtype == object}
    lists = {name: _steps(values)[0] for name, values in trace.items() if name not in texts}
    return _example(lists, {**context, **texts})


def encode_parts(trace: Trace, parts: Iterable[tuple[Sequence[int], Context]]) -> list[bytes]:
    """As `encode`, for each part's steps and context. It is quicker where parts are short."""
    lists = {}
    for name, values in trace.items():
        data, sizes = _steps(values)
        ends = np.cumsum(np.broadcast_to(sizes, len(values))).tolist()
        lists[name] = [data[start:end] for start, end in itertools.pairwise([0, *ends])]
    return [
        _example({name: b"".join([steps[i] for i in rows]) for name, steps in lists.items()}, about)
        for rows, about in parts
    ]


def _example(lists: Mapping[str, bytes], context: Mapping[str, Any]) -> bytes:
    about = b"".join(_entry(name, _feature(value)) for name, value in context.items())
    entries = b"".join(itertools.starmap(_entry, lists.items()))
    return wire.bytes_field(1, about) + wire.bytes_field(2, entries)


def _steps(values: np.ndarray) -> _Steps:
    rows = values.reshape(len(values), -1 if len(values) else 1)
    return (_floats if rows.dtype.kind == "f" else _integers)(rows)


def _entry(name: str, value: bytes) -> bytes:
    return wire.bytes_field(1, wire.bytes_field(1, name.encode()) + wire.bytes_field(2, value))


def _feature(value: bytes | float | np.ndarray) -> bytes:
    if isinstance(value, np.ndarray):
        return wire.bytes_field(1, b"".join(wire.bytes_field(1, text.encode()) for text in value))
    if isinstance(value, bytes):
        return wire.bytes_field(1, wire.bytes_field(1, value))
    if isinstance(value, float):
        return wire.bytes_field(2, wire.bytes_field(1, np.array(value, "<f4").tobytes()))
    return wire.bytes_field(3, wire.bytes_field(1, wire.varint(int(value) % (1 << 64))))


def _floats(rows: np.ndarray) -> _Steps:
    payload = np.ascontiguousarray(rows, "<f4").view(np.uint8)
    prefix = _float_prefix(payload.shape[1])
    steps = np.empty((len(rows), len(prefix) + payload.shape[1]), np.uint8)
    steps[:, : len(prefix)], steps[:, len(prefix) :] = prefix, payload
    return steps.tobytes(), steps.shape[1]


@functools.cache
def _float_prefix(width: int) -> np.ndarray:
    feature = wire.bytes_field(1, wire.bytes_field(2, wire.bytes_field(1, bytes(width))))
    return np.frombuffer(feature[: len(feature) - width], np.uint8)


def _integers(rows: np.ndarray) -> _Steps:
    if (width := rows.shape[1]) < 0x78 and rows.size and 0 <= rows.min() and rows.max() < 0x80:
        # Most features: one byte an element, so every step has the same prefix.
        steps = np.empty((len(rows), 6 + width), np.uint8)
        steps[:, :6], steps[:, 6:] = (0x0A, width + 4, 0x1A, width + 2, 0x0A, width), rows
        return steps.tobytes(), steps.shape[1]
    # Tags and lengths are varints too, so a whole feature list is one array of them:
    # feature { int64_list { value: [...] } }, that is 0x0A n 0x1A n 0x0A n values.
    table = np.empty((len(rows), 6 + rows.shape[1]), np.uint64)
    table[:, 6:] = rows.astype(np.int64).view(np.uint64)
    size = wire.varint_lengths(table[:, 6:]).sum(axis=1)
    for column, tag in ((4, 0x0A), (2, 0x1A), (0, 0x0A)):
        table[:, column], table[:, column + 1] = tag, size
        size = size + wire.varint_lengths(size) + np.uint64(1)
    return wire.varints(table.ravel()), size
