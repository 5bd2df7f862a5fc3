"""Cuts a binary into the smallest parts that a link can keep or drop.

A function or a variable is one part. Bytes with no symbol are cut wherever something points into
them, so each string, each table of a switch and each record for unwinding is a part too.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from compiler_opt.binary.image import Atom
from compiler_opt.shrink.explain import names
from compiler_opt.shrink.explain.origins import Piece

_LETTERS_SHOWN = 40


@dataclasses.dataclass(eq=False, slots=True)
class Part:
    """`label` is the name of one that has no symbol with a size, if it has any."""

    piece: Piece
    address: int
    size: int
    label: str = ""

    @property
    def atom(self) -> Atom:
        return self.piece.atom

    @property
    def name(self) -> str:
        if self.atom.symbol:
            return names.shown(self.atom.name)
        return names.shown(self.label) or f"({self.atom.source.output} at {self.address:#x})"


class Parts:
    """`labels` gives names to some of the addresses in `edges`, at which unnamed bytes are cut."""

    def __init__(
        self, pieces: Sequence[Piece], edges: Iterable[int], labels: Mapping[int, str]
    ) -> None:
        self._edges, self._labels = sorted(set(edges)), labels
        self.all = [part for piece in pieces for part in self._cut(piece)]
        self._of_atom: dict[Atom, list[Part]] = collections.defaultdict(list)
        for part in self.all:
            self._of_atom[part.atom].append(part)

    def at(self, atom: Atom, address: int) -> Part:
        """An address outside the atom gives the nearest of its parts."""
        own = self._of_atom[atom]
        if len(own) == 1:
            return own[0]
        return own[max(bisect.bisect_right(own, address, key=lambda part: part.address) - 1, 0)]

    def _cut(self, piece: Piece) -> Iterator[Part]:
        start, end = piece.address, piece.address + piece.size
        inner = self._edges[
            bisect.bisect(self._edges, start) : bisect.bisect_left(self._edges, end)
        ]
        for at, stop in itertools.pairwise([start, *(() if piece.atom.symbol else inner), end]):
            yield Part(piece, at, stop - at, self._labels.get(at, ""))


def quoted(text: str) -> str:
    """The name of a string."""
    return repr(text[:_LETTERS_SHOWN] + "..." * (len(text) > _LETTERS_SHOWN))
