"""The hidden part of a user's network, as a list of operations that NumPy or TensorFlow runs.

The user's function is called once, on a `Value` that records what is done to it. From then on only
the record is needed, so a policy holds no code, and runs where the function is not installed.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from compiler_opt import errors

# Each is a name, then its arguments. Value 0 is the input, and step N gives value N + 1.
Graph = tuple[tuple[Any, ...], ...]

_UNARY = ("negative", "absolute", "square", "sqrt", "exp", "log", "tanh", "sin", "cos")
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_ALLOWED = (
    "A network may use dense(), relu(), sigmoid(), mean(), [..., a:b], + - * /, np.concatenate, "
    f"and NumPy's {', '.join(_UNARY[1:] + _BINARY[4:])}."
)


class Design(NamedTuple):
    """A graph, the shape of each of its kernels, and the width of its result."""

    graph: Graph
    shapes: list[tuple[int, int]]
    width: int


def _refuse(what: str) -> NoReturn:
    raise errors.TrainingError(f"Train.network {what}. {_ALLOWED}")


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """`width` numbers for each decision. Every operation works along those."""

    def __init__(self, design: tuple[list[Any], list[Any]], width: int) -> None:
        self._design, self._index, self.width = design, len(design[0]), width

    def _then(self, width: int, *step: Any) -> Value:
        self._design[0].append(step)
        return Value(self._design, width)

    def dense(self, units: int) -> Value:
        """A new layer of weights, with a bias."""
        if not isinstance(units, numbers.Integral) or units < 1:
            _refuse(f"has a layer of {units!r} units")
        self._design[1].append((self.width, int(units)))
        return self._then(int(units), "dense", self._index)

    def relu(self) -> Value:
        return self._then(self.width, "relu", self._index)

    def sigmoid(self) -> Value:
        half: Any = 0.5 * self
        return 0.5 + 0.5 * np.tanh(half)

    def mean(self) -> Value:
        """One number for each decision."""
        return self._then(1, "mean", self._index)

    def __getitem__(self, key: Any) -> Value:
        part = key[1] if isinstance(key, tuple) and len(key) == 2 and key[0] is ... else None
        columns = range(self.width)[part] if isinstance(part, slice) else range(0)
        if not columns or columns.step != 1:
            _refuse(f"takes the part {key!r} of {self.width} numbers")
        return self._then(len(columns), "slice", self._index, columns.start, columns.stop)

    def __array_ufunc__(self, ufunc: Any, method: str, *given: Any, **options: Any) -> Value:
        name = ufunc.__name__
        if options.get("out", (self,))[0] is self:
            options.pop("out", None)  # As `x += y` gives it. The sum is a new value all the same.
        if name not in _UNARY + _BINARY or method != "__call__" or options:
            _refuse(f"uses {name}")
        values = [self._as_value(each) for each in given]
        if len(widths := {value.width for value in values} - {1}) > 1:
            _refuse(f"gives {name} values of the widths {min(widths)} and {max(widths)}")
        return self._then(max(widths, default=1), name, *(value._index for value in values))

    def __array_function__(self, function: Any, types: Any, given: Any, options: Any) -> Value:
        axis = given[1] if len(given) > 1 else options.get("axis", -1)
        if function is not np.concatenate or axis != -1:
            _refuse(f"uses {function.__name__}, or an axis that is not -1")
        if not all(isinstance(part, Value) for part in given[0]):
            _refuse("joins something that does not come from its input")
        indices = (part._index for part in given[0])
        return self._then(sum(part.width for part in given[0]), "concatenate", *indices)

    def __array__(self, *given: Any, **options: Any) -> NoReturn:
        _refuse("takes its input for an array or a tensor")

    def __bool__(self) -> NoReturn:
        _refuse("branches on its input")

    def _as_value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, numbers.Real) or not np.isfinite(float(operand)):
            _refuse(f"has the constant {operand!r}, which is not one finite number")
        return self._then(1, "constant", float(operand))


def record(network: Callable[[Value], Value], width: int) -> Design:
    """What a function of the user's does with an input of some width."""
    steps: list[Any] = []
    shapes: list[Any] = []
    result = network(Value((steps, shapes), width))
    if not isinstance(result, Value):
        _refuse(f"returns a {type(result).__name__}, and must return its last hidden values")
    used = {result._index}
    for index, (name, *arguments) in reversed(list(enumerate(steps, 1))):
        if index in used and name != "constant":
            used.update(arguments[:1] if name == "slice" else arguments)
        elif name == "dense":  # It would have no gradient.
            _refuse("has a layer that its result does not depend on")
    return Design((*steps, ("result", result._index)), shapes, result.width)


def _operations(tf: Any) -> dict[str, Callable[..., Any]]:
    if tf is None:
        return _NUMPY
    named = {name: getattr(tf.math, name.removesuffix("olute")) for name in _UNARY + _BINARY}
    return named | {
        "relu": tf.nn.relu,
        "result": tf.identity,
        "mean": functools.partial(tf.reduce_mean, axis=-1, keepdims=True),
        "concatenate": lambda *parts: tf.concat(parts, -1),
    }


_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UNARY + _BINARY},
    "relu": lambda values: np.maximum(values, 0),
    "result": lambda values: values,
    "mean": functools.partial(np.mean, axis=-1, keepdims=True),
    "concatenate": lambda *parts: np.concatenate(parts, -1),
}


def run(graph: Graph, rows: Any, layers: Sequence[Any], tf: Any = None) -> Any:
    """The outputs of the last of `layers`, which follows the graph. For tensors, give `tf`."""
    operations, values, remaining = _operations(tf), [rows], list(layers)
    for name, *arguments in graph:
        if name == "dense":
            kernel, bias = remaining.pop(0)
            values.append(values[arguments[0]] @ kernel + bias)
        elif name == "constant":
            values.append(np.float32(arguments[0]))
        elif name == "slice":
            values.append(values[arguments[0]][..., arguments[1] : arguments[2]])
        else:
            # A third argument to one of NumPy's functions would be taken for its output.
            if name in _UNARY + _BINARY and len(arguments) != 1 + (name in _BINARY):
                raise ValueError(f"{name} has {len(arguments)} arguments")
            values.append(operations[name](*(values[index] for index in arguments)))
    ((kernel, bias),) = remaining
    return values[-1] @ kernel + bias
