"""Chooses what will mend some violations, so that the rest of a flag's saving stays."""

from __future__ import annotations

import collections
import enum
import functools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from compiler_opt.base import results
from compiler_opt.llvm import demangle
from compiler_opt.shrink.flags.build_parts import BuildParts
from compiler_opt.shrink.guards import guarded_build, roots
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.repair import Fix, Remedies, Repair
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.plan.scope import ALL

# When nothing nearer helps, a binary goes without these, one after another.
_LAST_RESORTS = ("icf", "gc-sections", "lld")
_NEEDS_OWN_PASSES = re.compile(r"-fsanitize=.*cfi|-fwhole-program-vtables|--?lto-(newpm|O)")
_WITHOUT = {"lto": "out of LTO", "level": "at its own level", "sections": "in its own sections"}
# make and ninja give a shell the whole command as one argument, of at most 128 KB.
_MOST_BYTES_OF_NAMES, _BYTES_OF_A_FLAG = 90_000, 45
_SMALL_SHARE = 0.15  # To leave so little of a program as shipped costs less than more rounds do.


class Pace(enum.Enum):
    """Each round of repairs takes a build. The fewer are left, the more each must mend."""

    CAREFUL = enum.auto()  # Guesses at single callees come first.
    FIRM = enum.auto()  # The functions at fault are held.
    BROAD = enum.auto()  # So is every function on the way.
    LAST = enum.auto()  # Their files stay as they are shipped.


