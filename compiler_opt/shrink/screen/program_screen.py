"""Makes the screens of some units, each with what it needs to know of the others."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence, Set

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled
from compiler_opt.llvm.objects.parts import STRONG, WEAK
from compiler_opt.shrink.screen import recursion, screen


def for_units(
    plain: Mapping[str, compiled.CompiledModule],
    keep: Sequence[str],
    enabled: bool,
    *,
    frame_allowance: int = screen.FRAME_ALLOWANCE_BYTES,
    known: screen.Known = screen.Known(),  # noqa: B008
    binaries: Sequence[link_model.BinaryModel] = (),
    exported: Set[str] = frozenset(),
) -> dict[str, screen.Screen]:
    """From their plain compiles. `exported` has the symbols that unseen code may need."""
    screens = {}
    recursive = recursion.recursive_functions(plain)
    deep = recursion.recursive_functions(plain, through_errors=False)
    needed = set().union(*(code.undefined() for code in plain.values()))
    linkages, frames = collections.defaultdict(set), dict[str, int]()
    for code in plain.values():
        for name, piece in code.pieces.items():
            linkages[name].add(piece.linkage)
            if piece.linkage == WEAK and name in code.frames:
                frames[name] = max(frames.get(name, 0), code.frames[name])
    # Live code needs these already, so the link that works today has them.
    external = needed - linkages.keys()
    available = [frozenset(filter(link.users, external)) for link in binaries]
    shared: dict[tuple[int, ...], frozenset[str]] = {}
    for name, code in plain.items():
        links = tuple(at for at, link in enumerate(binaries) if name in link.rank)
        if links not in shared:
            sets = [available[at] for at in links] or [frozenset()]
            shared[links] = frozenset.intersection(*sets)
        screens[name] = screen.Screen(
            code,
            recursive[name],
            tuple(keep),
            enabled,
            frame_allowance,
            recursive_on_error=recursive[name] - deep[name],
            known=known,
            available=shared[links],
            required={
                s for s in code.pieces if s in exported or s in needed and STRONG not in linkages[s]
            },
            other_frames={
                call.callee: frames[call.callee]
                for calls in code.calls.values()
                for call in calls
                if call.callee in frames and call.callee not in code.frames
            },
        )
    return screens
