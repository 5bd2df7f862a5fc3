import os
import shutil

import pytest

from compiler_opt import errors
from compiler_opt.llvm import toolchain
from compiler_opt.problems import support
from compiler_opt.testing import fakes
from tests import helpers


def test_the_bundled_clang_can_do_everything():
    assert support.of(toolchain.inspect(toolchain.bundled_clang())).has_default


def test_clang_19_is_refused_for_the_heuristic_but_runs_a_policy(tmp_path):
    old = toolchain.inspect(helpers.need("clang-19"))
    assert (support.of(old).has_channel, support.of(old).has_default) == (True, False)
    project = helpers.Project(tmp_path, old)
    project.extract()
    paths = {"data_path": project.corpus, "output_path": tmp_path / "snapshot"}
    assert "inlining_default is always 0" in helpers.error_of("collect", **paths)
    helpers.tool("collect", **paths, policy_path=helpers.threshold_policy(tmp_path / "policy", 999))
    trace = helpers.examples(paths["output_path"])["a_util.cc.o"]
    assert "inlining_default" not in trace.feature_lists.feature_list
    assert set(helpers.column(trace, "inlining_decision")) == {1}


def test_a_clang_without_the_channel_says_what_to_install(tmp_path):
    old = fakes.script(tmp_path / "clang-14", '[ "$1" = --version ] && echo clang version 14.0.6')
    with pytest.raises(errors.ToolchainError, match="clang-14 cannot take.*\nInstall clang 21"):
        support.of(toolchain.inspect(str(old))).require_channel()


def test_a_compiler_is_probed_once_until_it_changes(tmp_path, fake_clang):
    log, path = tmp_path / "log", tmp_path / "clang"
    fakes.script(path, f'echo >>{log}; exec {fake_clang} "$@"')
    support.of(toolchain.inspect(str(path)))
    runs = log.read_text()
    support.of(toolchain.inspect(str(path)))
    assert log.read_text() == runs
    os.utime(path, (1, 1))
    support.of(toolchain.inspect(str(path)))
    assert log.read_text() == 2 * runs


def test_homebrews_llvm_comes_before_the_bundled_one(tmp_path, fake_clang, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(toolchain, "HOMEBREW_PREFIXES", (str(tmp_path),))
    monkeypatch.delenv("HOMEBREW_PREFIX", raising=False)
    assert support.find_compiler().path == toolchain.bundled_clang()
    (tmp_path / "opt/llvm/bin").mkdir(parents=True)
    brewed = shutil.copy(fake_clang, tmp_path / "opt/llvm/bin/clang")
    assert support.find_compiler().path == str(brewed)


def test_doctor_marks_the_chosen_compiler(fake_clang):
    shown = helpers.tool("doctor", gin=[f"clang_path='{fake_clang}'"]).stdout
    assert f"* {fake_clang}: fake clang version 22.0.0\n    everything works (3 features)" in shown
