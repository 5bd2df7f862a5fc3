"""The link means what it did: each name has its definition, and each call goes where it went."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from compiler_opt.base import graphs
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm.objects import versions
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation
from compiler_opt.shrink.guards.repair import Fix, Repair
from compiler_opt.shrink.plan import scope

GUARD = "meaning"
NOT_EXPORTED = "would no longer be exported"
_START_UP = frozenset(("_init", "_fini", "_start", "_IO_stdin_used", "data_start", "__data_start"))
_BINDS_LOCALLY = re.compile(r"--?Bsymbolic")
# Loading one of these does nothing that a program which takes no symbol from it could notice.
_RUNTIMES = re.compile(r"lib(m|c|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?|unwind)\.so.*|ld-.*")
# LLVM removes an allocation that nothing reads, though a wrapper may count it or make it fail.
_ALLOCATES = re.compile(r"\w*alloc|free|strn?dup|\w*memalign|_Z(nw|na|dl|da).*")


def check(pair: Comparison) -> Iterator[Violation]:
    yield from _definitions(pair)
    yield from _members(pair)
    yield from _libraries(pair)
    yield from _exports(pair)
    yield from _versions(pair)
    yield from _zeroed(pair)
    if pair.old.image.wrapped:
        yield from _wraps(pair)
    if not pair.has_same_code:
        yield from _interposition(pair)


def _definitions(pair: Comparison) -> Iterator[Violation]:
    old, new = pair.old.image, pair.new.image
    is_same_linker = old.link.is_lld == new.link.is_lld
    for atom in filter(lambda atom: atom.is_global and not atom.is_shared, old.atoms):
        now, remedies = pair.counterpart(atom), pair.leaving(atom, groups=["lto"])
        if atom.symbol in new.externals:
            yield pair.violation(GUARD, atom, "would come from a library instead", remedies)
        elif now and now.unit and atom.unit and now.unit != atom.unit and now.name == atom.name:
            if not any(d[0].unit == atom.unit and not d[2].binding > 1 for d in _rivals(new, atom)):
                detail = (
                    f"would come from {_short(now.origin.name)}, not {_short(atom.origin.name)}"
                )
                yield pair.violation(GUARD, atom, detail, pair.leaving(atom, now, groups=["lto"]))
        elif atom.is_weak and not is_same_linker and pair.enters_lto(atom):
            # The first that is loaded wins, and LTO does not say which that was.
            if len(rivals := {d[0].unit for d in _rivals(old, atom)}) > 1:
                remedies = [{Repair(Fix.WITHOUT, unit, "lto") for unit in rivals}]
                yield pair.violation(GUARD, atom, "might have another weak definition", remedies)
    for now in filter(lambda atom: atom.symbol in old.externals and atom.is_global, new.atoms):
        if not now.is_shared:
            detail = f"would come from {_short(now.origin.name) or 'LTO'}, and did not"
            yield pair.violation(GUARD, now, detail, pair.leaving(now))


def _rivals(image: Image, atom: Atom) -> list:
    return [
        definition for definition in image.definitions.get(atom.name, ()) if definition[2].binding
    ]


def _short(path: str) -> str:
    return os.path.basename(path)


def _members(pair: Comparison) -> Iterator[Violation]:
    """What LTO does with a member that only one of the links takes cannot be seen."""
    before = {each.unit for each in pair.old.image.inputs.loaded}
    after = {each.unit: each for each in pair.new.image.inputs.loaded}
    for unit in sorted(pair.new.bitcode_units - before):
        remedies = [{Repair(Fix.WITHOUT, unit, "lto")}]
        detail = "would be linked, and was not"
        yield Violation(GUARD, _short(after[unit].name), detail, {unit}, remedies)
    for atom in pair.old.image.atoms:
        if atom.is_global and not atom.is_shared and atom.unit and atom.unit not in after:
            if pair.counterpart(atom) or pair.old.users.get(atom) and atom.unit in pair.sources:
                users = [
                    u for u in pair.old.users.get(atom, ()) if u.unit in pair.new.bitcode_units
                ]
                if users and any(atom.symbol.encode() in after[u.unit].content for u in users):
                    detail = f"would no longer come from {_short(atom.origin.name)}"
                    yield pair.violation(GUARD, atom, detail, [pair.link_without("lld")])


def _libraries(pair: Comparison) -> Iterator[Violation]:
    before, after = (
        [name for name in side.image.file.needed_libraries() if not _RUNTIMES.fullmatch(name)]
        for side in (pair.old, pair.new)
    )
    if before != after:
        name = min(set(before) ^ set(after), default=before[0] if before else "")
        detail = "would not be loaded as it was"
        yield Violation(GUARD, name, detail, remedies=[pair.link_without("gc-sections")])


def _exports(pair: Comparison) -> Iterator[Violation]:
    old, now = pair.old.image, pair.new.image.exports
    for name, symbol in old.exports.items():
        atoms = old.named.get(name, [])
        is_lost = name not in now or now[name].visibility != symbol.visibility
        if (
            atoms
            and is_lost
            and name not in _START_UP
            and _is_relied_on(pair, atoms[0], symbol.binding)
        ):
            keep = {Repair(Fix.KEEP_SYMBOL, old.path, name)} if scope.is_safe_name(name) else set()
            remedies = [keep, *pair.leaving(atoms[0])]
            yield Violation(GUARD, name, NOT_EXPORTED, pair.units(*atoms), remedies)


def _is_relied_on(pair: Comparison, atom: Atom, binding: int) -> bool:
    """Any copy of an inline function will do. Vtables and variables are compared by address."""
    if atom.is_shared or binding > 1 and not atom.unit:
        return not atom.is_code and bool(pair.counterpart(atom))
    return True


def _versions(pair: Comparison) -> Iterator[Violation]:
    before, after = (versions.by_symbol(side.image.file) for side in (pair.old, pair.new))
    for name in sorted(before.keys() & {*after, *pair.new.image.exports}):
        if (now := after.get(name, set())) != before[name]:
            was, will = (", ".join(sorted(each)) or "none" for each in (before[name], now))
            spellings = [name, *(name + version for version in before[name])]
            users = [user for each in spellings for user in pair.old.users.get(each, ())]
            atoms = [*pair.old.image.named.get(name, ()), *users]
            remedies = [*pair.leaving(*atoms, groups=["lto"]), pair.link_without("lld")]
            detail = f"would have the version {will}, not {was}"
            yield Violation(GUARD, name, detail, pair.units(*atoms), remedies)


def interposable(image: Image) -> list[Atom]:
    """The functions of a shared library that a program may replace with its own."""
    command = image.link.command
    if not {"-shared", "--shared", "-Bshareable"} & {*command}:
        return []
    if any(map(_BINDS_LOCALLY.match, command)):
        return []
    return [
        atom
        for name, symbol in image.exports.items()
        if symbol.binding == 1 and not symbol.visibility
        for atom in image.named.get(name, ())
        if atom.is_global and atom.name == name
    ]


def _interposition(pair: Comparison) -> Iterator[Violation]:
    for atom in interposable(pair.old.image):
        users = [user for user in pair.old.users.get(atom, ()) if user.is_code]
        repairs = {Repair(Fix.INTERPOSABLE, unit) for unit in pair.units(atom)}
        # LTO draws conclusions from a body, such as what it returns, even where the call stays.
        seen_by = [u for u in users if u.unit != atom.unit and pair.enters_lto(u)]
        if pair.enters_lto(atom) and seen_by and not repairs <= pair.repairs:
            detail = f"can be replaced by a program, which {seen_by[0].name} would not notice"
            remedies = [repairs, *pair.leaving(atom)]
            yield pair.violation(GUARD, atom, detail, remedies, *seen_by)
        elif atom.is_code and atom.unit in pair.changed_units:
            if (lost := _bypassing(pair, atom)) and not pair.is_noinline(atom):
                detail = f"can be replaced by a program, and {lost[0].name} would not call that"
                remedies = [pair.noinline(atom), *pair.leaving(atom)]
                yield pair.violation(GUARD, atom, detail, remedies, *lost)


def _bypassing(pair: Comparison, callee: Atom) -> list[Atom]:
    """Only a caller that sees the body can inline it. Any other's call was merged, or has moved."""

    def is_in_lto(atom: Atom) -> bool:
        return pair.enters_lto(atom) or not atom.unit

    lost = [
        user
        for user in pair.lost_users(callee)
        if user.unit == callee.unit or user.is_shared or is_in_lto(user) and is_in_lto(callee)
    ]
    is_protected = Repair(Fix.INTERPOSABLE, callee.unit) in pair.repairs and is_in_lto(callee)
    if not (lost and is_protected and (now := pair.counterpart(callee))):
        return lost
    above = graphs.reachable([now], lambda atom: pair.new.users.get(atom, ()))
    hosts = {u: {own} if (own := pair.counterpart(u)) else pair.hosts(u) for u in lost}
    return [user for user in lost if not hosts[user] <= above]


