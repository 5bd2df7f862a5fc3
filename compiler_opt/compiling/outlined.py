"""Gives the bytes of outlined functions back to the functions that they were cut from.

The outliner numbers its functions afresh in each link. Left as they are, they would make nearly
every function look changed, and no flip could be told from another.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from compiler_opt.llvm.objects.parts import Piece

_PREFIX = "OUTLINED_FUNCTION_"


def shared_out(pieces: Mapping[str, Piece]) -> dict[str, Piece]:
    """The other pieces, each with the references of those that it calls, and its share of them."""
    cut = {name: piece for name, piece in pieces.items() if name.startswith(_PREFIX)}
    uses = collections.Counter(t for piece in pieces.values() for t in piece.references if t in cut)

    def whole(piece: Piece) -> Piece:
        if not (parts := [name for name in piece.references if name in cut]):
            return piece
        more = sum((cut[name].size + cut[name].link_overhead) / uses[name] for name in parts)
        targets = (t for each in (piece, *map(cut.__getitem__, parts)) for t in each.references)
        kept = tuple(target for target in targets if target not in cut)
        return piece._replace(size=piece.size + round(more), references=kept)

    return {name: whole(piece) for name, piece in pieces.items() if name not in cut}