class Repairer:
    """For a trial of some flags. `fixed` are the groups of those that no link may go without.

    `undone` are the guesses that it has taken back.
    """

    def __init__(self, reach: BuildParts, flags: Sequence[str], fixed: Collection[str]) -> None:
        self._reach, self._flags, self._fixed = reach, flags, fixed
        self._groups, self.undone = _groups_of(flags), set[Repair]()

    @functools.cached_property
    def _can_spell_out_passes(self) -> bool:
        reach = self._reach
        commands: list[Sequence[str]] = [step.words for step in reach.compiles.values()]
        commands += [reach.links[output].link.command for output in reach.named]
        is_free = not any(_NEEDS_OWN_PASSES.match(word) for words in commands for word in words)
        is_free &= "virtual-function-elimination" not in self._flags
        return is_free and not build_flags.LTO.isdisjoint(self._flags)

    def foreseen(self, made: Set[Repair]) -> dict[Repair, Violation]:
        """lld would collect a table that only its start and stop symbols lead to, and then fail."""
        needed = {}
        for output, symbols in self._reach.outside_symbols.items():
            had_gc = "--gc-sections" in self._reach.links[output].link.command
            if "gc-sections" in self._flags or had_gc and "lld" in self._flags:
                for symbol in sorted(each for each in symbols if each.startswith("__start_")):
                    section = symbol.removeprefix("__start_")
                    repair = _by_name(Repair(Fix.KEEP_SECTION, output, section))
                    if self._helps(repair, {*made, *self._reach.choices}):
                        needed[repair] = Violation(roots.GUARD, symbol, "would lose its table")
        return needed

    def choose(
        self, violations: Iterable[Violation], made: Set[Repair], pace: Pace
    ) -> tuple[dict[Repair, Violation], list[Violation]]:
        """New repairs, each with what it is for, and the violations that have none left."""
        chosen, hopeless = dict[Repair, Violation](), []
        made = {*made, *self._reach.choices} - self.undone
        for violation in violations:
            for remedy in (
                *self._at_pace(violation.remedies, pace),
                *self._last_resorts(violation),
            ):
                if repairs := {r for r in map(_by_name, remedy) if self._helps(r, made)}:
                    is_last = pace is Pace.LAST or not any(r.kind is Fix.WITHOUT for r in repairs)
                    if is_last or not (guesses := _guesses_at(violation) & made):
                        for repair in self._with_needs(repairs, made):
                            chosen.setdefault(repair, violation)
                    else:
                        self.undone |= guesses
                    break
            else:
                hopeless.append(violation)
        # The repairs of other functions may mend a violation too, and spare a large file.
        sooner = {r: v for r, v in chosen.items() if not self._leaves_much(r, v)}
        if pace is not Pace.LAST and (sooner or self.undone & made):
            return sooner, hopeless
        # Out of LTO a held function is just as it was shipped, so the level may then stay.
        out = {r.target for r in chosen if (r.kind, r.what) == (Fix.WITHOUT, "lto")}
        later = _as_shipped(out) - {Repair(Fix.WITHOUT, unit, "lto") for unit in out}
        return {r: v for r, v in chosen.items() if pace is Pace.LAST or r not in later}, hopeless

    def _leaves_much(self, repair: Repair, violation: Violation) -> bool:
        has_holds = any(
            each.kind.holds_function for remedy in violation.remedies for each in remedy
        )
        return (
            has_holds and repair.kind is Fix.WITHOUT and self._share([repair.target]) > _SMALL_SHARE
        )

    def _at_pace(self, remedies: Sequence[Set[Repair]], pace: Pace) -> list[Set[Repair]]:
        """In the order in which to try them. A guess may miss, where a hold seldom does."""
        holds = [each for each in remedies if any(repair.kind.holds_function for repair in each)]
        if pace is Pace.CAREFUL or not holds:
            return list(remedies)
        left = [{r.target for r in each if r.kind is Fix.WITHOUT} for each in remedies]
        if pace is Pace.LAST:
            return [_as_shipped(set[str]().union(*left)), *remedies]
        small = [_as_shipped(units) for units in left if self._share(units) <= _SMALL_SHARE]
        if pace is Pace.BROAD:
            return [set[Repair]().union(*holds), *small, *remedies]
        return [*holds, *small, *remedies]

    def _last_resorts(self, violation: Violation) -> Remedies:
        resorts: Remedies = []
        # One image that cannot be mended must not cost the others their saving.
        if violation.guard == guarded_build.CANNOT_SEE or len(self._reach.named) > 1:
            units = self._reach.units.get(violation.binary, ())
            resorts += [
                {Repair(Fix.WITHOUT, u, group) for u in units} for group in ("lto", "level")
            ]
        return resorts + [{Repair(Fix.LINK_WITHOUT, violation.binary, f)} for f in _LAST_RESORTS]

    def share_out_of_lto(self, made: Set[Repair]) -> float:
        """A search under LTO reaches only what is in it. With none, it reaches every file."""
        return self._share(unit for unit in self._sizes if Repair(Fix.WITHOUT, unit, "lto") in made)

    @property
    def has_main_file(self) -> bool:
        """Whether one file is most of the program."""
        return any(self._share([unit]) > 0.5 for unit in self._sizes)

    def _share(self, units: Iterable[str]) -> float:
        """Of the program, by the sizes of the objects."""
        return sum(self._sizes.get(unit, 0) for unit in units) / (sum(self._sizes.values()) or 1)

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        reach = self._reach
        loaded = (each for output in reach.named for each in reach.links[output].loaded)
        return {each.unit: len(each.content) for each in loaded if each.unit in reach.compiles}

    def _helps(self, repair: Repair, made: Set[Repair]) -> bool:
        """Whether a repair is new, and would change this trial's build."""
        without = Fix.LINK_WITHOUT if repair.kind.is_of_link else Fix.WITHOUT
        if repair in made or repair in self.undone or Repair(without, repair.target, ALL) in made:
            return False
        if repair.kind.is_of_link:
            return self._helps_link(repair, made)
        if repair.target not in self._reach.compiles:
            return False
        if self._reach.compiles[repair.target].gcc and repair.kind is not Fix.WITHOUT:
            return False  # No flag of gcc's gives a function an attribute.
        if repair.kind is Fix.HOLD:
            same = (repair._replace(kind=Fix.HOT), Repair(Fix.WITHOUT, repair.target, "level"))
            has_level = not build_flags.SIZE_ATTRIBUTES.keys().isdisjoint(self._flags)
            return has_level and made.isdisjoint(same)
        if repair.kind is Fix.WITHOUT:
            return repair.what in self._groups
        return not _is_outdated(repair, self._flags, made)

    def _helps_link(self, repair: Repair, made: Set[Repair]) -> bool:
        reach = self._reach
        output = next((o for o in reach.named if os.path.basename(o) == repair.target), None)
        if output is None:
            return False
        if repair.kind is Fix.LINK_WITHOUT:
            return repair.what in self._groups and repair.what not in self._fixed
        if repair.kind is Fix.KEEP_SYMBOL or output in reach.gnu:
            return repair.kind is Fix.KEEP_SYMBOL
        if repair.kind.steers_lto:
            if repair._replace(kind=Fix.WALL) in made:
                return False
            earlier = (r for r in made if r.kind.steers_lto and r.target == repair.target)
            return self._can_spell_out_passes and _fits_a_command(earlier)
        gets_lld = (
            "lld" in self._flags and Repair(Fix.LINK_WITHOUT, repair.target, "lld") not in made
        )
        return gets_lld or reach.links[output].link.is_lld

    def _with_needs(self, repairs: Set[Repair], made: Set[Repair]) -> list[Repair]:
        """Without lld, a link can take no bitcode."""
        complete = set(repairs)
        for output in self._reach.named:
            if Repair(Fix.LINK_WITHOUT, os.path.basename(output), "lld") in repairs:
                needs = (Repair(Fix.WITHOUT, unit, "lto") for unit in self._reach.units[output])
                complete |= {need for need in needs if self._helps(need, made)}
        return sorted(complete)

    def describe(self, chosen: Mapping[Repair, Violation]) -> list[results.RepairMade]:
        """An inline function is repaired in each file that has it, and listed once."""
        rows = {self._words(repair): violation for repair, violation in chosen.items()}
        return [results.RepairMade(what, v.guard, str(v)) for what, v in rows.items()]

    def _words(self, repair: Repair) -> str:
        step = self._reach.compiles.get(repair.target)
        what = _WITHOUT[repair.what] if repair.kind is Fix.WITHOUT else repair.what
        target = os.path.basename(step.source) if step else repair.target
        return repair.kind.value.format(target=target, what=demangle.demangle(what))


