import pytest

from tests import helpers
from tools.benchmark import packages, projects


def test_a_build_whose_project_replaces_the_launcher_is_not_measured(tmp_path):
    for tool in ("cmake", "ninja", projects.CC):
        helpers.need(tool)
    checkout = projects.Checkout(packages.Project("tiny"), tmp_path)
    checkout.source.mkdir(parents=True)
    (checkout.source / "m.c").write_text("int main(void) { return 0; }")
    lists, start = checkout.source / "CMakeLists.txt", "project(tiny C)\n"
    lists.write_text(f"{start}add_executable(m m.c)")
    checkout.configure(tmp_path / "build", launcher=True)
    lists.write_text(f"{start}set(CMAKE_C_COMPILER_LAUNCHER env)\nadd_executable(m m.c)")
    with pytest.raises(SystemExit, match="would not be steered"):
        checkout.configure(tmp_path / "build", launcher=True)
