"""The result.json of a plan: what it saves, where, and what the guards refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from compiler_opt.base import results
from compiler_opt.compiling import rules
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.search import search
from compiler_opt.shrink.search.program import Program, Target

_MAX_ROWS = 300


def describe(
    program: Program,
    searched: search.Search,
    dropped: Sequence[str],
    settings: dict[str, Any],
) -> results.PlanResult:
    """The result as the model predicts it."""
    size = program.default_size - program.saved
    out = results.PlanResult(
        program.default_size,
        size,
        size,
        counts="linked" if program.counts_binaries else "object",
        measured=program.is_measured,
        compiles=program.compiles,
        interrupted=searched.interrupted,
        settings=settings,
        failures=program.failures,
        curve=searched.curve,
        dropped_by_tests=list(dropped),
        exports=results.Exports(sorted(program.lost_exports())),
    )
    for name, target in program.targets.items():
        state, sides = target.state, (target.plain, target.state.code)
        row = sides[0].object_size, sides[1].object_size, state.compiles, program.counts(name)
        out.modules += [results.TunedModule(twin.name, *row) for twin in target.twins]
        if state.settings and program.counts(name):
            out.functions += _changes(
                name, *({n: p.size for n, p in s.pieces.items()} for s in sides)
            )
            for key in state.settings:
                out.credit[key.kind] = out.credit.get(key.kind, 0) + state.saved.get(key, 0)
            out.frames += _changes(name, *(side.frames for side in sides))
        out.decisions += _decisions(target)
        out.attributes += sum(bool(key.changes) for key in state.settings)
        options = (key for key in state.settings if key.llvm_option)
        out.options += [results.ChosenOption(k.name, state.saved.get(k, 0), name) for k in options]
        refused = (key for key in state.refusals if key not in state.settings)
        out.refusals += [
            results.RefusedRule(k.function or k.name, *state.refusals[k], name) for k in refused
        ]
    out.modules.sort(key=lambda row: row.name)
    out.options.sort(key=lambda row: (-row.saved, row.option, row.module))
    out.refusals.sort(key=lambda row: (-row.cost, row.callee, row.module))
    out.rules = len(out.decisions)
    out.decisions = sorted(out.decisions, key=lambda row: (-row.saved, row.callee))[:_MAX_ROWS]
    out.functions, out.frames = _largest(out.functions), _largest(out.frames)
    return out


def _changes(
    module: str, old: Mapping[str, int], new: Mapping[str, int]
) -> list[results.FunctionSizes]:
    sizes = ((name, old.get(name, 0), new.get(name, 0)) for name in {*old, *new})
    return [
        results.FunctionSizes(name, before, after, module)
        for name, before, after in sizes
        if before != after and not name.startswith(".")
    ]


def _largest(rows: list[results.FunctionSizes]) -> list[results.FunctionSizes]:
    rows.sort(key=lambda row: (row.policy_size - row.default_size, row.name))
    return rows[:_MAX_ROWS] + rows[_MAX_ROWS:][-_MAX_ROWS:]


def _decisions(target: Target) -> list[results.Decision]:
    state = target.state
    callers: dict[Setting, set[str]] = {}
    for caller, calls in state.code.calls.items() if state.settings else ():
        for call in calls:
            callers.setdefault(call.callee_rule, set()).add(caller)
    return [
        results.Decision(
            key.name,
            min(callers[key]) if len(callers[key]) == 1 else f"{len(callers[key])} callers",
            rule != rules.NEVER,
            rules.describe(rule),
            state.saved.get(key, 0),
            target.module.name,
        )
        for key, rule in state.settings.items()
        if key in callers
    ]
