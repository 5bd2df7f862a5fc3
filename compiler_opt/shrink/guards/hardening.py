"""Stack protectors, CFI and sanitizers survive, and so does code that is to be left alone."""

from __future__ import annotations

import re
from collections.abc import Iterator

from compiler_opt.binary.call_graph import Function
from compiler_opt.binary.image import Atom
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation
from compiler_opt.shrink.screen import kept_names, screen

GUARD = "hardening"
_RUNTIME = re.compile(r"__(asan|hwasan|msan|tsan|dfsan|ubsan|cfi|safestack|sanitizer_cov)_")
_CLEARS = re.compile(r"_*(aeabi_)?(memset|memclr|bzero)\d?(_chk)?")
_WIPE_BYTES = 48
_STACK_SEGMENT, _READ_ONLY_SEGMENT, _EXECUTABLE = 0x6474E551, 0x6474E552, 1


def check(pair: Comparison) -> Iterator[Violation]:
    yield from _segments(pair)
    if not pair.has_same_code:
        yield from _canaries(pair)
        yield from _checks(pair)
        yield from _wipes(pair)
        yield from kept(pair)


def _segments(pair: Comparison) -> Iterator[Violation]:
    before, after = (side.image.file.segment_flags() for side in (pair.old, pair.new))
    if not pair.old.image.is_hosted:
        return
    if (before.get(_STACK_SEGMENT, 0) ^ after.get(_STACK_SEGMENT, 0)) & _EXECUTABLE:
        yield Violation(GUARD, "the stack", "would change in whether it is executable")
    if _READ_ONLY_SEGMENT in before and _READ_ONLY_SEGMENT not in after:
        yield Violation(GUARD, "relocated data", "would no longer be read-only")


def _names_used(side: Side, atom: Atom | None) -> set[str]:
    targets = side.uses[atom] if atom else ()
    return {name for t in targets for name in ([t] if isinstance(t, str) else t.names)}


def _has_canary(side: Side, function: Function) -> bool:
    return not screen.CANARY_FAILURES.isdisjoint(_names_used(side, function.atom))


def _canaries(pair: Comparison) -> Iterator[Violation]:
    """LLVM judges each function anew, so a buffer loses its canary only in one that opts out."""
    protected = {f for f in pair.old.graph.functions if _has_canary(pair.old, f)}
    for old, new in pair.successors.items():
        if _has_canary(pair.new, new):
            if old not in protected:
                detail = "would gain a stack protector, though it may be what sets the canary"
                yield pair.changed(GUARD, old, detail, protected)
            continue
        for callee in pair.inlined(old):
            absorbed = pair.absorbed(callee)
            if new.frame > old.frame and not protected.isdisjoint(absorbed):
                assert callee.atom and old.atom
                detail = f"would lose its stack protector inside {old.name}"
                remedies = [pair.noinline(callee.atom), *pair.leaving(old.atom)]
                yield pair.violation(GUARD, callee.atom, detail, remedies, old.atom)


def _runtimes(pair: Comparison, side: Side) -> dict[str, Atom]:
    """For each sanitizer that the build's own code calls, a function that does."""
    own = (a for a in side.image.atoms if a.is_code and (a.unit in pair.sources or not a.unit))
    return {m[1]: a for a in own for n in _names_used(side, a) if (m := _RUNTIME.match(n))}


def _checks(pair: Comparison) -> Iterator[Violation]:
    before, after = _runtimes(pair, pair.old), _runtimes(pair, pair.new)
    for name in sorted(before.keys() - after.keys()):
        detail = f"would no longer be checked by {name}, nor would any other function"
        yield pair.violation(GUARD, before[name], detail, pair.leaving(before[name]))
    for old, new in pair.successors.items():
        if old.atom and old.at_pointer is not None and new.at_pointer is not None:
            if _is_checked(pair.old, old) and not _is_checked(pair.new, new):
                detail = "would call through a pointer without the check that it had"
                yield pair.violation(GUARD, old.atom, detail, pair.leaving(old.atom))


def _is_checked(side: Side, function: Function) -> bool:
    reports = ("__ubsan_handle_cfi", "__cfi_slowpath")
    return function.has_trap or any(n.startswith(reports) for n in _names_used(side, function.atom))


def wipes(side: Side) -> list[Atom]:
    """The functions that do no more than call memset. Inlined, their stores could be removed."""
    small = (a for a in side.image.atoms if a.is_code and a.symbol and a.size <= _WIPE_BYTES)
    used = ((atom, _names_used(side, atom)) for atom in small if not atom.is_shared)
    return [atom for atom, names in used if names and all(map(_CLEARS.fullmatch, names))]


def _wipes(pair: Comparison) -> Iterator[Violation]:
    """Whatever their names. One that LTO brings together with its caller is for --allow lto."""
    for atom in wipes(pair.old):
        if atom.unit in pair.changed_units:
            if lost := [user for user in pair.lost_users(atom) if user.unit == atom.unit]:
                detail = f"may wipe a secret, and would be inlined into {lost[0].name}"
                remedies = [pair.noinline(atom), *pair.leaving(atom)]
                yield pair.violation(GUARD, atom, detail, remedies, *lost)


def kept(pair: Comparison) -> Iterator[Violation]:
    """Those that --keep names, and those that handle secrets."""
    for atom in filter(lambda atom: atom.is_code and atom.symbol, pair.old.image.atoms):
        is_secret = pair.limits.enabled and any(map(kept_names.is_secret, atom.names))
        if not is_secret and not any(kept_names.matches(name, pair.keep) for name in atom.names):
            continue
        guard, what = (GUARD, "handles a secret") if is_secret else (screen.KEEP, "is to be kept")
        now = pair.counterpart(atom)
        if atom.unit not in pair.changed_units or not (now or pair.old.users.get(atom)):
            continue
        if pair.enters_lto(atom):
            yield pair.violation(
                guard, atom, f"{what}, and LTO would see into it", pair.leaving(atom)
            )
        elif lost := [u for u in pair.lost_users(atom) if u.unit in (atom.unit, "")]:
            # LLVM also removes a call that only writes to memory which is never read.
            if is_secret or not pair.is_noinline(atom):
                remedies = [pair.noinline(atom), *pair.leaving(atom)]
                detail = f"{what}, and would be inlined into {lost[0].name}"
                yield pair.violation(guard, atom, detail, remedies, *lost)
