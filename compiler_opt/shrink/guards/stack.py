"""The worst-case stack of each root grows by no more than its allowance."""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler_opt.binary.bounds import Bounds
from compiler_opt.binary.call_graph import CallGraph, Depth, Function
from compiler_opt.binary.image import Atom
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation
from compiler_opt.shrink.guards.repair import Fix, Remedies
from compiler_opt.shrink.guards.stack_budget import StackBudget

GUARD = "stack"
_PLACE = re.compile(r"^c\.|\.w\b|-?\b(0x[0-9a-f]+|\d+)\b")
_MOST_WAYS = 40  # From one root. Any others show in the next round of repairs.
_AT_UNKNOWN = Depth._fields.index("at_unknown")


class Way(NamedTuple):
    """Functions whose frames add up to `excess` bytes too many. One may be there several times."""

    functions: Sequence[Function]
    excess: float


def direct(graph: CallGraph, function: Function) -> int:
    """The most stack that a function needs by direct calls."""
    return graph.depths[function].direct


def check(pair: Comparison) -> Iterator[Violation]:
    if pair.has_same_code:
        return
    before, after, image = pair.old.graph, pair.new.graph, pair.old.image
    roots = [(old, pair.successors[old]) for old in before.roots if old in pair.successors]

    def allowance(depth: int) -> float:
        return pair.limits.stack_allowance(depth, image.is_hosted, by_rules=pair.is_for_rules)

    yield from _changed_unseen(pair)
    budget, violations = StackBudget(pair.limits.max_stack), []
    if pair.limits.max_stack:
        bounds = Bounds(pair.new.image, after)
        roots = [(o, n) for o, n in roots if not _is_within(bounds, n, budget.of(o.name))]
    for old, new in roots:
        depth, spare = before.depths[old], allowance(direct(before, old))
        if pair.is_for_rules and 0 < (used := _added_by_flags(pair, old)) <= spare:
            spare -= used  # Small additions, such as frame pointers and rules, share one allowance.
        if (most := budget.of(old.name)) is not None and depth.direct <= most:
            # Only direct calls can be shown to stay within it, so the other figures stay held.
            spare = min(spare, most - depth.direct)
        if found := overrun(depth, after, new, spare, most):
            violations.append(blame(pair, GUARD, new, *found))
    yield from violations
    if not violations and not pair.is_for_rules:
        yield from _through_pointers(pair, roots)


def _through_pointers(
    pair: Comparison, roots: Sequence[tuple[Function, Function]]
) -> Iterator[Violation]:
    """The roots that had such calls share one bound, so the deepest stands for them all."""
    before, after, is_told = pair.old.graph, pair.new.graph, False
    # A call that the old build made direct may go through its pointer again, and is no new one.
    targets = filter(None, map(pair.predecessors.get, after.pointer_targets))
    below = before.through({*before.pointer_targets, *targets})
    for old, new in sorted(roots, key=lambda root: -direct(after, root[1])):
        was, now = before.worst_case(old, below), after.worst_case(new)
        excess = now - was - pair.limits.stack_allowance(was, pair.old.image.is_hosted)
        had_some = before.depths[old].at_unknown is not None
        if excess > 0 and not (had_some and is_told):
            is_told |= had_some
            grown = [
                function
                for earlier, root in roots
                if root is new or root.is_taken and had_some
                for function in _too_deep(
                    after, root, _AT_UNKNOWN, before.depths[earlier].at_unknown or 0
                )
            ]
            detail = (
                f"would need {now:,} bytes of stack with its calls through pointers, not {was:,}"
            )
            yield blame(pair, GUARD, new, detail, [Way(grown, excess)])


def _is_within(bounds: Bounds, root: Function, budget: int | None) -> bool:
    """Whether all that a root can need is known to fit. A shared library's frames are not known."""
    most = bounds.of(root).most
    return budget is not None and most is not None and most <= budget and not bounds.calls_out(root)


