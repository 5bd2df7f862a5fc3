"""What a linker script or a section attribute placed stays there, whole and in its order."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from compiler_opt.binary.image import Atom, CannotSeeError, Image
from compiler_opt.shrink.guards import roots
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation

GUARD = "placement"
_KINDS = ("text", "rodata", "data", "bss")
_GROUPS = ("lto", "sections", "level")
_SETS_ADDRESS = re.compile(r"--?(T|section-start|image-base|oformat|omagic|nmagic)|-[Nn]$")
_Zone = tuple[str, str]


def usual_zones(image: Image) -> dict[str, _Zone]:
    """Where each kind of section goes, unless the script picks it out."""
    counts: dict[str, collections.Counter[_Zone]] = collections.defaultdict(collections.Counter)
    for atom in image.atoms:
        if not _is_picked(image, atom):
            counts[atom.kind][atom.zone] += len(image.atoms) if atom is image.entry else 1
    return {kind: count.most_common(1)[0][0] for kind, count in counts.items()}


def _is_picked(image: Image, atom: Atom) -> bool:
    source = atom.source
    return atom.has_own_section or bool(
        image.script and image.script.picks(source.file, source.name)
    )


def _heads(side: Side) -> list[Atom]:
    """What hardware or a loader may find by its address, though only the link's order set that."""
    image = side.image
    has_address = image.script or any(map(_SETS_ADDRESS.match, image.inputs.link.command))
    if image.is_hosted or not has_address:
        return []
    first = [atom for atom in image.atoms[:1] if not (image.entry and _only_returns(side, atom))]
    heads = [*first, *filter(None, [image.entry])]
    return [atom for atom in heads if not _offset(image, atom) and not atom.is_zeroed]


def _only_returns(side: Side, atom: Atom) -> bool:
    """Whether it is a function that calls nothing and returns, and so starts no program."""
    try:
        function = side.functions.get(atom)
    except CannotSeeError:
        return False
    if function is None or function.callees or function.holds:
        return False
    return function.has_return and function.at_pointer is None


def _offset(image: Image, atom: Atom) -> int:
    return atom.address - image.outputs[atom.source.output].address


def placed(side: Side) -> list[Atom]:
    """In the order of the map."""
    image, heads = side.image, _heads(side)
    usual = usual_zones(image)
    return [
        atom
        for atom in image.atoms
        if not atom.is_outlined
        if _is_picked(image, atom)
        or atom in heads
        or (image.script and atom.kind in _KINDS and _is_elsewhere(atom, usual[atom.kind]))
    ]


def _is_elsewhere(atom: Atom, usual: _Zone) -> bool:
    """Than the others of its kind. Where most were left to the linker, that shows no purpose."""
    return atom.zone != usual and not atom.is_orphan and usual != (f".{atom.kind}.*", "")


def check(pair: Comparison) -> Iterator[Violation]:
    atoms = placed(pair.old)
    yield from _entry(pair)
    yield from _places(pair, atoms)
    yield from _order(pair, atoms)
    if pair.old.image.script:
        yield from _strays(pair, set(atoms))
    if not pair.has_same_code:
        yield from _users(pair, atoms)
        yield from _calls_out(pair, atoms)


def _where(zone: _Zone) -> str:
    return f"{zone[0]} after {zone[1]}" if zone[1] else zone[0]


def _entry(pair: Comparison) -> Iterator[Violation]:
    old, new = pair.old.image, pair.new.image
    # A library has no entry, but GNU ld gives it the start of its code for one.
    if old.entry and ".dynamic" not in old.outputs or old.entry and ".interp" in old.outputs:
        if not new.entry or old.entry.name not in new.entry.names:
            remedies = pair.leaving(old.entry, groups=_GROUPS)
            yield pair.violation(GUARD, old.entry, "would no longer be the entry", remedies)
    for atom in _heads(pair.old):
        if (now := pair.counterpart(atom)) and _offset(new, now):
            first = next(new.in_order(now.source.output))
            remedies = [*pair.leaving(atom, groups=_GROUPS), *pair.leaving(first, groups=_GROUPS)]
            yield pair.violation(
                GUARD, atom, f"would no longer start {atom.source.output}", remedies
            )


def _places(pair: Comparison, atoms: list[Atom]) -> Iterator[Violation]:
    for atom in atoms:
        now, remedies = pair.counterpart(atom), pair.leaving(atom, groups=_GROUPS)
        if now is None:
            if not atom.has_own_section:  # Else it is a root.
                yield roots.lost(pair, atom, GUARD, f"would go from {_where(atom.zone)}")
        elif others := now.names - atom.names:
            detail = f"would be folded with {min(others)}"
            yield pair.violation(GUARD, atom, detail, [pair.link_without("icf"), *remedies])
        elif now.zone != atom.zone and (pair.old.image.script or now.zone[0] != atom.zone[0]):
            detail = f"would move from {_where(atom.zone)} to {_where(now.zone)}"
            yield pair.violation(GUARD, atom, detail, remedies)


