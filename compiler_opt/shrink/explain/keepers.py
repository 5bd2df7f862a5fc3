"""The chain of references that keeps a symbol in a binary."""

from __future__ import annotations

import difflib
import heapq
import itertools

from compiler_opt import errors
from compiler_opt.base import views
from compiler_opt.binary.image import Atom, Image
from compiler_opt.shrink.explain import names, roots
from compiler_opt.shrink.explain.holding import Holding, Node
from compiler_opt.shrink.explain.parts import Part

_MOST_CHAINS = 20
_WEIGHT_OF_A_GUESS = 8  # A number that falls inside a variable may be no address at all.
_WEIGHT_OF_NO_ROOT = 1000


def matching(image: Image, wanted: str) -> list[Atom]:
    """By a symbol, by its name in the source, or by that without arguments."""
    if image.is_stripped and wanted not in image.named:
        raise errors.Error(f"{image.path} is stripped, and --why needs symbols. Link without -s.")
    spellings: dict[str, list[Atom]] = {}
    for symbol, atoms in image.named.items():
        for each in {symbol, names.shown(symbol), names.grouped(symbol)}:
            spellings.setdefault(each.replace(" ", ""), []).extend(atoms)
    text = wanted.replace(" ", "")
    endings = (a for name, atoms in spellings.items() if name.endswith(f"::{text}") for a in atoms)
    if found := spellings.get(text) or [a for a in image.atoms if a.symbol == text] or [*endings]:
        return list(dict.fromkeys(found))[:_MOST_CHAINS]
    near = "".join(f" Is it {name}?" for name in difflib.get_close_matches(text, spellings, 1))
    raise errors.Error(f"{image.path} has no symbol {wanted}. It may be inlined or dropped.{near}")


def chains(holding: Holding, wanted: list[Atom]) -> list[views.Chain]:
    """The shortest for each."""
    order, before = itertools.count(), dict[Node, Node]()
    heap: list[tuple[int, int, Node, Node]] = [
        (_WEIGHT_OF_NO_ROOT * (why == roots.UNUSED), next(order), root, None)
        for root, why in holding.roots.items()
    ]
    heapq.heapify(heap)
    while heap:
        weight, _, node, user = heapq.heappop(heap)
        if node not in before:
            before[node] = user
            for target, use in holding.edges[node].items():
                more = 1 if use and not use.is_guess else _WEIGHT_OF_A_GUESS
                heapq.heappush(heap, (weight + more, next(order), target, node))
    found = []
    for atom in wanted:
        chain: list[Node] = [holding.parts.at(atom, atom.address)]
        while user := before[chain[-1]]:
            chain.append(user)
        shown = [each.name if isinstance(each, Part) else "(linked in with it)" for each in chain]
        found.append(views.Chain(shown[::-1], holding.roots[chain[-1]]))
    return found
