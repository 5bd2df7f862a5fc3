"""Names a dataset after its graph, so that a different dataset never finds its snapshot.

`Dataset.fingerprint` will not do. It leaves out shuffle seeds, and it varies from call to call for
some graphs, such as one with two filters.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compiler_opt import errors
from compiler_opt.base import progress
from compiler_opt.data.snapshot import manifest, options, remote, runs
from compiler_opt.data.tf_import import tf

# Attributes that hold generated names or describe the machine, as do those that start with "_".
_INCIDENTAL = ("metadata", "shared_name", "config_proto")


def snapshot_name(dataset: Any, path: str, chosen: options.Snapshot) -> str:
    """The directory in `path` that holds this dataset, or will."""

    def stored(name: str) -> manifest.Manifest | None:
        directory = dataclasses.replace(chosen, snapshot_name=name).reader_path(path)
        return runs.committed(directory, remote.file_system_of(directory))

    graph = _graph(dataset)
    unseen = _unseen_state(graph)
    codecs = (chosen.codec, *options.CODECS) if chosen.mode == "read" else (chosen.codec,)
    described = f"{_graph_digest(graph)} {dataset.element_spec}"
    names = [_name(f"{described} {codec}") for codec in codecs]
    if not unseen and (name := next(filter(stored, names), None)):
        return name
    # The name that the first release gave, which says nothing of seeds, state or compression.
    earlier = stored(_name(f"{int(dataset.fingerprint())} {dataset.element_spec}"))
    if unseen:
        raise errors.SnapshotError(
            f"this dataset {unseen}, which a fingerprint cannot see into. Give it a snapshot_name"
            + (f"; {earlier.identity!r} reads what was stored for it earlier." if earlier else ".")
        )
    if earlier and earlier.compression in codecs:
        if not any(node.op.startswith("Shuffle") for node in _all_nodes(graph)):
            return earlier.identity
        if chosen.mode == "read":
            progress.say(f"warning: {earlier.path} does not record the seed that shuffled it.")
            return earlier.identity
    return names[0]


def _name(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:16]


def _graph(dataset: Any) -> Any:
    cause = "it is built inside a tf.function or a graph"
    if tf.executing_eagerly():
        ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
        try:
            serialized = dataset._as_serialized_graph(external_state_policy=ignore)
            return tf.compat.v1.GraphDef.FromString(serialized.numpy())
        except tf.errors.OpError as error:
            cause = error.message.partition("\n")[0]
    raise errors.SnapshotError(f"this dataset has no fingerprint: {cause}. Give a snapshot_name.")


def _all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _unseen_state(graph: Any) -> str | None:
    functions = graph.library.function
    if any("PyFunc" in node.op for node in _all_nodes(graph)):
        return "runs Python code"
    # Hashing a value would not do: it can change between now and the pass that is stored.
    captured = (argument for function in functions for argument in function.signature.input_arg)
    if any(argument.type == tf.resource.as_datatype_enum for argument in captured):
        return "uses a variable or a lookup table"
    return None


def _graph_digest(graph: Any) -> str:
    library = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def function_digest(name: str) -> str:
        if (function := library.get(name)) is None:
            return name
        arguments = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return _digest(arguments, function.node_def, results, function_digest)

    return _digest([], graph.node, [], function_digest)


def _digest(
    arguments: list[str],
    nodes: Sequence[Any],
    results: list[str],
    function_digest: Callable[[str], str],
) -> str:
    """Of a graph or a function's body. Names are generated, so positions stand for them."""
    positions = {name: at for at, name in enumerate([*arguments, *(node.name for node in nodes)])}

    def wiring(sources: Sequence[str]) -> object:
        data = [source.partition(":") for source in sources if not source.startswith("^")]
        control = sorted(positions[source[1:]] for source in sources if source.startswith("^"))
        return [(positions[name], output) for name, _, output in data], control

    digest = hashlib.sha256(repr(wiring(results)).encode())
    for node in nodes:
        digest.update(repr((node.op, wiring(node.input))).encode())
        for key in sorted(node.attr):
            if key.startswith("_") or key in _INCIDENTAL:
                continue
            attribute = node.attr[key]
            if called := [
                each.name for each in (attribute.func, *attribute.list.func) if each.name
            ]:
                value = repr(list(map(function_digest, called))).encode()
            elif attribute.tensor.dtype == tf.resource.as_datatype_enum:
                value = b""  # The handle of a shuffle's generator or of a cache.
            else:
                value = attribute.SerializeToString(deterministic=True)
            digest.update(f"{key} {len(value)} ".encode())
            digest.update(value)
    return digest.hexdigest()