def _order(pair: Comparison, atoms: list[Atom]) -> Iterator[Violation]:
    for zone, group in itertools.groupby(atoms, key=lambda atom: atom.zone):
        members = [(atom, pair.counterpart(atom)) for atom in group]
        present = [(atom, now) for atom, now in members if now and now.zone[0] == zone[0]]
        for (first, first_now), (second, second_now) in itertools.pairwise(present):
            gap = second.address - first.address
            # Nothing may come between the entries of a table.
            is_table = not first.is_code and not second.is_code and gap == first.size
            is_table &= first.has_own_section and second.has_own_section
            gap_now = second_now.address - first_now.address
            if first_now is not second_now and (gap_now < 0 or is_table and gap_now != gap):
                detail = f"would not keep its place after {first.name}, in {_where(zone)}"
                remedies = pair.leaving(first, second, groups=_GROUPS)
                yield pair.violation(GUARD, second, detail, remedies)


def _is_gathered(image: Image, atom: Atom) -> bool:
    """Whether the script takes it with all the others of its kind."""
    return (
        not atom.is_orphan and not _is_picked(image, atom) and atom.source.name == f".{atom.kind}"
    )


def _strays(pair: Comparison, atoms: set[Atom]) -> Iterator[Violation]:
    """Flags rename sections, and the script may then put them elsewhere, or not know them."""
    old, usual = pair.old.image, usual_zones(pair.old.image)
    for atom in filter(lambda atom: atom not in atoms and atom.symbol, old.atoms):
        if (now := pair.counterpart(atom)) is None or now.zone == atom.zone:
            continue
        if atom.is_orphan and now.kind == atom.kind and _is_gathered(pair.new.image, now):
            continue
        # Start-up code sets up only the variables that the script has gathered.
        if now.zone != usual.get(now.kind) or now.is_orphan and now.is_writable:
            if now.kind == atom.kind or now.kind in usual:
                detail = f"would move from {_where(atom.zone)} to {_where(now.zone)}"
                remedies = [*pair.leaving(atom, groups=_GROUPS), pair.link_without("icf")]
                yield pair.violation(GUARD, atom, detail, remedies)
    if not (old.script and old.script.is_whole):
        return
    named, zones = {*old.script.outputs, *old.outputs}, {atom.zone for atom in old.atoms}
    for now in pair.new.image.atoms:
        if now.source.output in named or now.zone in zones:
            continue
        detail = f"would be in {now.source.output}, which the linker script does not place"
        users = [] if now.symbol else pair.new.users.get(now, [])
        yield pair.violation(GUARD, now, detail, pair.leaving(now, *users, groups=_GROUPS), *users)


def _users(pair: Comparison, atoms: list[Atom]) -> Iterator[Violation]:
    for atom in filter(lambda atom: atom.unit in pair.changed_units, atoms):
        if atom.is_code:
            lost = [user for user in pair.lost_users(atom) if user.zone != atom.zone]
            if lost and not pair.is_noinline(atom):
                detail = f"would be inlined out of {_where(atom.zone)}, into {lost[0].name}"
                remedies = [pair.noinline(atom), *pair.leaving(atom)]
                yield pair.violation(GUARD, atom, detail, remedies, *lost)
        elif atom.has_own_section or not atom.is_writable:
            # No count of references shows that one field was folded into a reader.
            readers = [user for user in pair.old.users.get(atom, ()) if user.is_code]
            if not pair.enters_lto(atom):
                readers = [r for r in pair.lost_users(atom) if r.unit in (atom.unit, "")]
                readers = readers if not atom.is_writable or not atom.is_global else []
            if readers and pair.counterpart(atom):
                detail = f"is in {atom.source.name}, and {readers[0].name} might no longer read it"
                yield pair.violation(GUARD, atom, detail, pair.leaving(atom), *readers)


def _calls_out(pair: Comparison, atoms: list[Atom]) -> Iterator[Violation]:
    """Code in RAM may be there because nothing else can be read while it runs."""
    usual = usual_zones(pair.old.image).get("text")
    zones = {atom.zone for atom in atoms if atom.is_code} - {usual}
    allowed: dict[_Zone, set[str]] = collections.defaultdict(set)
    for atom in filter(lambda atom: atom.is_code and atom.zone in zones, atoms):
        allowed[atom.zone] |= set(_outward(pair.old.uses[atom], atom))
    for now in filter(lambda a: a.is_code and a.zone in zones, pair.new.image.atoms):
        before = [atom for atom in pair.old.counterparts(now) if atom.zone == now.zone]
        known = allowed[now.zone]
        if before:
            known = {name for atom in before for name in _reached_outside(pair, atom)}
        targets = [*pair.new.uses[now], *now.sites.values()]
        if new := set(_outward(targets, now)) - known:
            detail = f"is in {_where(now.zone)}, and would come to refer to {min(new)}"
            yield pair.violation(GUARD, now, detail, pair.leaving(*before or [now]))


def _reached_outside(pair: Comparison, start: Atom) -> Iterator[str]:
    """By a function, or by those beside it that it calls and so may absorb."""
    inside = [start]
    for atom in inside:
        yield from _outward([*pair.old.uses[atom], *atom.sites.values()], atom)
        targets = (target for target in pair.old.uses[atom] if isinstance(target, Atom))
        inside += [t for t in targets if t.is_code and t.zone == atom.zone and t not in inside]


def _outward(targets: Iterable[Atom | str], user: Atom) -> Iterator[str]:
    """Data is known by its section, since flags merge and rename it."""
    for target in targets:
        if isinstance(target, str):
            yield target
        elif target.zone[0] != user.zone[0] or target.is_code and target.zone != user.zone:
            if target.is_code:
                yield from ["outlined code"] if target.is_outlined else target.names
            else:
                yield ".rodata" if not target.is_writable else f".{target.kind.lstrip('.')}"