def _changed_unseen(pair: Comparison) -> Iterator[Violation]:
    """A function whose stack cannot be followed must have the code that it had."""

    def likenesses(side: Side, function: Function) -> set[object]:
        """Where it lies changes the numbers in its instructions, and may change their lengths."""
        if (atom := function.atom or function.inside) is None or not atom.is_code:
            return set()  # The linker made it.
        shape = (_PLACE.sub("", text) for text in side.instructions(side.functions[atom]))
        return {atom.before_link, (function.name, function.frame, *shape)}

    unknown = [function for function in pair.old.graph.functions if function.unknown]
    shipped = {each for function in unknown for each in likenesses(pair.old, function)}
    for new in pair.new.graph.functions:
        atom = new.atom or new.inside
        if new.unknown and atom and atom.is_code and shipped.isdisjoint(likenesses(pair.new, new)):
            detail = f"would change, and its stack cannot be followed: {new.unknown}"
            if old := pair.predecessors.get(new):
                violation = pair.changed(GUARD, old, detail, set(unknown))
                last = pair.leaving(atom, groups=["sections"])
                yield violation._replace(remedies=[*violation.remedies, *last])
            else:
                users = [user for user in pair.new.users.get(atom, ()) if user.is_code]
                remedies = [pair.inline_again(atom), pair.hold(*users), *pair.leaving(atom, *users)]
                yield pair.violation(GUARD, atom, detail, remedies, *users)


def overrun(
    before: Depth, graph: CallGraph, root: Function, spare: float, budget: int | None = None
) -> tuple[str, list[Way]] | None:
    """If a root grows by more than `spare`: that in words, and the ways down that are too deep."""
    # What unknown code or a recursion takes is added to the depth there, so that is held too.
    places = "", " at a call out of sight", " on the way to a recursion"
    for measure, (where, was) in enumerate(zip(places, before, strict=True)):
        if was is None:
            continue
        limit = max(was + spare, budget or 0) if not where else was + spare
        if (now := graph.depths[root][measure] or 0) > limit:
            detail = f"would need {now:,} bytes of stack{where}, not {was:,}"
            return detail, _ways_down(graph, root, measure, limit)
    return None


def _added_by_flags(pair: Comparison, root: Function) -> int:
    shipped = (pair.shipped or pair.old).graph
    depths = [direct(shipped, function) for function in shipped.named.get(root.name, ())]
    return direct(pair.old.graph, root) - max(depths) if depths else 0


def _too_deep(
    graph: CallGraph, root: Function, measure: int, limit: float
) -> dict[Function, tuple[Function | None, int]]:
    """The functions on the ways down from a root that pass a limit, with a caller and a depth."""
    reached: dict[Function, tuple[Function | None, int]] = {root: (None, 0)}
    for function in (pending := [root]):
        for callee, depth in function.calls.items():
            at = reached[function][1] + depth
            if callee not in reached and at + (graph.depths[callee][measure] or 0) > limit:
                reached[callee] = function, at
                pending.append(callee)
    return reached


def _ways_down(graph: CallGraph, root: Function, measure: int, limit: float) -> list[Way]:
    """One through each function that is the last to be reached on its branch."""
    reached = _too_deep(graph, root, measure, limit)
    callers = {caller for caller, _ in reached.values()}
    below = {function: graph.depths[function][measure] or 0 for function in reached}
    excesses = {f: at + below[f] - limit for f, (_, at) in reached.items() if f not in callers}
    ways = []
    for end in sorted(excesses, key=lambda end: -excesses[end])[:_MOST_WAYS]:
        path, function = dict.fromkeys([end]), end
        while caller := reached[function][0]:
            path[function := caller] = None
        function = end
        while onward := {
            c: d + below[c] for c, d in function.calls.items() if c in below and c not in path
        }:
            path[function := max(onward, key=onward.__getitem__)] = None
        ways.append(Way(list(path), excesses[end]))
    return ways


def most_grown(growths: Mapping[Function, int], ways: Iterable[Way]) -> list[Function]:
    """Few that make up the excess of every way. At least one."""
    suspects: dict[Function, None] = {}
    for way in ways:
        added = collections.Counter[Function]()
        for function in way.functions:
            added[function] += growths[function]
        covered = sum(added[function] for function in suspects)
        for function, growth in added.most_common():
            if suspects and (growth <= 0 or covered >= way.excess):
                break
            covered += 0 if function in suspects else growth
            suspects[function] = None
    return list(suspects)


