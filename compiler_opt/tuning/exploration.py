"""Measures random flips of a policy's decisions, to learn from. A worker runs this."""

from __future__ import annotations

from compiler_opt.tuning import flip_traces, flips, ranking, trials


def explore(subject: trials.Subject, compiles: int, seed: int) -> tuple[trials.State, list[bytes]]:
    """Returns the module under the policy, with no flip kept, and a trace for each compile."""
    bench = trials.Workbench(subject, seed)
    state, traces = bench.state, []
    state.follows_policy = state.started = True
    state.build = build = bench.compile({}).build
    bill = bench.scale.weigh(build.pieces)
    for _ in range(compiles - 1):
        candidates = bench.open_flips(build, bill, ranking.doubt)
        if not candidates:
            break
        chosen = flips.independent(ranking.shuffled(candidates, bench.random))
        if measured := bench.measure(chosen, {}, build):
            traces += flip_traces.encode(bench, measured, build)
    return state, traces
