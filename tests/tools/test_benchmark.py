import pytest

from tests import helpers
from tools.benchmark import packages, projects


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