def blame(
    pair: Comparison, guard: str, where: Function, detail: str, ways: Sequence[Way]
) -> Violation:
    """Finds on some ways the new functions that grew most, and what was inlined into them."""
    growths = {f: _growth(pair, f) for f in dict.fromkeys(f for way in ways for f in way.functions)}
    if guard == GUARD:
        growths = {f: max(growth, _growth_below(pair, f)) for f, growth in growths.items()}
    suspects = most_grown(growths, ways)
    hosts = _with_callers(pair, suspects, growths)
    grown = _with_callers(pair, [each for each, growth in growths.items() if growth > 0], growths)
    callees = [callee.atom for each in suspects for callee in _heaviest(pair, each) if callee.atom]
    is_walled = bool(walls := pair.wall(*hosts)) and walls <= pair.repairs
    # A lower level leaves calls that were inlined, and each adds a frame.
    again = pair.inline_again(*(f.atom for f in growths if f.atom and (f.calls or f.at_pointer)))
    remedies: Remedies = [set() if is_walled else pair.link_noinline(*callees), again]
    remedies += [walls if callees else set(), pair.hold(*hosts), pair.hold(*grown)]
    # A turn is short, where the ways down from a root may be the whole program.
    on_the_way = [f.atom for f in growths if f.atom and not f.atom.is_outlined and guard != GUARD]
    remedies.append(pair.hold(*on_the_way))
    # This also forbids what the shipped build inlined, which may deepen another turn.
    remedies.insert(1 if guard == GUARD else len(remedies), pair.noinline(*callees))
    # With nothing inlined, the level is the likelier cause, and keeping it is the cheaper repair.
    groups = ("lto", "level") if callees and not is_walled else ("level", "lto")
    for atoms in (hosts, grown, on_the_way):
        remedies += pair.leaving(*atoms, groups=groups)
    assert where.atom
    return pair.violation(guard, where.atom, detail, remedies)._replace(
        functions={atom.name for atom in hosts}
    )


def _with_callers(
    pair: Comparison, functions: Sequence[Function], among: Container[Function]
) -> list[Atom]:
    """A function that is new is there because its callers no longer inline it."""
    new = (each for each in functions if each not in pair.predecessors)
    callers = (caller for each in new for caller in pair.new.graph.callers[each] if caller in among)
    return [each.atom for each in (*functions, *callers) if each.atom]


def _growth(pair: Comparison, function: Function) -> int:
    """Of its frame, or of what it holds during a call, as when that was a tail call or inlined."""
    if (old := pair.predecessors.get(function)) is None:
        return function.frame if function.atom else 0
    calls = ((depth, pair.successors.get(callee)) for callee, depth in old.calls.items())
    deeper = [function.calls[now] - depth for depth, now in calls if now in function.calls]
    added = (c for c in pair.no_longer_inlined(function) if c in function.calls)
    deeper += [function.calls[callee] + callee.frame - old.frame for callee in added]
    return max([function.frame - old.frame, *deeper])


def _growth_below(pair: Comparison, function: Function) -> int:
    """An inlined callee may have lost its own calls, as when an argument was a constant."""
    if (old := pair.predecessors.get(function)) is None:
        return 0
    added = (c for c in pair.no_longer_inlined(function) if c in function.calls)
    depths = (function.calls[callee] + direct(pair.new.graph, callee) for callee in added)
    return max(depths, default=0) - direct(pair.old.graph, old)


def _heaviest(pair: Comparison, function: Function) -> list[Function]:
    """Those of the callees that a function has absorbed whose frames may explain its growth."""
    if (old := pair.predecessors.get(function)) is None:
        return []
    weights = {}
    for callee in pair.inlined(old):
        if callee.atom and not pair.is_noinline(callee.atom):
            weights[callee] = max(each.frame for each in pair.absorbed(callee))
    forbidden = {repair.what for repair in pair.repairs if repair.kind == Fix.LINK_NOINLINE}
    weights = {c: weight for c, weight in weights.items() if c.name not in forbidden} or weights
    most = max(weights.values(), default=0)
    return [
        callee
        for callee, weight in weights.items()
        if weight >= min(most, _growth(pair, function) / 2)
    ]
