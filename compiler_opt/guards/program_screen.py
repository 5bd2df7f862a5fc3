"""Tells each module's screen what it needs to know of the other modules."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from compiler_opt.guards import recursion, screen
from compiler_opt.guards import settings as guard_settings
from compiler_opt.llvm.objects.parts import STRONG, WEAK
from compiler_opt.size import compiled, link_model


def for_modules(
    plain: Mapping[str, compiled.CompiledModule],
    model: link_model.ProgramModel,
    how: guard_settings.Guards,
    keep: Sequence[str],
    known: screen.Known,
) -> dict[str, screen.Screen]:
    """The screen of each module, from the plain compiles of all."""
    found = {}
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
    available = [frozenset(filter(link.users, external)) for link in model.links]
    shared: dict[tuple[int, ...], frozenset[str]] = {}
    for name, code in plain.items():
        links = tuple(at for at, link in enumerate(model.links) if name in link.rank)
        if links not in shared:
            sets = [available[at] for at in links] or [frozenset()]
            shared[links] = frozenset.intersection(*sets)
        found[name] = screen.Screen(
            code,
            recursive[name],
            tuple(keep),
            how.enabled,
            how.frame_allowance_bytes,
            recursive_on_error=recursive[name] - deep[name],
            known=known,
            available=shared[links],
            required={s for s in code.pieces if s in needed and STRONG not in linkages[s]},
            other_frames={
                call.callee: frames[call.callee]
                for calls in code.calls.values()
                for call in calls
                if call.callee in frames and call.callee not in code.frames
            },
        )
    return found
