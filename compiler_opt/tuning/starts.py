"""Where a module's search can start from. A worker runs these, and each obeys the guards."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Set

from compiler_opt import errors
from compiler_opt.plans import replay
from compiler_opt.plans import rules as plan_rules
from compiler_opt.policies import loading
from compiler_opt.size import compiled, credit
from compiler_opt.tuning import flips, overruling, survivors, trials

# Each drops some rules, so few are needed. The budget does not limit them: rules would be lost.
_COMPILES_TO_SETTLE = 12


def from_rules(
    job: trials.ModuleJob,
    rules: flips.Rules,
    saved: Mapping[str, int],
    compiles: int = _COMPILES_TO_SETTLE,
) -> trials.ModuleState:
    """The module under the rules, better or not. It stays as it was if they cannot be compiled."""
    runner = trials.TrialRunner(job)
    state = runner.state
    state.saved = {**state.saved, **saved}
    if settled := runner.settle(rules, compiles):
        state.rules, state.code = settled
    return state


def from_policy(job: trials.ModuleJob, compiles: int) -> trials.ModuleState:
    """The module under the rules that come closest to a policy's decisions."""
    unit = overruling.ChannelUnit.under(job.runner, job.file_paths, job.policy_path)
    runner = trials.TrialRunner(job, unit=unit)
    code = runner.attempt({})
    scores: dict[str, list[float]] = {}
    for _, call in unit.last.order if code else ():
        scores.setdefault(call.callee, []).append(call.preference)
    runner.state.preferences = {name: round(statistics.fmean(s), 2) for name, s in scores.items()}
    if code is None or job.state.rules:
        return runner.state
    lost = {call.callee for call in survivors.calls(loading.load(job.policy_path), code)}
    return _imitate(dataclasses.replace(job, state=runner.state), code, compiles - 1, lost)


def from_answers(job: trials.ModuleJob, answers: replay.Answers) -> trials.ModuleState:
    """The module under the rules that come closest to a version 1 plan's decisions."""
    unit = overruling.ChannelUnit(job.runner, job.file_paths, answers.advisor)
    runner = trials.TrialRunner(job, unit=unit)
    try:
        code = runner.compile({})
    except errors.PlanError:
        return runner.state  # The code has changed, so the answers were of no use any more.
    if replay.Answers.of(unit.last.episode) != answers:
        return runner.state
    return _imitate(dataclasses.replace(job, state=runner.state), code, _COMPILES_TO_SETTLE)


def _imitate(
    job: trials.ModuleJob,
    code: compiled.CompiledModule,
    compiles: int,
    left_out: Set[str] = frozenset(),
) -> trials.ModuleState:
    plain, weigh = job.state.code, job.size_model.weigh
    live, hosts = weigh(code.pieces).live, compiled.hosts(code)
    wanted = overruling.as_rules(code)
    in_live_code = {
        call.callee
        for caller, calls in code.calls.items()
        if any(live.get(host) for host in hosts.get(caller, ()))
        for call in calls
    } - left_out
    state = from_rules(
        job, {key: wanted[key] for key in wanted if key in in_live_code}, {}, compiles
    )
    # Rules that touch the same functions cannot be told apart, so they share their bytes.
    tried = [flips.without_sites(key, rule) for key, rule in state.rules.items()]
    breakdowns = weigh(plain.pieces), weigh(state.code.pieces)
    for effect in credit.split(tried, plain, state.code, breakdowns):
        for flip in effect.flips:
            state.saved[flip.key] = max(effect.gain, 0) // len(effect.flips)
    return state


def from_deal(job: trials.ModuleJob, callees: Mapping[str, int]) -> trials.ModuleState:
    """The module with every call to some functions inlined. Each comes with its share of a gain."""
    rules = job.state.rules | dict.fromkeys(callees, plan_rules.ALWAYS)
    return from_rules(job, rules, callees, compiles=1)
