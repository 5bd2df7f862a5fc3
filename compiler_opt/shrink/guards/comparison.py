"""Two images of one binary side by side, and what a guard says of them."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt.base import graphs
from compiler_opt.binary.call_graph import CallGraph, Function
from compiler_opt.binary.code_reader import CodeReader
from compiler_opt.binary.image import Atom, Image
from compiler_opt.llvm import demangle
from compiler_opt.shrink.guards import settings
from compiler_opt.shrink.guards.repair import Fix, Remedies, Repair
from compiler_opt.shrink.guards.source_calls import SourceCalls, SourceProgram
from compiler_opt.shrink.guards.sources import Source
from compiler_opt.shrink.plan import scope


class Violation(NamedTuple):
    """A broken guard. `functions` are those whose code may be at fault."""

    guard: str
    name: str
    detail: str
    units: Set[str] = frozenset()
    remedies: Sequence[Set[Repair]] = ()
    functions: Set[str] = frozenset()
    binary: str = ""

    def __str__(self) -> str:
        return f"{demangle.demangle(self.name)} {self.detail}"


class Side:
    """An image, with what is worked out from it on demand."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._source_calls: dict[SourceProgram, SourceCalls] = {}
        self._instructions: dict[Function, list[str]] = {}

    @functools.cached_property
    def _reader(self) -> CodeReader:
        return CodeReader(self.image)

    @functools.cached_property
    def graph(self) -> CallGraph:
        return self._reader.graph()

    def source_calls(self, program: SourceProgram) -> SourceCalls:
        if program not in self._source_calls:
            calls = SourceCalls(program, self.image, self.graph, self.instructions)
            self._source_calls[program] = calls
        return self._source_calls[program]

    def instructions(self, function: Function) -> list[str]:
        """Each as its mnemonic and its operands."""
        if function not in self._instructions:
            rows = self._reader.code.instructions(function.atom) if function.atom else ()
            self._instructions[function] = [f"{row[2]} {row[3]}" for row in rows]
        return self._instructions[function]

    def below(self, start: Atom) -> set[Atom]:
        """An atom, and all that it uses in any number of steps."""
        return graphs.reachable([start], lambda a: (t for t in self.uses[a] if isinstance(t, Atom)))

    def above(self, functions: Iterable[Function]) -> set[Function]:
        """Some functions, and all that lead to one by direct calls."""
        return graphs.reachable(functions, lambda function: self.graph.callers.get(function, ()))

    @functools.cached_property
    def functions(self) -> dict[Atom, Function]:
        return {function.atom: function for function in self.graph.functions if function.atom}

    @property
    def start(self) -> Function | None:
        """Where the program's own code begins. A library has no such place."""
        atoms = self.image.named.get("main", []) if self.image.is_hosted else [self.image.entry]
        return next((self.functions[atom] for atom in atoms if atom in self.functions), None)

    @functools.cached_property
    def uses(self) -> dict[Atom, collections.Counter[Atom | str]]:
        """How often each atom calls or names each other. A call may have no relocation."""
        counts = {atom: collections.Counter(atom.sites.values()) for atom in self.image.atoms}
        for atom, function in self.functions.items():
            called = (c.atom or c.inside for c in function.callees)
            counts[atom] |= collections.Counter(c for c in called if c and c.is_code)
        for targets in counts.values():  # What is outlined counts for those that share it.
            while shared := [t for t in targets if isinstance(t, Atom) and t.is_outlined]:
                for target in shared:
                    targets.update([*counts[target].elements()] * targets.pop(target))
        return counts

    @functools.cached_property
    def users(self) -> dict[Atom | str, list[Atom]]:
        by_target = collections.defaultdict(list)
        for atom, targets in self.uses.items():
            for target in () if atom.is_outlined else targets.keys() - {atom}:
                by_target[target].append(atom)
        return by_target

    @functools.cached_property
    def bitcode_units(self) -> set[str]:
        return {each.unit for each in self.image.inputs.loaded if each.is_bitcode}

    def counterparts(self, atom: Atom) -> list[Atom]:
        """What an atom of the other side may be here. LTO does not say where one came from."""
        if atom.is_outlined:
            return []
        # LTO drops an alias that is not used, and either name of a C++ destructor may be that.
        names = (name for name in (atom.name, *sorted(atom.names)) if name in self.image.named)
        found = self.image.named.get(next(names, ""), ())
        named = [each for each in found if each.is_code == atom.is_code]
        own = [each for each in named if each.unit == atom.unit and atom.unit]
        hidden = [each for each in named if not each.unit or not atom.unit]
        folded = [each for each in named if each.name != atom.name]
        return own or [a for a in named if a.is_global and atom.is_global] or hidden or folded


