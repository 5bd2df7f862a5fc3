"""Chooses the least that will mend some violations, so that the rest of a flag's saving stays."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from compiler_opt.base import results
from compiler_opt.llvm import demangle
from compiler_opt.shrink.flags import reach as reaches
from compiler_opt.shrink.guards import comparison, guarded_build, roots, stack, turns
from compiler_opt.shrink.guards.comparison import HOT, LINK_WITHOUT, WITHOUT, Repair, Violation
from compiler_opt.shrink.plan import build_flags
from compiler_opt.shrink.plan import scope as scopes

_OF_LINKS = (
    LINK_WITHOUT,
    comparison.KEEP_SECTION,
    comparison.KEEP_SYMBOL,
    comparison.LINK_NOINLINE,
)
_OF_FUNCTIONS = (comparison.NOINLINE, comparison.INLINE, comparison.LINK_NOINLINE, HOT)
# When nothing nearer helps, a binary goes without these, one after another.
_LAST_RESORTS = ("icf", "gc-sections", "lld")
_NEEDS_OWN_PASSES = re.compile(r"-fsanitize=.*cfi|-fwhole-program-vtables|--?lto-(newpm|O)")
_WITHOUT = {"lto": "out of LTO", "level": "at its own level", "sections": "in its own sections"}


class Repairer:
    """For a trial of some flags. `fixed` are the groups of those that no link may go without.

    If there is a hot list, `units` has the compiles that define each function.
    """

    def __init__(
        self,
        reach: reaches.Reach,
        flags: Sequence[str],
        fixed: Collection[str],
        units: Mapping[str, Sequence[str]] | None = None,
        hot: Set[str] = frozenset(),
    ) -> None:
        self._units = units if units and build_flags.SIZE_ATTRIBUTES.keys() & {*flags} else {}
        self._hot = hot
        self._reach, self._flags, self._fixed = reach, flags, fixed
        self._groups = set(map(build_flags.group_of, flags))
        self._groups |= {"level"} if build_flags.WITH_LEVEL & {*flags} else set()

    @functools.cached_property
    def _can_spell_out_passes(self) -> bool:
        reach = self._reach
        commands = [step.words for step in reach.compiles.values()]
        commands += [tuple(reach.links[output].link.command) for output in reach.named]
        is_free = not any(_NEEDS_OWN_PASSES.match(word) for words in commands for word in words)
        is_free &= "virtual-function-elimination" not in self._flags
        return is_free and not {"lto", "thin-lto"}.isdisjoint(self._flags)

    def foreseen(self, made: Set[Repair]) -> dict[Repair, Violation]:
        """lld would collect a table that only its start and stop symbols lead to, and then fail."""
        needed = {}
        for output, symbols in self._reach.outside_symbols.items():
            has_gc = (
                "gc-sections" in self._flags
                or "--gc-sections" in self._reach.links[output].link.command
            )
            for symbol in (
                sorted(symbols) if has_gc and {"lld", "gc-sections"} & {*self._flags} else ()
            ):
                section = symbol.removeprefix("__start_")
                repair = _by_name(Repair(comparison.KEEP_SECTION, output, section))
                if section != symbol and self._helps(repair, {*made, *self._reach.choices}):
                    needed[repair] = Violation(roots.GUARD, symbol, "would lose its table")
        return needed

    def choose(
        self, violations: Iterable[Violation], made: Set[Repair], *, is_hurried: bool
    ) -> tuple[dict[Repair, Violation], list[Violation]]:
        """New repairs, each with what it is for, and the violations that have none left.

        In a hurry, a whole file is left alone where single functions would be tried first.
        """
        chosen, hopeless = dict[Repair, Violation](), []
        made = {*made, *self._reach.choices}
        for violation in violations:
            last = [{Repair(LINK_WITHOUT, violation.binary, flag)} for flag in _LAST_RESORTS]
            # One image that cannot be mended must not cost the others their saving.
            if violation.guard == guarded_build.CANNOT_SEE or len(self._reach.named) > 1:
                units = self._reach.units.get(violation.binary, ())
                last[:0] = [{Repair(WITHOUT, u, g) for u in units} for g in ("lto", "level")]
            remedies = [*violation.remedies, *last]
            if is_hurried and violation.guard in (stack.GUARD, turns.GUARD):
                every = set[Repair]().union(*violation.remedies)
                on_the_way = (
                    u for r in every if r.kind == HOT for u in self._units.get(r.what, ())
                )
                remedies.insert(0, every | {Repair(WITHOUT, unit, "level") for unit in on_the_way})
            for remedy in remedies:
                repairs = {each for each in map(_by_name, remedy) if self._helps(each, made)}
                repairs = {r for r in repairs if not is_hurried or r.kind not in _OF_FUNCTIONS}
                if repairs:
                    chosen = dict.fromkeys(self._with_needs(repairs, made), violation) | chosen
                    break
            else:
                hopeless.append(violation)
        return chosen, hopeless

    def share_out_of_lto(self, made: Set[Repair]) -> float:
        """A search under LTO reaches only what is in it. With none, it reaches every file."""
        loaded = (each for output in self._reach.named for each in self._reach.links[output].loaded)
        sizes = {
            each.unit: len(each.content) for each in loaded if each.unit in self._reach.compiles
        }
        left = sum(size for unit, size in sizes.items() if Repair(WITHOUT, unit, "lto") in made)
        return left / (sum(sizes.values()) or 1)

    def _helps(self, repair: Repair, made: Set[Repair]) -> bool:
        reach, kind = self._reach, LINK_WITHOUT if repair.kind in _OF_LINKS else WITHOUT
        if repair in made or Repair(kind, repair.target, scopes.ALL) in made:
            return False
        if repair.kind == HOT:
            return repair.what in self._units and repair.what not in self._hot
        if kind == WITHOUT:
            if repair.target not in reach.compiles:
                return False
            return (
                repair.what in self._groups
                if repair.kind == WITHOUT
                else bool(self._groups & {"level", "lto"})
            )
        links = [reach.links[o].link for o in reach.named if os.path.basename(o) == repair.target]
        if not links:
            return False
        if repair.kind == LINK_WITHOUT:
            return repair.what in self._groups and repair.what not in self._fixed
        if links[0].output in reach.gnu:
            return repair.kind == comparison.KEEP_SYMBOL
        has_lld = "lld" in self._flags and Repair(kind, repair.target, "lld") not in made
        if repair.kind == comparison.LINK_NOINLINE:
            return self._can_spell_out_passes
        return repair.kind == comparison.KEEP_SYMBOL or has_lld or links[0].is_lld

    def _with_needs(self, repairs: Set[Repair], made: Set[Repair]) -> list[Repair]:
        """Without lld, a link can take no bitcode."""
        complete = set(repairs)
        for output in self._reach.named:
            if Repair(LINK_WITHOUT, os.path.basename(output), "lld") in repairs:
                units = self._reach.units[output]
                complete |= {r for u in units if self._helps(r := Repair(WITHOUT, u, "lto"), made)}
        return sorted(complete)

    def describe(self, chosen: dict[Repair, Violation]) -> list[results.RepairMade]:
        """An inline function is forbidden in each file that has it, and listed once."""
        rows = {self._words(repair): violation for repair, violation in chosen.items()}
        return [results.RepairMade(what, v.guard, str(v)) for what, v in rows.items()]

    def _words(self, repair: Repair) -> str:
        step, what = self._reach.compiles.get(repair.target), demangle.demangle(repair.what)
        name = os.path.basename(step.source) if step else repair.target
        return {
            WITHOUT: f"left {name} {_WITHOUT.get(what)}",
            comparison.NOINLINE: f"forbade inlining {what}",
            HOT: f"left {what} at its own level",
            comparison.INLINE: f"inlined {what} as shipped",
            comparison.INTERPOSABLE: f"kept the exports of {name} replaceable",
            comparison.LINK_NOINLINE: f"kept LTO from inlining {what}",
            LINK_WITHOUT: f"linked {name} without {what}",
            comparison.KEEP_SECTION: f"kept the section {what}",
            comparison.KEEP_SYMBOL: f"kept {what}",
        }[repair.kind]


def of_functions(repairs: Set[Repair]) -> set[Repair]:
    return {repair for repair in repairs if repair.kind in _OF_FUNCTIONS}


def _by_name(repair: Repair) -> Repair:
    """A plan knows a link by the base name of its binary."""
    is_of_link = repair.kind in _OF_LINKS
    return repair._replace(target=os.path.basename(repair.target)) if is_of_link else repair
