"""Start-up code gains no use of code or constants that it has yet to copy into RAM."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from compiler_opt.base import graphs
from compiler_opt.binary.call_graph import Function
from compiler_opt.binary.image import Atom
from compiler_opt.shrink.guards import placement
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

_CONSTANTS = "constants"


def check(pair: Comparison) -> Iterator[Violation]:
    image = pair.old.image
    if pair.has_same_code or image.is_hosted or not (entry := pair.old.start):
        return
    for name, header in image.outputs.items():
        # An entry that is copied too is a loader's to copy.
        is_copied = image.file.load_address(header) != header.address
        if is_copied and entry.atom and entry.atom.source.output != name:
            yield from _early_uses(pair, entry, name)


def _uses(side: Side, functions: Iterable[Function], output: str) -> collections.Counter[str]:
    """Of what is in an output section and is not a variable. Flags merge and rename constants."""
    has_constants = placement.usual_zones(side.image).get("rodata", ("",))[0] == output
    counts = collections.Counter[str]()
    for function in functions:
        for target, count in side.uses[function.atom].items() if function.atom else ():
            if isinstance(target, str):
                counts[_CONSTANTS] += count * (has_constants and target == ".rodata")
            elif target.source.output == output and (target.is_code or not target.is_writable):
                counts[target.name if target.is_code else _CONSTANTS] += count
    return counts


def _copiers(side: Side, output: str) -> set[Function]:
    """The functions that know a section's bounds, themselves or through a table."""
    header = side.image.outputs[output]
    span = range(header.address, header.address + header.size + 1)
    bounds = {symbol.name for symbol in side.image.symbols if symbol.value in span}
    users = [user for name in bounds for user in side.users.get(name, ())]
    users += [
        reader for table in users if not table.is_code for reader in side.users.get(table, ())
    ]
    return {side.functions[user] for user in users if user.is_code}


def _early(side: Side, entry: Function, output: str) -> set[Function]:
    """The functions that may run before a section is copied.

    `main` runs after that, and so must whatever leads into the section, unless it leads to the
    copying too. If the copying cannot be found, any function may be early.
    """
    inside = {f for atom, f in side.functions.items() if atom.source.output == output}
    copying = side.above(_copiers(side, output))
    late = side.above(inside) | {*side.graph.named.get("main", ())} if copying else inside
    beyond = late - copying | inside
    return graphs.reachable([entry], lambda function: function.calls.keys() - beyond)


def _early_uses(pair: Comparison, entry: Function, output: str) -> Iterator[Violation]:
    atoms: list[Atom] = [*pair.old.image.in_order(output), *pair.new.image.in_order(output)]
    if all(atom.is_writable and not atom.is_code for atom in atoms):
        return
    early = _early(pair.old, entry, output)
    late = set(pair.old.graph.functions) - early
    for old in filter(early.__contains__, pair.successors):
        helpers = [
            f
            for f in pair.with_new_helpers(pair.successors[old])
            if f.atom and not f.atom.is_outlined
        ]
        if gained := _uses(pair.new, helpers, output) - _uses(pair.old, [old], output):
            detail = f"may run before {output} is copied, and would come to use {min(gained)} there"
            yield pair.changed(placement.GUARD, old, detail, late)
