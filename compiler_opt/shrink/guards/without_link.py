"""What can be guarded when there is no build to run, from objects and from a binary's symbols."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Mapping, Set

from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.image import Image, base_name
from compiler_opt.compiling import compiled
from compiler_opt.llvm import objects
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.guards import settings, stack
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.screen.recursion import Node, node

_Modules = Mapping[str, compiled.CompiledModule]


def known(binaries: Iterable[str]) -> screen.Known:
    """A function is placed if it is not in the output section that has most of them."""
    placed, replaceable = set[str](), set[str]()
    for path in filter(objects.is_elf, filter(os.path.isfile, binaries)):
        image = Image(path)
        functions = [atom for atom in image.atoms if atom.is_code]
        counts = collections.Counter(atom.source.output for atom in functions)
        usual = ".text" if ".text" in counts else max(counts, key=counts.__getitem__, default="")
        elsewhere = (image.symbols_in[output] for output in counts.keys() - {usual})
        placed |= {s.name for symbols in elsewhere for s in symbols if s.type == elf_file.FUNCTION}
        if ".interp" not in image.outputs:
            strong = (each for each in image.exports.values() if each.binding == 1)
            replaceable |= {each.name for each in strong if each.type == elf_file.FUNCTION}
    return screen.Known(placed, replaceable)


def _functions(modules: _Modules, plain: _Modules, frameless: Set[str]) -> dict[Node, Function]:
    """From the inliner's records, which have every direct call that it saw in a plain compile."""
    functions: dict[Node, Function] = {}
    for module, code in modules.items():
        for name in code.frames.keys() & code.pieces.keys():
            function = functions.setdefault(node(module, code, name), Function(base_name(name)))
            function.frame = max(function.frame, code.frames[name])
    for module, code in modules.items():
        for name, piece in code.pieces.items():
            if (caller := functions.get(node(module, code, name))) is None:
                # A function's own sections, such as its unwind data, end with its name.
                for target in (each for each in piece.references if not name.endswith(f".{each}")):
                    functions.get(node(module, code, target), Function("")).is_taken = True
                continue
            for part in compiled.inlined_into(code, [name]):
                decided = code.calls.get(part, ())
                gone = {c.callee for c in decided} - {c.callee for c in decided if not c.inlined}
                for target in {*plain[module].callees.get(part, ())} - gone:
                    if callee := functions.get(node(module, code, target)):
                        caller.add_call(callee, 0 if name in frameless else caller.frame)
    return functions


def stack_violations(
    plain: _Modules, trial: _Modules, limits: settings.Guards, is_hosted: bool, held: Set[str]
) -> Iterator[Violation]:
    """The roots whose depth by direct calls grows by more than the allowance.

    `held` are the functions that make no tail calls now. All their calls may have been such.
    """
    old, new = _functions(plain, plain, held), _functions(trial, plain, set())
    before, after = CallGraph(old.values()), CallGraph(new.values())
    frames = {new[key]: old[key].frame for key in old.keys() & new.keys() if key[1] not in held}
    roots = set(before.roots)
    for key in sorted(key for key in old.keys() & new.keys() if old[key] in roots):
        depth = before.depths[old[key]]
        spare = limits.stack_allowance(depth.direct, is_hosted, by_rules=True)
        if found := stack.overrun(depth, after, new[key], spare):
            detail, ways = found
            deep = (function for way in ways for function in way.functions)
            growths = {function: function.frame - frames.get(function, 0) for function in deep}
            names = {function.name for function in stack.most_grown(growths, ways)}
            yield Violation(stack.GUARD, key[1], detail, functions=names)
