"""Counts the bytes that reach a linked binary, without linking.

The model follows references from the roots, as section garbage collection does. It takes one
copy of each COMDAT function, folds identical code if the binary shows that the linker did, and
charges for each imported symbol. The binary tells it which modules were linked, in which order,
what the roots are, and whether the linker collected garbage at all.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Set

from compiler_opt import errors
from compiler_opt.binary import link_order, link_roots
from compiler_opt.llvm.objects.parts import LOCAL, STRONG, WEAK, Piece, SymbolTable

Pieces = Mapping[str, Piece]
# A dynamic symbol, its version, its relocation and its stub, less its name.
_IMPORT_BYTES = 67
_EXPORT_BYTES = 35
_SCOPE = "\0"


def _scoped(pieces: Pieces, module: str) -> dict[str, Piece]:
    """Gives local symbols names that no other module has."""
    renamed = {name: name + _SCOPE + module for name, p in pieces.items() if p.linkage == LOCAL}
    return {
        renamed.get(name, name): piece._replace(
            references=tuple([renamed.get(target, target) for target in piece.references])
        )
        for name, piece in pieces.items()
    }


def _plain(name: str) -> str:
    return name.partition(_SCOPE)[0]


@dataclasses.dataclass
class SizeBreakdown:
    """Where a module's bytes go. An account is a piece's name, or a class of folded pieces."""

    accounts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    folds: dict[str, set[str]] = dataclasses.field(default_factory=dict)  # Piece to its accounts.
    members: dict[str, int] = dataclasses.field(default_factory=dict)  # Size of each class.
    live: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # External functions that stay even if this module stops calling them.
    pinned: set[str] = dataclasses.field(default_factory=set)

    @property
    def total(self) -> int:
        return sum(self.accounts.values())

    def share(self, name: str) -> float:
        """A piece's bytes, or its part of those that it has with its folded twins."""
        folded = (self.accounts[each] / self.members[each] for each in self.folds.get(name, ()))
        return self.accounts[name] + sum(folded)


@dataclasses.dataclass
class _Rules:
    """What a binary shows about its link."""

    kept: set[str]  # Roots, for as long as something defines them.
    exported: frozenset[str]
    static: set[str] | None  # Defined outside the corpus; None if nothing is imported.
    folded: Mapping[str, str]
    keeps_all: bool = False  # There was no garbage collection.

    def cost(self, name: str, piece: Piece | None) -> tuple[str, int]:
        """The account that a live name is charged to, and its bytes."""
        if piece is None:
            imported = self.static is not None and name not in self.static
            return name, _IMPORT_BYTES + len(name) if imported else 0
        size = piece.size + piece.link_overhead
        if name in self.exported:
            return name, size + _EXPORT_BYTES + len(name)
        if not self.folded or not piece.content:
            return name, size
        targets = " ".join([self.folded.get(target, target) for target in piece.references])
        return f"={piece.content} {size} {zlib.crc32(targets.encode(errors='replace'))}", size


@dataclasses.dataclass
class _Surroundings:
    """The part of one binary that a module can change."""

    rules: _Rules
    needed: set[str]  # Referred to from the rest of the binary.
    earlier: dict[str, tuple[str, Piece]]  # Other modules' copies that win over this module's.
    later: dict[str, tuple[str, Piece]]  # And those that take over if it drops its own.
    paid: set[str]  # Classes of folded code that the rest of the binary has already.

    def live(self, module: str, pieces: Pieces) -> dict[str, tuple[str, Piece | None]]:
        """Each name that the linker keeps, with the module that supplies it."""
        defined = (pieces, self.earlier, self.later)
        kept, keeps_all = self.rules.kept, self.rules.keeps_all
        pending = [*self.needed, *(name for name, piece in pieces.items() if piece.retained)]
        pending += [name for names in defined for name in names if keeps_all or name in kept]
        live: dict[str, tuple[str, Piece | None]] = {}
        while pending:
            name = pending.pop()
            if name not in live:
                own = (module, pieces[name]) if name in pieces else None
                copy = self.earlier.get(name) or own or self.later.get(name) or ("", None)
                live[name] = copy
                if copy[1] is not None:
                    pending += copy[1].references
        return live


@dataclasses.dataclass
class SizeModel:
    """Weighs one module's object. Small enough to send to a worker."""

    module: str
    binaries: list[_Surroundings] | None  # None counts object bytes.
    other_users: dict[str, int]  # For a shared function, how many other modules call it.

    def exported(self) -> set[str]:
        return {name for binary in self.binaries or () for name in binary.rules.exported}

    def weigh(self, pieces: Pieces) -> SizeBreakdown:
        """What the binaries would take for the part that an object of this module can change."""
        breakdown = SizeBreakdown()
        breakdown.pinned = {
            name
            for name, piece in pieces.items()
            if piece.linkage == STRONG
            if all(name in b.needed or name in b.rules.kept for b in self.binaries or ())
        }
        if self.binaries is None:
            breakdown.accounts.update({name: piece.size for name, piece in pieces.items()})
            breakdown.live.update(pieces.keys())
            return breakdown
        scoped = _scoped(pieces, self.module)
        for binary in self.binaries:
            members = collections.Counter(binary.paid)
            for name, (owner, piece) in binary.live(self.module, scoped).items():
                account, size = binary.rules.cost(name, piece)
                plain = _plain(name) if owner == self.module else name
                breakdown.live[plain] += owner == self.module
                if account == name:
                    breakdown.accounts[plain] += size
                    continue
                breakdown.folds.setdefault(plain, set()).add(account)
                breakdown.accounts[account] += 0 if members[account] else size
                members[account] += 1
            breakdown.members.update(members)
        return breakdown


