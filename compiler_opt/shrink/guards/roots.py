"""What the shipped binary holds on purpose stays, though no code refers to it."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from compiler_opt.binary.binary_match import SECURE_ENTRY
from compiler_opt.binary.image import Atom
from compiler_opt.shrink.guards.comparison import Comparison, Violation
from compiler_opt.shrink.guards.repair import Fix, Repair
from compiler_opt.shrink.plan import scope

GUARD = "roots"


def check(pair: Comparison) -> Iterator[Violation]:
    old, new = pair.old.image, pair.new.image
    referred = {target for atom in old.atoms for target in atom.sites.values()}
    sections = collections.Counter((a.origin, a.source) for a in old.atoms)
    for atom in old.atoms:
        gateways = {name for name in atom.names if name.startswith(SECURE_ENTRY)}
        if gateways - new.named.keys():
            remedies = [*pair.leaving(atom), pair.link_without("gc-sections")]
            yield pair.violation(GUARD, atom, "would lose its secure gateway", remedies)
        if atom.is_outlined or pair.counterpart(atom):
            continue
        if atom.has_own_section:
            yield lost(pair, atom, GUARD, f"would go from the section {atom.source.name}")
        elif _is_marked(pair, atom):
            yield lost(pair, atom, GUARD, "is marked `used`, and would go")
        elif (
            atom.unit not in pair.sources and atom.unit and not atom.is_code and not atom.is_global
        ):
            # No compiler emits such a variable unless it is marked, and no one assembles one idly.
            is_alone = sections[atom.origin, atom.source] == 1 or atom.symbol
            is_idle = atom not in referred and atom.kind in ("rodata", "data")
            if is_idle and is_alone and not atom.is_zeroed:
                yield lost(pair, atom, GUARD, "is there for no code to read, and would go")
    # Two entries of a table may have one name, or none.
    before, after = _own_data(old.atoms), _own_data(new.atoms)
    for section, atoms in before.items():
        if sum(a.size for a in after[section]) < sum(a.size for a in atoms):
            if all(map(pair.counterpart, atoms)):
                keep = {Repair(Fix.KEEP_SECTION, old.path, section)}
                remedies = [keep, *pair.leaving(*atoms)]
                yield pair.violation(
                    GUARD, atoms[0], f"is in {section}, which would shrink", remedies
                )


def _own_data(atoms: list[Atom]) -> dict[str, list[Atom]]:
    by_section = collections.defaultdict(list)
    for atom in filter(lambda atom: atom.has_own_section and not atom.is_code, atoms):
        by_section[atom.source.name].append(atom)
    return by_section


def _is_marked(pair: Comparison, atom: Atom) -> bool:
    units = [atom.unit] if atom.unit else pair.old.bitcode_units
    marks = [pair.sources[unit].used for unit in units if unit in pair.sources]
    if None in marks and atom.symbol:  # Then any that nothing uses may be.
        return not pair.old.users.get(atom)
    return any(atom.names & (names or set()) for names in marks)


def lost(pair: Comparison, atom: Atom, guard: str, detail: str) -> Violation:
    """For an atom that is gone. If the link discarded it, the link can be told to keep it."""
    path, keep = pair.old.image.path, set[Repair]()
    discarded = [
        (section, symbol)
        for origin, section, symbol in pair.new.image.definitions.get(atom.name, ())
        if origin.unit in (atom.unit, "") or not atom.unit
    ]
    for section, symbol in discarded:
        if symbol.binding and scope.is_safe_name(symbol.name):
            keep.add(Repair(Fix.KEEP_SYMBOL, path, symbol.name))
        elif scope.is_safe_name(section):
            keep.add(Repair(Fix.KEEP_SECTION, path, section))
    if not atom.symbol and scope.is_safe_name(atom.source.name):
        keep.add(Repair(Fix.KEEP_SECTION, path, atom.source.name))
    if discarded:
        remedies = [keep, pair.link_without("gc-sections")]
    else:
        callers = pair.old.users.get(atom, []) if atom.is_code else []
        # Under LTO a script can no longer pick it by its file, inlined or not.
        may_stay = callers and (atom.has_own_section or not pair.enters_lto(atom))
        remedies = [keep, pair.noinline(atom) if may_stay else set(), *pair.leaving(atom)]
    return pair.violation(guard, atom, detail, remedies)
