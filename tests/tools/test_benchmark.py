import sys

import pytest

from tests import helpers
from tools.benchmark import __main__ as command
from tools.benchmark import commands, packages, projects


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


def test_all_goes_on_where_it_stopped_unless_its_options_have_changed(
    tmp_path, monkeypatch, capsys
):
    runs = []
    monkeypatch.setenv("COMPILER_OPT_CACHE", "")  # The command sets it.
    monkeypatch.setattr(command, "FIGURES", ["commands"])
    monkeypatch.setattr(commands, "commands", lambda on: runs.append(on) or {"run": len(runs)})
    for words in (["all"], ["all"], ["all", "--minutes=1"], ["commands", "--minutes=1"]):
        monkeypatch.setattr(sys, "argv", ["benchmark", f"--work={tmp_path}", *words])
        command.main()
    printed = [line.strip() for line in capsys.readouterr().out.splitlines() if "run:" in line]
    assert printed == ["run: 1", "run: 1", "run: 2", "run: 3"]