class BinaryModel:
    """What the linker would keep of one binary, kept up to date as its modules change."""

    def __init__(
        self, path: str, image: SymbolTable, modules: Mapping[str, Pieces], sees_all: bool
    ) -> None:
        image.require_symbols(path)
        order = link_order.linked_modules(image, modules)
        if not order:
            raise errors.ObjectError(
                f"{path} has none of the corpus's symbols. Is it from the same build?"
            )
        self.size = 0  # Only its changes mean anything: the model leaves out what cannot change.
        self.true_size = image.text_size
        self.rank = {module: index for index, module in enumerate(order)}
        self._pieces = {module: _scoped(modules[module], module) for module in order}
        # For each name, (is weak, rank) of the modules that define it. The linker takes the first.
        self._order = order
        self._definers: dict[str, list[tuple[bool, int]]] = collections.defaultdict(list)
        for module in order:
            self._add_definitions(module)
        self._live: dict[str, tuple[str, Piece | None]] = {}
        self._users: dict[str, dict[str, int]] = collections.defaultdict(dict)
        self._uses: collections.Counter[str] = collections.Counter()
        self._accounts: collections.Counter[str] = collections.Counter()
        winners = {name: self._copy(name) for name in self._definers}
        copies = {name: winner for name, winner in winners.items() if winner}
        self._rules = _infer_rules(image, copies, sees_all)
        whole = _Surroundings(self._rules, set(), copies, {}, set())
        whole.needed = {name for name, (_, piece) in copies.items() if piece.retained}
        for name, winner in whole.live("", {}).items():
            self._count(name, winner, 1)

    def users(self, name: str) -> Set[str]:
        """The modules whose live code refers to a name."""
        return self._users.get(name, {}).keys()

    def cost(self, name: str) -> int:
        """What would be saved if a COMDAT function or an import went, or else 0."""
        if name not in self._live or name in self._rules.kept:
            return 0
        return self._rules.cost(name, self._live[name][1])[1]

    def replace(self, module: str, pieces: Pieces) -> None:
        scoped = _scoped(pieces, module)
        names, around = self.surroundings(module, _mentioned(scoped))
        for name in names & self._live.keys():
            self._count(name, self._live[name], -1)
        for name, copy in around.live(module, scoped).items():
            if name not in self._live:
                self._count(name, copy, 1)
        for name, piece in self._pieces[module].items():
            definers = self._definers[name]
            del definers[bisect.bisect_left(definers, (piece.linkage == WEAK, self.rank[module]))]
        self._pieces[module] = scoped
        self._add_definitions(module)

    def lost_exports(self) -> set[str]:
        """The exported names that no module defines any more."""
        return {
            name for name in self._rules.exported & self._rules.kept if not self._definers[name]
        }

    def _add_definitions(self, module: str) -> None:
        for name, piece in self._pieces[module].items():
            bisect.insort(self._definers[name], (piece.linkage == WEAK, self.rank[module]))

    def surroundings(self, module: str, also: Iterable[str]) -> tuple[set[str], _Surroundings]:
        own = self._pieces[module]
        names: set[str] = set()
        earlier: dict[str, tuple[str, Piece]] = {}
        later: dict[str, tuple[str, Piece]] = {}
        fixed = set()
        pending = [*_mentioned(own), *also]
        while pending:
            name = pending.pop()
            if name in names:
                continue
            names.add(name)
            if other := self._copy(name, without=module):
                if other[1].linkage == STRONG and name in self._live:
                    # Whatever this module does, that function stays, and so does all it needs.
                    earlier[name] = other[0], Piece(0, STRONG, ())
                    fixed.add(name)
                    continue
                wins = other[1].linkage == STRONG or self.rank[other[0]] < self.rank[module]
                overridden = name in own and own[name].linkage == STRONG
                (earlier if wins and not overridden else later)[name] = other
                pending += other[1].references
        inside: collections.Counter[str] = collections.Counter()
        accounts: collections.Counter[str] = collections.Counter()
        names -= fixed
        for name in names & self._live.keys():
            piece = self._live[name][1]
            accounts[self._rules.cost(name, piece)[0]] += 1
            inside.update(piece.references if piece else ())
        needed = {name for name in names if self._uses[name] > inside[name]}
        paid = {account for account, count in accounts.items() if self._accounts[account] > count}
        rules, known = self._rules, names | earlier.keys()
        nearby = _Rules(
            known & rules.kept,
            rules.exported & known,
            None if rules.static is None else known & rules.static,
            rules.folded and {"": "", **{n: rules.folded[n] for n in known if n in rules.folded}},
            rules.keeps_all,
        )
        return names, _Surroundings(nearby, needed, earlier, later, paid)

    def _copy(self, name: str, without: str | None = None) -> tuple[str, Piece] | None:
        """The definition that the linker would take: a strong one, else the first."""
        modules = (self._order[rank] for _, rank in self._definers.get(name, ()))
        return next(((m, self._pieces[m][name]) for m in modules if m != without), None)

    def _count(self, name: str, copy: tuple[str, Piece | None], sign: int) -> None:
        owner, piece = copy
        if sign > 0:
            self._live[name] = copy
        else:
            del self._live[name]
        account, size = self._rules.cost(name, piece)
        was_paid = self._accounts[account] > 0
        self._accounts[account] += sign
        self.size += size * ((self._accounts[account] > 0) - was_paid)
        for target in piece.references if piece else ():
            users = self._users[target]
            users[owner] = users.get(owner, 0) + sign
            self._uses[target] += sign
            if not users[owner]:
                del users[owner]


