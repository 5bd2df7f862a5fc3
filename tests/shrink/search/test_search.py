"""The search's own parts, each of which a whole run could do without and still save bytes."""

import itertools
import pathlib
import random
import time
import types

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, rules
from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus
from compiler_opt.llvm import llvm_options
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.rl import workspace as workspaces
from compiler_opt.shrink.search import (
    candidate_features,
    flips,
    module_program,
    ranking,
    rounds,
    search,
    unit_climb,
    unit_state,
)
from compiler_opt.shrink.search.moves.options import UNRANKED, Options
from compiler_opt.shrink.search.moves.packed_flips import PackedFlips
from tests import helpers


def refused(**callers):
    """A module in which each caller has calls to (callee, its size, the call's cost)."""
    code = compiled.CompiledModule({}, {})
    for caller, calls in callers.items():
        code.calls[caller] = [compiled.Call(name, 0, 0, cost) for name, _, cost in calls]
        code.pieces[caller] = Piece(100, "strong", tuple(name for name, *_ in calls))
        code.pieces |= {n: Piece(size + 30, "weak", (), symbol_size=size) for n, size, _ in calls}
    return code


def features_of(code):
    size_model = link_model.SizeModel("module", None, {})
    climb = unit_climb.UnitClimb(unit_climb.Job(None, size_model, unit_state.UnitState(code)))
    return candidate_features.CandidateFeatures(climb, {}, code)


def ranked(code):
    among = features_of(code)
    found = flips.possible(code, among.breakdown)
    gains = ranking.expected_gains(ranking.FLIPS, [among.describe(flip) for flip in found])
    for flip, gain in zip(found, gains, strict=True):
        flip.expected_gain = gain
    return ranking.best_first(found, random.Random(0))


def test_a_callee_that_would_go_is_tried_before_one_that_would_be_copied():
    code = refused(a=[("copied", 200, 300)] * 6, b=[("single", 200, 300)])
    assert [flip.setting.name for flip in ranked(code)] == ["single", "copied"]


def test_the_ranking_was_fitted_to_the_descriptions_that_it_gets():
    code = refused(a=[("f", 200, 300)])
    names = {*llvm_options.REASONS, *llvm_options.ENDINGS} - {*UNRANKED}
    tried = {
        ranking.FLIPS: ranked(code),
        ranking.OPTIONS: [flips.Flip(LlvmOption(name)) for name in names],
    }
    for kind, found in tried.items():
        described = set().union(*map(features_of(code).describe, found))
        assert described == set(helpers.read_json(pathlib.Path(ranking.PATH))[kind]["inputs"])


def test_a_threshold_picks_out_the_cheap_calls_to_a_callee():
    code = refused(a=[("f", 200, 300)], b=[("f", 200, 20)], c=[("f", 200, 280)])
    found = {flip.value: [caller for caller, _ in flip.sites] for flip in ranked(code)}
    assert found == {rules.ALWAYS: ["a", "b", "c"], 21: ["b"], 281: ["b", "c"]}


def test_a_round_compiles_when_an_option_is_worth_more_than_only_some_draws_of_flips(monkeypatch):
    code = refused(a=[("f", 200, 300), ("g", 200, 300)])  # A compile can try only one.
    gains = {ranking.FLIPS: [100, 101], ranking.OPTIONS: [100.5]}
    monkeypatch.setattr(ranking, "expected_gains", lambda kind, rows: gains[kind][: len(rows)])
    job = unit_climb.Job(
        types.SimpleNamespace(measure=lambda *_: code),
        link_model.SizeModel("module", None, {}),
        unit_state.UnitState(code),
        llvm_options=list(llvm_options.REASONS)[:1],
        moves=(Options, PackedFlips),
    )
    for seed in range(50):
        assert rounds.run(job, 2, seed).compiles, seed


def test_a_search_ends_though_its_rounds_promise_gains_and_compile_nothing(project, monkeypatch):
    monkeypatch.setattr(rounds, "run", lambda job, *_: job.state)
    env = workspaces.LearningWorkspace(corpus.load(str(project.corpus)), project.compiler)
    program = module_program.ModuleProgram(env, [str(project.binary)])
    program.compile_plain(executor := executors.InlineExecutor())
    searching = search.Search(
        *(program, executor, search.Request(compiles_per_module=60), time.monotonic()),
        chosen=set(program.targets),
        curve=[],
    )
    assert len(list(itertools.islice(searching.rounds(), 5))) == 1


def test_a_shared_function_goes_though_no_module_gains_by_dropping_it(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    # Most of it folds away for a constant mode, but not so much that a call becomes dearer.
    (tmp_path / "src/stage.h").write_text(
        'extern "C" void emit(int);\ninline int shared(int x, int mode) { emit(x); emit(x + 1); '
        "emit(x * 7); if (mode) { " + "emit(x ^ mode); emit(mode += x); " * 6 + "} return x; }"
    )
    for path, names in (("a", ("first", "second")), ("b", ("third",))):
        body = "".join(f"int {name}(int x) {{ return shared(x, 0) + 1; }}" for name in names)
        (tmp_path / f"src/{path}/util.cc").write_text(f'#include "../stage.h"\n{body}')
    (tmp_path / "src/unused.cc").write_text("")
    project.build(), project.extract()
    flags = {
        "data_path": project.corpus,
        "binary": project.binary,
        "gin": ["Tune.default_policy=''"],
    }
    helpers.tool("tune", output_path=tmp_path / "plan", **flags)
    decisions = helpers.read_json(tmp_path / "plan/result.json")["decisions"]
    assert sorted(row["module"] for row in decisions if "shared" in row["callee"]) == [
        "a_util.cc.o",
        "b_util.cc.o",
    ]