def _zeroed(pair: Comparison) -> Iterator[Violation]:
    """Start-up code may copy .data and clear nothing, and RAM may be meant to outlast a reset."""
    for atom in pair.old.image.atoms:
        if atom.symbol and atom.is_writable and not atom.is_code:
            writable = [now for now in pair.new.counterparts(atom) if now.is_writable]
            writable = [now for now in writable if now.kind != "data.rel.ro"]
            twins = (twin.is_zeroed for twin in pair.old.image.named[atom.name])
            if {now.is_zeroed for now in writable} - set(twins):
                places = (".bss", ".data") if atom.is_zeroed else (".data", ".bss")
                detail = "would move from {} to {}".format(*places)
                yield pair.violation(GUARD, atom, detail, pair.leaving(atom))


def _wraps(pair: Comparison) -> Iterator[Violation]:
    old = pair.old.image
    for name in sorted(old.wrapped):
        for atom in filter(lambda atom: atom.unit in pair.sources, old.named.get(name, ())):
            # Linkers differ on calls from the file that has the definition, and LTO hides them.
            own = [user for user in old.atoms if user.unit == atom.unit and user is not atom]
            bypassing = [
                user
                for user in pair.old.users.get(atom, ())
                if user in own and user.name != f"__wrap_{name}"
            ]
            real = pair.counterpart(atom)
            survivors = filter(None, map(pair.counterpart, bypassing))
            is_caught = any(
                _calls_wrapper(pair, u, name) and real not in pair.new.uses[u] for u in survivors
            )
            if own and pair.enters_lto(atom) or is_caught:
                remedies = [*pair.leaving(atom), pair.link_without("lld")]
                detail = "has a wrapper, which would not catch the same calls from its own file"
                yield pair.violation(GUARD, atom, detail, remedies)
        for wrapper in old.named.get(f"__wrap_{name}", ()):
            if lost := [u for u in pair.lost_users(wrapper) if _may_go_round(pair, u, name)]:
                detail = f"would no longer catch a call from {lost[0].name}"
                yield pair.violation(GUARD, wrapper, detail, pair.leaving(*lost), *lost)
            elif gained := _new_users(pair, wrapper):
                detail = f"would come to catch a call from {gained[0].name}"
                remedies = [*pair.leaving(*gained), pair.link_without("lld")]
                yield pair.violation(GUARD, wrapper, detail, remedies, *gained)


