"""Parses serialized traces, with TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from google.protobuf import message

from compiler_opt.data import trace as traces
from compiler_opt.data.tf_import import tf
from compiler_opt.llvm import protocol
from compiler_opt.problems import catalogue


def feature_lists(serialized: bytes) -> list[protocol.TensorSpec]:
    """The numeric feature lists of one trace, by name. Empty if it is not a trace."""
    try:
        return traces.lists_of(tf.train.SequenceExample.FromString(serialized))
    except message.DecodeError:
        return []


def is_empty(serialized: bytes) -> bool:
    """Whether a record is a trace with no steps, as MLGO writes for a module with no decisions."""
    try:
        lists = tf.train.SequenceExample.FromString(serialized).feature_lists.feature_list
    except message.DecodeError:
        return False
    return not any(steps.feature for steps in lists.values())


def features(serialized: bytes) -> list[protocol.TensorSpec]:
    """Those feature lists that came from the compiler."""
    others = frozenset().union(*map(traces.not_features, catalogue.problems()))
    return [spec for spec in feature_lists(serialized) if spec.name not in others]


def parse(serialized: Any, specs: Sequence[protocol.TensorSpec]) -> tuple[Any, dict[str, Any]]:
    """Returns a trace's module name, and each of `specs` with one row per step, or none."""
    context, lists = tf.io.parse_single_sequence_example(
        serialized,
        {"module_name": tf.io.FixedLenFeature([], tf.string, default_value="")},
        {
            spec.name: tf.io.FixedLenSequenceFeature(
                [spec.size], tf.float32 if spec.dtype[0] == "f" else tf.int64, allow_missing=True
            )
            for spec in specs
        },
    )
    return context["module_name"], lists
