"""The chain of references that keeps a symbol in a binary."""

from __future__ import annotations

import difflib
import heapq
import itertools
import re

from compiler_opt import errors
from compiler_opt.base import views
from compiler_opt.binary.image import Atom, Image
from compiler_opt.binary.references import References
from compiler_opt.shrink.explain import names

_MOST_CHAINS = 20
_WEIGHT_OF_A_GUESS = 8  # A number that falls inside a variable may be no address at all.
_WEIGHT_OF_NO_ROOT = 1000
_RUN_AT_START = re.compile(r"\.((pre)?init|fini)(_array)?|\.[cd]tors")
_UNUSED = (
    "nothing that runs is seen to refer to it, so KEEP, `used`, or a section that it shares holds "
    "it. Build with -ffunction-sections -fdata-sections and -Wl,--gc-sections to drop the rest"
)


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


def chains(image: Image, references: References, wanted: list[Atom]) -> list[views.Chain]:
    """The shortest for each."""
    used = {
        target for user, targets in references.uses.items() for target in targets.keys() - {user}
    }
    reasons: dict[Atom, str] = {}
    for atom in image.atoms:
        if atom is image.entry:
            reasons[atom] = "it is the entry"
        elif _RUN_AT_START.fullmatch(atom.source.output):
            reasons[atom] = "it runs when the program starts or ends"
        elif not image.exports.keys().isdisjoint(atom.names):
            reasons[atom] = "it is exported"
        elif atom not in used:
            reasons[atom] = _UNUSED
    order, before = itertools.count(), dict[Atom, Atom | None]()
    heap: list[tuple[int, int, Atom, Atom | None]] = [
        (_WEIGHT_OF_NO_ROOT * (why == _UNUSED), next(order), atom, None)
        for atom, why in reasons.items()
    ]
    heapq.heapify(heap)
    while heap:
        weight, _, atom, user = heapq.heappop(heap)
        if atom not in before:
            before[atom] = user
            for target, is_start in references.uses.get(atom, {}).items():
                more = 1 if is_start and target.symbol else _WEIGHT_OF_A_GUESS
                heapq.heappush(heap, (weight + more, next(order), target, atom))
    found = []
    for atom in wanted:
        chain = [atom]
        while user := before.get(chain[-1]):
            chain.append(user)
        shown = [names.shown(each.name) for each in reversed(chain)]
        found.append(views.Chain(shown, reasons.get(chain[-1], _UNUSED)))
    return found
