"""What holds what in a binary: the graph that its linker walked, rebuilt from the output.

A part stays while a root leads to it. References are most of the edges. The others say what a
linker keeps together, such as the functions of one section. A part that nothing is seen to hold
is a root, so whatever is missed makes a saving look smaller than it is.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from compiler_opt.base import graphs
from compiler_opt.binary import call_graph, callees, references, table_entries
from compiler_opt.binary.image import Image
from compiler_opt.shrink.explain import parts, roots, strings
from compiler_opt.shrink.explain.origins import Piece
from compiler_opt.shrink.explain.parts import Part

Node = Hashable  # A part, or a name for some that stay or go together.
_MERGED = re.compile(r".*\.(str\d|cst\d)|\.eh_frame|\.ARM\.ex")  # A linker splits these sections.
_ASSEMBLY = re.compile(r"\.(s|asm)(\.o|\.obj)?$", re.I)
_MOST_PADDING, _MOST_BIAS = 64, 32


class Use(NamedTuple):
    """A reference by the instruction or the word at `site`.

    One that is not to the start of a symbol `is_guess`, since it may be a mere number.
    """

    site: int
    is_guess: bool = False


class Holding:
    """`edges` has None for each that is no reference. `roots` has the reason for each."""

    def __init__(
        self,
        image: Image,
        found: references.References,
        pieces: Sequence[Piece],
        texts: Sequence[strings.Text],
    ) -> None:
        self.image, self._code = image, found.code
        entries = list(table_entries.of(image, found.callees))
        labels = {at: symbol.name for at, symbol in self._code.symbols_at.items()}
        labels |= {text.address: parts.quoted(text.text) for text in texts}
        edges = [each.address for each in found.all if not each.target.symbol]
        edges += (at for each in entries for at in (each.address, each.address + each.size))
        edges += (text.address for text in texts)
        edges += (symbol.value for symbol in image.symbols_in.get(".gcc_except_table", ()))
        self.parts = parts.Parts(pieces, edges, labels)
        self.edges: dict[Node, dict[Node, Use | None]] = {part: {} for part in self.parts.all}
        self._add_references(found)
        self._add_entries(entries, found)
        self._skip_shared_code()
        self._add_neighbours({text.address: text for text in texts})
        self._tie(self._sections())
        self.roots: dict[Node, str] = dict(roots.find(image, self._code, self.parts.all))
        reached = self.reached()
        loose = list(self._loose(reached))
        unused = (part for part in loose if part.atom.is_code and not part.piece.member)
        # The project's functions that nothing refers to, with all that only they need.
        self.unused = self.beyond(reached, unused)
        self._hold(loose, found)

    def reached(self, without: Collection[Node] = ()) -> set[Node]:
        """What would stay if some parts were not there."""
        return self.beyond(without, (root for root in self.roots if root not in without))

    def beyond(self, reached: Collection[Node], starts: Iterable[Node]) -> set[Node]:
        """What some starts lead to, by ways that avoid `reached`."""
        return graphs.reachable(starts, lambda n: (e for e in self.edges[n] if e not in reached))

    def _add(self, user: Node, target: Node, use: Use | None = None) -> None:
        known = self.edges.setdefault(user, {}).get(target)
        if user is not target and (not known or use and known.is_guess > use.is_guess):
            self.edges[user][target] = use
            self.edges.setdefault(target, {})

    def _at(self, address: int) -> Part | None:
        return self.parts.at(atom, address) if (atom := self.image.at(address)) else None

    def _add_references(self, found: references.References) -> None:
        # A constant after a function has no line, and the instruction that loads it has.
        loads = {each.address: each.site for each in found.all if each.user is each.target}
        for user, site, target, address in found.all:
            is_start = bool(target.symbol) and address - target.address <= target.is_code
            use = Use(loads.get(site, site) if user.is_code else site, not is_start)
            holder, part = self.parts.at(user, site), self.parts.at(target, address)
            self._add(holder, self._meant(holder, part, address) if use.is_guess else part, use)

    def _meant(self, user: Part, part: Part, address: int) -> Part:
        """What points at the end of another file's variable, just before its own, means that."""
        end = part.address + part.size
        if (
            user.atom.is_code
            and part.atom.symbol
            and not part.atom.is_code
            and end - address <= _MOST_BIAS
        ):
            following = self._symbol_at(part, part.size)
            if following and part.piece.file != following.piece.file == user.piece.file:
                return following
        return part

    def _add_entries(
        self, entries: list[table_entries.Entry], found: references.References
    ) -> None:
        for entry in entries:
            if (owner := self._at(entry.owner)) and (part := self._at(entry.address)):
                self._add(owner, part, Use(entry.owner) if part.atom.is_code else None)
        rows = table_entries.imports(self.image)
        for user, site, name in found.imported:
            if name in rows and (part := self._at(rows[name])):
                part.label = name
                self._add(self.parts.at(user, site), part, Use(site))

    def _skip_shared_code(self) -> None:
        """What outlined code refers to counts for each function that runs it."""
        shared = {part: self.edges[part] for part in self.parts.all if part.atom.is_outlined}
        for user in (part for part in self.parts.all if shared and part not in shared):
            for first in [each for each in self.edges[user] if each in shared]:
                use, self.edges[user][first] = self.edges[user][first], None
                for part in graphs.reachable([first], lambda p: shared.keys() & shared[p].keys()):
                    for target, inner in shared[part].items():
                        self._add(user, target, None if target in shared else inner and use)
        self.edges |= {part: {} for part in shared}

    def _add_neighbours(self, texts: dict[int, strings.Text]) -> None:
        """A part holds its padding, and the rest of its string or of its run of instructions."""
        used = {target for targets in self.edges.values() for target in targets}
        text_end = 0
        for before, part in itertools.pairwise(self.parts.all):
            if text := texts.get(before.address):
                text_end = text.address + text.size
            if part.atom.symbol or part.address in texts or part.atom.source != before.atom.source:
                continue
            if before.address < part.address < text_end or part not in used and _is_short(part):
                self._add(before, part)
            elif before.atom is part.atom and self._is_code(before) and self._is_code(part):
                self._add(before, part)

    def _is_code(self, part: Part) -> bool:
        mode = self._code.mode(part.atom.source.output, part.address)
        return self._code.is_executable(part.atom) and mode != "d" and not _is_stub(part)

    def _sections(self) -> Iterator[tuple[Node, Part]]:
        """Those of libraries and of assembly. The rest can be split by -ffunction-sections."""
        for part in self.parts.all:
            is_whole = part.piece.member or _ASSEMBLY.search(part.piece.file)
            if is_whole and (row := part.piece.row) and not _MERGED.match(row.name):
                yield row, part

    def _tie(self, members: Iterable[tuple[Node, Part]]) -> None:
        groups = collections.defaultdict(list)
        for group, part in members:
            groups[group].append(part)
        for group, tied in groups.items():
            for part in tied if tied[1:] else ():
                self._add(part, group)
                self._add(group, part)

    def _hold(self, loose: list[Part], found: references.References) -> None:
        """Finds what each part that no root leads to came in with, or makes it a root."""
        inputs = collections.defaultdict(list)
        for part in self.parts.all:
            inputs[_input(part)].append(part)
        strays = sorted(filter(self._is_stray, found.all), key=lambda each: each.address)
        for part in loose:
            holders: list[Node] = []
            if callees.is_veneer(part.atom):
                holders += (each for each, use in self.edges[part].items() if use)
            elif users := self._just_before(part, strays):
                for user in users:
                    self._add(self.parts.at(user.user, user.site), part, Use(user.site, True))
                continue
            elif (group := _input(part)) and (part.piece.member or part.atom.is_code):
                holders.append(hub := (group, "with its unused parts"))
                for each in inputs.pop(group, ()):
                    self._add(each, hub)
            else:
                holders += self._likely_section(part)
            for holder in holders:
                self._add(holder, part)
            if not holders:
                self.roots[part] = roots.reason(part)
        reached = self.reached()
        for part in (part for part in loose if part not in reached):
            self.roots[part] = roots.reason(part)
            reached.update(self.beyond(reached, [part]))

    def _is_stray(self, reference: references.Reference) -> bool:
        """Whether code points at the inside of a variable, or at padding."""
        user, _, target, address = reference
        if not user.is_code or target.is_code:
            return False
        return (
            address != target.address
            if target.symbol
            else not any(self.image.content(target, address, 4))
        )

    def _just_before(
        self, part: Part, strays: list[references.Reference]
    ) -> list[references.Reference]:
        """For a loop that counts from 1, a compiler points at the place before an array."""
        if part.atom.is_code or not part.atom.symbol:
            return []
        first, last = (
            bisect.bisect_left(strays, at, key=lambda each: each.address)
            for at in (part.address - _MOST_BIAS, part.address)
        )
        return strays[first:last]

    def _loose(self, reached: set[Node]) -> Iterator[Part]:
        """One from each group of parts that hold only each other, and that nothing else holds."""
        rest = {n: dict.fromkeys(out, 0) for n, out in self.edges.items() if n not in reached}
        heads = {node: cycle[0] for cycle in call_graph.cycles(rest) for node in cycle}
        held = {
            heads.get(target, target)
            for node, targets in rest.items()
            for target in targets
            if heads.get(target, target) != heads.get(node, node)
        }
        firsts = (node for node in rest if heads.get(node, node) == node and node not in held)
        return (node for node in firsts if isinstance(node, Part))

    def _likely_section(self, part: Part) -> list[Part]:
        """With no map, an unused function is taken to share a section with a neighbour."""
        if part.piece.row or not part.atom.is_code:
            return []
        before, after = self._symbol_at(part, -1), self._symbol_at(part, part.size)
        order = (after, before) if after in self.edges[part] else (before, after)
        return [
            each
            for each in order
            if each and each.atom.is_code and each.piece.file == part.piece.file
        ][:1]

    def _symbol_at(self, part: Part, offset: int) -> Part | None:
        """Past any padding."""
        found = self._at(part.address + offset)
        if found and not found.atom.symbol:
            found = self._at(found.address + (-1 if offset < 0 else found.size))
        return found if found and found.atom.symbol else None


def _input(part: Part) -> Node:
    """What a linker takes or leaves whole: a library's member, or another file's section."""
    row = part.piece.row
    return part.piece.member or (row if row and not _MERGED.match(row.name) else None)


def _is_short(part: Part) -> bool:
    is_table = part.atom.source.output.startswith(
        (*references.ONLY_DESCRIBES, ".rel", ".dyn", ".got")
    )
    return part.size < _MOST_PADDING and not is_table and not _is_stub(part) and not part.label


def _is_stub(part: Part) -> bool:
    return part.atom.source.output.startswith(references.STUBS)
