"""No function comes to run code for a feature of the processor that it did without.

Firmware turns its floating-point unit on by hand, and a program may call one file's code only once
it has seen that the processor can run it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from compiler_opt.binary.call_graph import Function
from compiler_opt.binary.image import Atom
from compiler_opt.llvm.objects import relocations
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

GUARD = "processor"
# An instruction that needs the floating-point or vector unit, as "mnemonic operands".
_X86_FLOATING = r"f(?!s:)|.*\b[xyz]?mm\d"
_FLOATING = {
    relocations.ARM: r"v|f(ld|st)m",
    relocations.AARCH64: r"\S+ .*\b[bhsdqvz]\d+\b",
    relocations.RISCV: r"(c\.)?f(?!ence)|v",
    relocations.X86_64: _X86_FLOATING,
    relocations.I386: _X86_FLOATING,
}
_MAY_TURN_IT_ON = re.compile(r"isb|dsb|v?msr|mcr|csr[rws]|.*\bcr[04]\b")


def check(pair: Comparison) -> Iterator[Violation]:
    if pair.has_same_code:
        return
    if not pair.old.image.is_hosted:
        yield from _floating_point(pair)
    if len({source.processor for source in pair.sources.values()}) > 1:
        yield from _other_processors(pair)


def _floating(side: Side, function: Function) -> list[str]:
    pattern = re.compile(_FLOATING[side.image.file.machine])
    return list(filter(pattern.match, side.instructions(function)))


def _on_the_stack(side: Side, function: Function) -> int:
    """Its floating-point saves and spills, which the compiler may put ahead of any barrier."""
    return sum(bool(re.match(r"vpush|.*\b[er]?sp\b", each)) for each in _floating(side, function))


def _floating_point(pair: Comparison) -> Iterator[Violation]:
    own_before, own_after = (
        {function for function in side.graph.functions if _floating(side, function)}
        for side in (pair.old, pair.new)
    )
    before, after = pair.old.above(own_before), pair.new.above(own_after)
    for old, new in pair.successors.items():
        helpers = pair.with_new_helpers(new)
        called = {callee for helper in helpers for callee in helper.calls} - {*helpers}
        gains = old not in own_before and new in own_after
        # A callee that gains the unit answers for that itself.
        ready = (c for c in called if c in after and pair.predecessors.get(c) in before)
        gains |= old not in before and (any(ready) or not own_after.isdisjoint(helpers))
        if new in own_after and any(map(_MAY_TURN_IT_ON.match, pair.new.instructions(new))):
            gains |= _on_the_stack(pair.new, new) > _on_the_stack(pair.old, old)
        if gains:
            detail = "would use the floating-point unit where it did not, and that may be off"
            yield pair.changed(GUARD, old, detail, own_before)


def _processors(pair: Comparison, side: Side, atom: Atom) -> set[frozenset[str]]:
    """Those for which an atom may have been compiled. None is known of a prebuilt library."""
    units = {atom.unit} if atom.unit else side.bitcode_units
    processors = {pair.sources[unit].processor for unit in units & pair.sources.keys()}
    if len(processors) < 2:
        return processors
    return {pair.sources[unit].processor for unit in pair.units(atom) & pair.sources.keys()}


def _other_processors(pair: Comparison) -> Iterator[Violation]:
    """Of an inline function's copies, the linker keeps the first, whatever it was compiled for."""
    for atom, function in pair.new.functions.items():
        earlier = pair.predecessors.get(function)
        was = earlier.atom if earlier else None
        if was and not was.is_shared and pair.old.users.get(was):
            continue
        own = _processors(pair, pair.new, atom)
        is_same_copy = was and _processors(pair, pair.old, was) == own
        knew_it = pair.old.above({earlier}) if earlier and is_same_copy else set()
        for caller in pair.new.graph.callers.get(function, ()):
            if caller.atom and pair.predecessors.get(caller) not in knew_it:
                if own and len(own | _processors(pair, pair.new, caller.atom)) > 1:
                    detail = f"would call a {atom.name} that was compiled for another processor"
                    remedies = [*pair.leaving(caller.atom), *pair.leaving(atom)]
                    yield pair.violation(GUARD, caller.atom, detail, remedies, atom)