@dataclasses.dataclass
class Comparison:
    """`old` is the binary as shipped or, where rules are judged, with the plan's flags alone."""

    old: Side
    new: Side
    limits: settings.Guards
    keep: Sequence[str]
    sources: Mapping[str, Source]  # By each unit of the build.
    program: SourceProgram
    repairs: Set[Repair] = frozenset()
    has_same_code: bool = False  # Whether the link has at most dropped, folded or moved it.
    is_for_rules: bool = False
    shipped: Side | None = None

    @functools.cached_property
    def changed_units(self) -> set[str]:
        """Those whose objects differ, and "" for what LTO makes."""
        before = {each.unit: each.content for each in self.old.image.inputs.loaded}
        changed = {e.unit for e in self.new.image.inputs.loaded if before.get(e.unit) != e.content}
        return {"", *changed}

    def enters_lto(self, atom: Atom) -> bool:
        """Whether an old atom's file takes part in LTO now, and did not."""
        return atom.unit in self.new.bitcode_units

    def counterpart(self, atom: Atom) -> Atom | None:
        """An old atom in the new image."""
        matches = self.new.counterparts(atom)
        if len(matches) < 2:
            return matches[0] if matches else None

        def likeness(other: Atom) -> tuple[bool, bool, int, int]:
            common = _names(atom.sites.values()) & _names(other.sites.values())
            is_alike = other.source.name == atom.source.name
            return other.zone == atom.zone, is_alike, len(common), -abs(other.size - atom.size)

        return max(matches, key=likeness)

    @functools.cached_property
    def successors(self) -> dict[Function, Function]:
        """Each old function that is still there."""
        pairs = (
            (function, self.counterpart(atom)) for atom, function in self.old.functions.items()
        )
        return {
            old: self.new.functions[atom]
            for old, atom in pairs
            if atom and old.atom.symbol  # type: ignore[union-attr]
        }

    @functools.cached_property
    def predecessors(self) -> dict[Function, Function]:
        return {new: old for old, new in reversed(self.successors.items())}

    def inlined(self, old: Function) -> list[Function]:
        """The callees that a function, which is still there, calls less often than it did."""
        now = collections.Counter(self.successors[old].own_callees())
        before = collections.Counter(old.own_callees())
        return [
            c for c in before if c not in self.successors or now[self.successors[c]] < before[c]
        ]

    def absorbed(self, callee: Function) -> list[Function]:
        """An old function, and those below it that are gone, as they may have been inlined too."""
        parts = [callee]
        for each in parts:
            parts += [c for c in each.calls if c not in self.successors and c not in parts]
        return parts

    def with_new_helpers(self, function: Function) -> list[Function]:
        """A new function, and those below it that the old binary had only inlined, if at all."""
        parts = [function]
        for each in parts:
            parts += [c for c in each.calls if c not in self.predecessors and c not in parts]
        return parts

    def lost_users(self, atom: Atom) -> list[Atom]:
        """The old functions that use an atom less often than they did, or whose uses are gone."""
        target, users = self.counterpart(atom), self.old.users.get(atom, [])
        lost = []
        for user in filter(lambda user: user.is_code, users):
            if now := self.counterpart(user):
                if not target or self.new.uses[now][target] < self.old.uses[user][atom]:
                    lost.append(user)
            elif any(not self._reaches(host, target) for host in self.hosts(user)):
                lost.append(user)
        return lost

    def hosts(self, gone: Atom) -> set[Atom]:
        """The new functions into which an old one that is gone may have been inlined."""
        hosts, seen = set(), [gone]
        for atom in seen:
            for user in self.old.users.get(atom, ()):
                if user.is_code and (now := self.counterpart(user)):
                    hosts.add(now)
                elif user.is_code and user not in seen:
                    seen.append(user)
        return hosts

    def _reaches(self, host: Atom, target: Atom | None) -> bool:
        seen = [host]
        for atom in seen:
            for used in self.new.uses[atom]:
                if used is target:
                    return True
                if isinstance(used, Atom) and used not in seen and not self.old.counterparts(used):
                    seen.append(used)
        return False

    def units(self, *atoms: Atom) -> set[str]:
        """The compiles that define some atoms, of either side."""
        for atom in atoms:
            if atom not in self._units:
                self._units[atom] = self._find_units(atom)
        return {unit for atom in atoms for unit in self._units[atom]}

    @functools.cached_property
    def _units(self) -> dict[Atom, set[str]]:
        return {}

    def _find_units(self, atom: Atom) -> set[str]:
        if atom.unit and not atom.is_shared:
            return {atom.unit}
        sides = (self.old.image, self.new.image)
        defining = {d[0].unit for side in sides for d in side.definitions.get(atom.name, ())} - {""}
        is_inline = any(each.is_shared for each in (atom, *self.old.image.named.get(atom.name, ())))
        if not defining or is_inline:
            # Bitcode has its symbols' names as plain text, whether it defines or uses them.
            name = (atom.name if atom.symbol else atom.source.name).encode()
            loaded = (each for side in sides for each in side.inputs.loaded if each.is_bitcode)
            defining |= {each.unit for each in loaded if name in each.content}
        return defining

    def leaving(self, *atoms: Atom, groups: Sequence[str] = ("lto", "level")) -> Remedies:
        """Compiling some atoms' files as shipped, in one respect after another."""
        units = self.units(*atoms)
        return [{Repair(Fix.WITHOUT, unit, group) for unit in units} for group in groups]

    def _in_compiles(self, kind: Fix, atoms: Iterable[Atom]) -> set[Repair]:
        named = ((atom, name) for atom in _nameable(atoms) for name in self._aliases(atom))
        return {Repair(kind, unit, name) for atom, name in named for unit in self.units(atom)}

    def _aliases(self, atom: Atom) -> list[str]:
        """Its names, less those folded into it. A flag finds a function by just one of them."""

        def places(name: str) -> set[object]:
            images = (self.old.image, self.new.image)
            found = (each for image in images for each in image.definitions.get(name, ()))
            return {(origin.unit, section, symbol.value) for origin, section, symbol in found}

        own = places(atom.name)
        others = (name for name in atom.names if scope.is_safe_name(name) and own & places(name))
        return sorted({atom.name, *others})

    def _in_link(self, kind: Fix, atoms: Iterable[Atom]) -> set[Repair]:
        return {Repair(kind, self.old.image.path, atom.name) for atom in _nameable(atoms)}

    def noinline(self, *atoms: Atom) -> set[Repair]:
        return self._in_compiles(Fix.NOINLINE, atoms)

    def link_noinline(self, *atoms: Atom) -> set[Repair]:
        return self._in_link(Fix.LINK_NOINLINE, atoms)

    def wall(self, *atoms: Atom) -> set[Repair]:
        """For new functions. Only those that LTO made can have had anything inlined by it."""
        return self._in_link(Fix.WALL, (atom for atom in atoms if not atom.unit))

    def hold(self, *atoms: Atom) -> set[Repair]:
        """For new functions: their own level and a wall.

        What either side has inlined into one is held too, or it would bring its new level along.
        """
        repairs = self._in_compiles(Fix.HOLD, atoms) | self.wall(*atoms)
        for atom in _nameable(atoms):
            own = self.units(atom)
            for name in filter(scope.is_safe_name, self._inlined_on_either_side(atom)):
                units = set(self.program.bodies(name))
                # Another file's code gets there only by LTO, and a wall keeps ours out.
                units = units & own or (units if self.old.bitcode_units else set())
                repairs |= {Repair(Fix.HOLD, unit, name) for unit in units}
        return repairs

    def _inlined_on_either_side(self, atom: Atom) -> set[str]:
        if (new := self.new.functions.get(atom)) is None:
            return set()
        source = self.new.source_calls(self.program)
        inside = (source.inlined(each) for each in (new, *self.no_longer_inlined(new)))
        old = self.predecessors.get(new)
        return set[str]().union(
            *inside, self.old.source_calls(self.program).inlined(old) if old else ()
        )

    def no_longer_inlined(self, new: Function) -> list[Function]:
        """The callees that a function calls more often than it did."""
        if (old := self.predecessors.get(new)) is None:
            return []
        before = collections.Counter(map(self.successors.get, old.own_callees()))
        now = collections.Counter(new.own_callees())
        return [callee for callee, count in now.items() if count > before[callee] and callee.atom]

    def inline_again(self, *atoms: Atom) -> set[Repair]:
        """For new functions. The shipped build inlined every call to them, so that is legal."""
        old = self.old.graph
        uncalled = (
            atom
            for atom in atoms
            if atom.symbol == atom.name
            and self.new.graph.callers.get(self.new.functions[atom])
            and not any(old.callers.get(function) for function in old.named.get(atom.name, ()))
        )
        return self._in_compiles(Fix.INLINE, uncalled)

    def is_noinline(self, atom: Atom) -> bool:
        return bool(repairs := self.noinline(atom)) and repairs <= self.repairs

    def link_without(self, flag: str) -> set[Repair]:
        return {Repair(Fix.LINK_WITHOUT, self.old.image.path, flag)}

    def violation(
        self, guard: str, atom: Atom, detail: str, remedies: Remedies, *more: Atom
    ) -> Violation:
        """At an atom, with any more functions that had a part in it."""
        functions = {each.name for each in (atom, *more)}
        return Violation(guard, atom.name, detail, self.units(atom), remedies, functions)

    def changed(
        self, guard: str, old: Function, detail: str, harmful: Set[Function] = frozenset()
    ) -> Violation:
        """At a function whose own code is at fault, maybe since it absorbed a `harmful` one."""
        inlined = (c for c in self.inlined(old) if not harmful.isdisjoint(self.absorbed(c)))
        callees = [callee.atom for callee in inlined if callee.atom]
        now, *helpers = (f.atom for f in self.with_new_helpers(self.successors[old]) if f.atom)
        assert old.atom
        remedies: Remedies = [self.link_noinline(*callees), self.noinline(*callees)]
        remedies += [self.inline_again(*helpers), self.hold(now), self.hold(*helpers)]
        groups = ("lto", "level") if callees else ("level", "lto")
        remedies += self.leaving(old.atom, groups=groups)
        return self.violation(guard, old.atom, detail, remedies, *callees, *helpers)


def _nameable(atoms: Iterable[Atom]) -> list[Atom]:
    return [atom for atom in atoms if scope.is_safe_name(atom.symbol) and not atom.is_outlined]


def _names(targets: Iterable[Atom | str]) -> set[str]:
    return {target if isinstance(target, str) else target.name for target in targets}
