"""Turns a serialized trace into arrays, without TensorFlow."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from compiler_opt.data import trace as traces

# The fields of TensorFlow's messages, each as (name, number, type), with * if it repeats. A list is
# read twice. As `Steps` it is counted. As `Merged` its step does not repeat, so that protobuf joins
# the values of all steps, where Python would take a call for each.
_SCHEMA = {
    "Tensor": [("content", 4, "bytes"), ("strings", 8, "*bytes")],
    "Example": [("context", 1, "Map"), ("lists", 2, "Map")],
    "Map": [("entries", 1, "*Entry")],
    "Entry": [("key", 1, "bytes"), ("value", 2, "bytes")],
    "Steps": [("steps", 1, "*bytes")],
    "Merged": [("step", 1, "Feature")],
    "Feature": [("texts", 1, "Texts"), ("floats", 2, "Floats"), ("integers", 3, "Integers")],
    "Texts": [("value", 1, "*bytes")],
    "Floats": [("value", 1, "*float")],
    "Integers": [("value", 1, "*int64")],
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for field_name, number, kind in fields:
            label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            field = described.field.add(name=field_name, number=number, label=label)
            if (kind := kind.lstrip("*")) in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])


_CLASSES = _classes()


def string_of(tensor: bytes) -> bytes:
    """The value of a scalar string's TensorProto."""
    parsed = _CLASSES["Tensor"].FromString(tensor)
    content: bytes = parsed.content
    start = next((at + 1 for at, byte in enumerate(content) if byte < 0x80), 0)  # Past its length.
    return b"".join(parsed.strings) or content[start:]


def arrays(serialized: bytes) -> traces.Trace:
    """A list has a row for each step, and a value of the context has no dimension.

    Raises ValueError for bytes that are not a trace.
    """
    try:
        found = _context(example := _CLASSES["Example"].FromString(serialized))
        for entry in example.lists.entries:
            if steps := _CLASSES["Steps"].FromString(entry.value).steps:
                values = _values(_CLASSES["Merged"].FromString(entry.value).step)
                width = len(_values(_CLASSES["Feature"].FromString(steps[0])))
                if len(values) != len(steps) * width:
                    raise ValueError(f"the steps of {_text(entry.key)} differ in length")
                found[_text(entry.key)] = values if width == 1 else values.reshape(len(steps), -1)
    except message.DecodeError:
        raise ValueError("it is not a tf.train.SequenceExample") from None
    return found


def cost_saved(serialized: bytes) -> float | None:
    """By a trace's compile, against the default one. None if its context does not say."""
    about = _context(_CLASSES["Example"].FromString(serialized))
    for kind in ("cost", "size"):
        if f"default_{kind}" in about and f"policy_{kind}" in about:
            return float(about[f"default_{kind}"] - about[f"policy_{kind}"])
    return None


def _context(example: Any) -> traces.Trace:
    found = {}
    for entry in example.context.entries:
        name, values = _text(entry.key), _values(_CLASSES["Feature"].FromString(entry.value))
        is_scalar = len(values) == 1 and name not in traces.CALL_SITE
        found[name] = values.reshape(()) if is_scalar else values
    return found


def _values(feature: Any) -> np.ndarray:
    if feature.HasField("texts"):
        return np.array(list(map(_text, feature.texts.value)), object)
    if feature.HasField("floats"):
        return np.array(feature.floats.value[:], np.float32)
    return np.array(feature.integers.value[:], np.int64)


def _text(value: bytes) -> str:
    return value.decode(errors="backslashreplace")
