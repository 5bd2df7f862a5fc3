import pytest

from compiler_opt.compiling import compiled
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus
from compiler_opt.rl import workspace as workspaces
from compiler_opt.shrink.search import module_program, unit_state

SHARED = "_Z6sharedi"


def without_shared(target, growth):
    """The module as if it had inlined the shared function, at this cost to each caller."""
    pieces = {
        name: piece._replace(
            size=piece.size + growth * (SHARED in piece.references),
            references=tuple(other for other in piece.references if other != SHARED),
        )
        for name, piece in target.plain.pieces.items()
        if name != SHARED
    }
    return unit_state.UnitState(compiled.CompiledModule({}, pieces), {InliningRule(SHARED): 1})


@pytest.mark.parametrize(("growth", "pays"), [(10, True), (500, False)])
def test_a_policy_is_taken_where_only_all_modules_together_gain(project, growth, pays):
    env = workspaces.LearningWorkspace(corpus.load(str(project.corpus)), project.compiler)
    surveyed = module_program.ModuleProgram(env, [str(project.binary)])
    surveyed.compile_plain(executors.InlineExecutor())
    users, cost = sorted(surveyed.model.users(SHARED)), surveyed.model.cost(SHARED)
    assert len(users) == 2
    surveyed.keep_best_subset(
        {name: without_shared(surveyed.targets[name], growth) for name in users}
    )
    assert surveyed.saved == (cost - 2 * growth if pays else 0)
    assert [bool(surveyed.targets[name].state.settings) for name in users] == [pays, pays]