def _mentioned(pieces: Pieces) -> set[str]:
    return {*pieces, *(target for piece in pieces.values() for target in piece.references)}


def _infer_rules(
    image: SymbolTable, copies: Mapping[str, tuple[str, Piece]], sees_all: bool
) -> _Rules:
    present = {name for name in copies if _plain(name) in image.symbols}
    pieces = {name: piece for name, (_, piece) in copies.items()}
    roots, keeps_all = link_roots.infer(image, pieces, present, sees_all)
    rules = _Rules(
        {name for name in present if pieces[name].linkage == STRONG} | roots
        if keeps_all
        else roots,
        image.exported,
        image.symbols.keys() - copies.keys() if image.imported else None,
        {},
    )
    retained = {name for name, (_, piece) in copies.items() if piece.retained}
    reached = _Surroundings(rules, retained, dict(copies), {}, set()).live("", {})
    # What is there though nothing in the corpus reaches it has a root that the model cannot see.
    definers = collections.Counter(map(_plain, present))
    rules.kept |= {
        name
        for name in present - reached.keys()
        if definers[_plain(name)] <= len(image.symbols[_plain(name)])
    }
    rules.keeps_all = keeps_all
    # Aliases share an address in any binary. Two functions with their own code do only if folded.
    classes = collections.Counter(
        image.folded[_plain(name)]
        for name in present
        if _plain(name) in image.folded and copies[name][1].content
    )
    if any(count > 1 for count in classes.values()):
        rules.folded = {n: image.folded[_plain(n)] for n in present if _plain(n) in image.folded}
    return rules


class ProgramModel:
    """The size being minimised: the binaries' text if there are any, else the objects'."""

    def __init__(
        self,
        images: Mapping[str, SymbolTable],
        modules: Mapping[str, Pieces],
        sees_all: bool = True,
    ) -> None:
        self.links = [BinaryModel(path, image, modules, sees_all) for path, image in images.items()]
        self._object_sizes = {name: _object_size(pieces) for name, pieces in modules.items()}
        self._object_total = sum(self._object_sizes.values())
        self.true_size = sum(link.true_size for link in self.links) or self.size

    @property
    def size(self) -> int:
        return sum(link.size for link in self.links) if self.links else self._object_total

    def lost_exports(self) -> set[str]:
        return {name for link in self.links for name in link.lost_exports()}

    def _links_of(self, module: str) -> list[BinaryModel]:
        return [link for link in self.links if module in link.rank]

    def counts(self, module: str) -> bool:
        return not self.links or bool(self._links_of(module))

    def users(self, name: str) -> set[str]:
        return {module for link in self.links for module in link.users(name)}

    def cost(self, name: str) -> int:
        return sum(link.cost(name) for link in self.links)

    def replace(self, module: str, pieces: Pieces) -> None:
        self._object_total += _object_size(pieces) - self._object_sizes[module]
        self._object_sizes[module] = _object_size(pieces)
        for link in self._links_of(module):
            link.replace(module, pieces)

    def size_model(self, module: str, callees: set[str]) -> SizeModel:
        """What weighs a module's trials. `callees` are functions that it may come to define."""
        if not self.links:
            return SizeModel(module, None, {})
        per_binary = [link.surroundings(module, callees)[1] for link in self._links_of(module)]
        shared = {name for around in per_binary for name in around.needed}
        other_users = {
            name: max(len(link.users(name)) - (module in link.users(name)) for link in self.links)
            for name in shared
        }
        return SizeModel(module, per_binary, other_users)


def _object_size(pieces: Pieces) -> int:
    return sum(piece.size for piece in pieces.values())
