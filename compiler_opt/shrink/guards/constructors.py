"""Constructors and destructors run in the order in which they did."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

from compiler_opt.binary.image import Atom
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

GUARD = "meaning"
_TABLES = ((".preinit_array", ".init_array", ".ctors"), (".fini_array", ".dtors"))
# What a constructor may take from a library, and still have no effect that another could see.
_PRIVATE = re.compile(
    r"__cxa_(atexit|guard_\w+|begin_catch|end_catch|rethrow|pure_virtual)|__gxx_personality_v0"
    r"|_Unwind_Resume|__stack_chk_fail|_GLOBAL_OFFSET_TABLE_|\.rodata|mem(cpy|set|move|cmp|chr)"
    r"|str(len|cmp)|bcmp|_Z(nw|na|dl|da).*|_ZSt\d+(__throw_|terminate|_Rb_tree_).*|_ZT[IVS].*"
    r"|_ZNK?St(8ios_base4Init|(7__cxx11|3__1)12basic_string|aI).*"
)
_Entry = tuple[str, Atom]  # The table in the binary, and the function.


def _entries(side: Side, outputs: tuple[str, ...]) -> list[_Entry]:
    """A script may gather the tables into a section of another name."""
    kinds = {name[1:] for name in outputs}
    tables = sorted((a for a in side.image.atoms if a.kind in kinds), key=lambda a: a.address)
    entries = []
    for table in sorted(tables, key=lambda table: table.source.output):
        # GNU ld reverses an old table as it merges it into the new kind.
        is_reversed = table.kind in ("ctors", "dtors") and table.source.output.endswith("_array")
        targets = [table.sites[at] for at in sorted(table.sites, reverse=is_reversed)]
        entries += [(table.source.output, t) for t in targets if isinstance(t, Atom)]
    return entries


def _footprint(side: Side, start: Atom) -> set[Atom] | None:
    """The variables that a function may touch. None if it may do anything else."""
    reached, seen = [start], {start}
    for atom in reached:
        if atom.is_code and side.functions[atom].at_pointer is not None:
            return None
        for target in side.uses[atom]:
            if isinstance(target, str):
                if not _PRIVATE.fullmatch(target):
                    return None
            elif target not in seen and target.name != "__dso_handle":
                seen.add(target)
                reached.append(target)
    return {a for a in reached if a.is_writable and a.kind != "data.rel.ro" and not a.is_code}


def _independent(side: Side, entries: list[_Entry]) -> set[Atom]:
    """Those whose order cannot matter, as each sets up variables that no other one reaches.

    Linkers take archives' members in different orders. Without an operating system, a constructor
    may write to any address, and so none counts.
    """
    if not side.image.is_hosted:
        return set()
    counts = collections.Counter(a for _, start in entries for a in side.below(start))
    legacy = {
        target
        for table in side.image.atoms
        if table.kind in ("ctors", "dtors")
        for target in table.sites.values()
    }
    return {
        start
        for _, start in entries
        if start not in legacy and (touched := _footprint(side, start)) is not None
        if all(counts[variable] == 1 for variable in touched)
    }


def check(pair: Comparison) -> Iterator[Violation]:
    for outputs in _TABLES:
        before, after = _entries(pair.old, outputs), _entries(pair.new, outputs)
        if _first_difference(pair, before, after) is None:
            continue
        independent = _independent(pair.old, before)
        free = {atom.name for atom in independent}
        free -= {atom.name for _, atom in before if atom not in independent}
        before, after = ([e for e in side if not e[1].names <= free] for side in (before, after))
        if _first_difference(pair, before, after) is not None:
            yield from _violations(pair, before, after)


def _is_same(pair: Comparison, old: _Entry, new: _Entry) -> bool:
    return old[0] == new[0] and new[1] in pair.new.counterparts(old[1])


def _first_difference(pair: Comparison, before: list[_Entry], after: list[_Entry]) -> int | None:
    for at, (old, new) in enumerate(zip(before, after, strict=False)):
        if not _is_same(pair, old, new):
            return at
    return None if len(before) == len(after) else min(len(before), len(after))


def _violations(pair: Comparison, before: list[_Entry], after: list[_Entry]) -> Iterator[Violation]:
    """LTO runs some at compile time, and puts the rest together in one place among the others."""
    gone = [old for old in before if not any(_is_same(pair, old, new) for new in after)]
    for _, atom in gone:
        detail = "would no longer run as the program starts or ends"
        is_there = pair.counterpart(atom)
        remedies = [pair.link_without("lld")] if is_there else pair.leaving(atom)
        yield pair.violation(GUARD, atom, detail, [*remedies, *pair.leaving(atom)])
    if gone:
        return
    at = _first_difference(pair, before, after) or 0
    if at == len(before):
        atom = after[at][1]
        yield pair.violation(GUARD, atom, "would come to run at the start", pair.leaving(atom))
        return
    atom, other = before[at][1], after[min(at, len(after) - 1)][1]
    remedies = [
        *pair.leaving(atom, groups=["lto"]),
        *pair.leaving(*(entry[1] for entry in before[at:]), groups=["lto"]),
        pair.link_without("lld"),
    ]
    yield pair.violation(GUARD, atom, f"would run after {other.name}, and not before", remedies)