def _may_go_round(pair: Comparison, user: Atom, name: str) -> bool:
    """Whether a lost call went elsewhere, as printf's does to puts, and not just away."""
    may_be_inlined = any(a.unit in pair.changed_units for a in pair.old.image.named.get(name, ()))
    if may_be_inlined or _ALLOCATES.fullmatch(name):
        return True
    known = {target for atom in pair.old.below(user) for target in _outside(pair, pair.old, atom)}
    now = pair.counterpart(user)
    for host in [now] if now else pair.hosts(user):
        earlier = (below for old in pair.old.counterparts(host) for below in pair.old.below(old))
        before = known.union(*(_outside(pair, pair.old, atom) for atom in earlier))
        if _outside(pair, pair.new, host) - (before - {name}) - {".rodata"}:
            return True
    return False


def _outside(pair: Comparison, side: Side, atom: Atom) -> set[str]:
    """What an atom uses that the build does not compile."""
    foreign = (
        t for t in side.uses[atom] if isinstance(t, str) or t.unit and t.unit not in pair.sources
    )
    return {target if isinstance(target, str) else target.name for target in foreign}


def _calls_wrapper(pair: Comparison, user: Atom, name: str) -> bool:
    return any(
        each in pair.new.uses[user] for each in pair.new.image.named.get(f"__wrap_{name}", ())
    )


def _new_users(pair: Comparison, wrapper: Atom) -> list[Atom]:
    """The functions that call a wrapper, and had no way to it."""
    above = [wrapper]
    for atom in above:
        above += [user for user in pair.old.users.get(atom, ()) if user not in above]
    now = pair.counterpart(wrapper)
    pairs = ((atom, pair.counterpart(atom)) for atom in pair.old.functions if atom not in above)
    return [atom for atom, user in pairs if user and now and now in pair.new.uses[user]]
