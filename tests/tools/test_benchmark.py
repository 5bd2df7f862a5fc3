import os
import sys

import pytest

from tests import helpers

if not hasattr(os, "sched_getaffinity"):
    pytest.skip("the benchmark needs Linux", allow_module_level=True)

from tools.benchmark import __main__ as command
from tools.benchmark import packages, projects, sections


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("set(CMAKE_C_COMPILER_LAUNCHER env)", "would not be steered"),
        ("add_compile_options(-O3)", "would not be built with -Oz"),
    ],
)
def test_a_build_whose_project_overrides_ours_is_not_measured(tmp_path, line, message):
    for tool in ("cmake", "ninja", projects.CC):
        helpers.need(tool)
    checkout = projects.Checkout(packages.Project("tiny"), tmp_path)
    checkout.source.mkdir(parents=True)
    (checkout.source / "m.c").write_text("int main(void) { return 0; }")
    lists, start = checkout.source / "CMakeLists.txt", "project(tiny C)\n"
    lists.write_text(f"{start}add_executable(m m.c)")
    checkout.configure(tmp_path / "build", launcher=True)
    lists.write_text(f"{start}{line}\nadd_executable(m m.c)")
    with pytest.raises(SystemExit, match=message):
        checkout.configure(tmp_path / "build", launcher=True)


def run_benchmark(monkeypatch, work, *words):
    monkeypatch.setenv("COMPILER_OPT_CACHE", "")  # The command sets it.
    monkeypatch.setattr(sys, "argv", ["benchmark", f"--work={work}", *words])
    command.main()


def test_all_goes_on_where_it_stopped_unless_its_options_have_changed(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sections, "ALONE", ["commands"])
    monkeypatch.setattr(sections, "ON_ONE_CORE", [])
    ran = []
    for words in (["all"], ["all"], ["all", "--minutes=1"], ["commands", "--minutes=1"]):
        run_benchmark(monkeypatch, tmp_path, *words, "--only=nothing")
        ran.append("(done before)" not in capsys.readouterr().out)
    assert ran == [True, False, True, True]


def test_a_section_that_fails_is_named_and_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "ALONE", ["pictures"])  # It has nothing to draw from.
    monkeypatch.setattr(sections, "ON_ONE_CORE", ["gcc", "speed"])
    with pytest.raises(SystemExit, match=r"failed: pictures\.$"):
        run_benchmark(monkeypatch, tmp_path, "all", "--only=nothing")
    assert sorted(path.name for path in tmp_path.glob("*.run")) == ["gcc.run", "speed.run"]