def _as_shipped(units: Iterable[str]) -> set[Repair]:
    return {Repair(Fix.WITHOUT, unit, group) for unit in units for group in ("lto", "level")}


def _guesses_at(violation: Violation) -> set[Repair]:
    """Those that would make the functions that it holds differ from the shipped ones."""
    held = (each for remedy in violation.remedies for each in remedy if each.kind is Fix.HOLD)
    return {each._replace(kind=kind) for each in held for kind in (Fix.INLINE, Fix.NOINLINE)}


def _fits_a_command(repairs: Iterable[Repair]) -> bool:
    flags = {Fix.WALL: 3, Fix.LINK_NOINLINE: 2}
    sizes = ((len(r.what) + _BYTES_OF_A_FLAG) * flags.get(r.kind, 1) for r in repairs)
    return sum(sizes) < _MOST_BYTES_OF_NAMES


def _groups_of(flags: Sequence[str]) -> set[str]:
    groups = set(map(build_flags.group_of, flags))
    return groups | {"level"} if build_flags.WITH_LEVEL & {*flags} else groups


def _is_outdated(repair: Repair, flags: Sequence[str], made: Set[Repair]) -> bool:
    """Whether a repair would change what others have left as it is shipped."""
    if repair.kind is Fix.INTERPOSABLE:  # It is only there to hide bodies from LTO.
        return Repair(Fix.WITHOUT, repair.target, "lto") in made
    if repair.kind is Fix.NOINLINE and repair._replace(kind=Fix.HOLD) in made:
        return True
    groups = _groups_of(flags)
    return all(each in made for each in _as_shipped([repair.target]) if each.what in groups)


def buildable(repairs: Set[Repair], flags: Sequence[str], reach: BuildParts) -> set[Repair]:
    """With what it takes to keep single functions at their level in this build.

    Without the earlier guesses at what is now left as shipped, which they would change.
    """
    repairs = {
        each
        for each in repairs
        if each.kind not in (Fix.NOINLINE, Fix.INLINE, Fix.INTERPOSABLE)
        or not _is_outdated(each, flags, repairs)
    }
    by_unit = collections.defaultdict(list)
    for repair in (each for each in repairs if each.kind in (Fix.HOLD, Fix.HOT)):
        by_unit[repair.target].append(repair)
    crowded = (unit for unit, own in by_unit.items() if not _fits_a_command(own))
    needs = {Repair(Fix.WITHOUT, unit, "level") for unit in crowded}
    if by_unit and reach.has_headers:  # A precompiled header and its users must have one level.
        any_one = min(min(by_unit.values(), key=min))
        needs |= {any_one._replace(target=unit) for unit in reach.compiles.keys() - by_unit.keys()}
    return {*repairs, *needs}


def _by_name(repair: Repair) -> Repair:
    """A plan knows a link by the base name of its binary."""
    if repair.kind.is_of_link:
        return repair._replace(target=os.path.basename(repair.target))
    return repair
