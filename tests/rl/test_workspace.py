import dataclasses

import pytest

from compiler_opt import errors
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus
from compiler_opt.llvm import toolchain
from compiler_opt.rl import evaluation, size_check
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.testing import fakes
from tests import helpers


@pytest.fixture
def workspace(tmp_path, fake_clang):
    calls = [(30, 1)] * 40
    modules = {"a": ("ok", calls), "b": ("ok", [*calls, (0, 1)]), "c": "crash"}
    data = corpus.load(str(fakes.write_corpus(tmp_path / "c", fake_clang, modules)))
    return LearningWorkspace(data, toolchain.inspect(fake_clang))


def test_a_modules_key_changes_with_all_that_can_change_its_size(workspace):
    changes = [{}, {"llvm_size_path": "size"}, {"launcher_path": "size"}]
    edits = {"additional_flags": ["-g"], "delete_flags": ["-g"], "replace_flags": {"-O2": "-Oz"}}
    changes += [{"edits": corpus.FlagEdits(**{name: value})} for name, value in edits.items()]
    module = workspace.corpus.modules[0]
    assert len({dataclasses.replace(workspace, **c).key(module) for c in changes}) == len(changes)


def test_each_module_samples_from_a_stream_of_its_own(workspace, tmp_path):
    runner, policy = workspace.problem_runner(1), helpers.threshold_policy(tmp_path / "p", 30)
    drawn = []
    for module in workspace.corpus.modules[:2]:
        advisor = runner.advisor(module.file_paths, policy, samples_by_kind=False)
        with runner.compiler.compile(module.file_paths, advisor) as compilation:
            drawn.append(compilation.episode.decisions[:40])
    assert drawn[0] != drawn[1]


def test_evaluation_leaves_failures_out_and_refuses_too_many(workspace, tmp_path):
    arguments = workspace, executors.InlineExecutor(), helpers.threshold_policy(tmp_path / "p", 40)
    with pytest.raises(errors.Error, match="1 of 3 modules failed"):
        evaluation.evaluate(*arguments)
    result = evaluation.evaluate(*arguments, lenient=True)
    assert (result["default_size"], result["policy_size"]) == (1960, 1160)


def test_llvm_size_is_the_one_that_came_with_the_compiler(tmp_path, monkeypatch):
    clang = fakes.install(tmp_path / "llvm")
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (link := tmp_path / "bin/clang").symlink_to(clang)
    versioned, _ = (fakes.script(tmp_path / f"bin/llvm-size-{n}", "") for n in (22, 14))
    for expected in (tmp_path / "llvm/llvm-size", versioned):
        size_check.find_tool.cache_clear()
        assert size_check.find_tool(str(link)) == str(expected)
        expected.unlink()
    size_check.find_tool.cache_clear()
    assert size_check.find_tool(str(link)) is None
