"""--max_stack and --accept lift what the user knows to be harmless, and no more."""

import pytest

from compiler_opt import errors
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.guards.stack_budget import StackBudget
from compiler_opt.shrink.plan import index
from tests import helpers
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only

pytestmark = linux_only


def merging(root, last="use(b);"):
    """LTO puts a buffer of 300 bytes under one of 200."""
    use = f"{cases.NOINLINE} void use(char *b) {{ PORT(0) = (unsigned)b; }}"
    sources = {
        "main.c": "void first(void), second(void);void reset(void) { for (;;) first(), second(); }",
        "both.c": f"{use} void first(void) {{ char b[300]; use(b); }}"
        f"{cases.NOINLINE} void second(void) {{ char b[200]; use(b); {last} }}",
        "link.ld": projects.script(cases.TEXT),
    }
    return projects.Project(root, sources)


def guards_broken(tmp_path, project, flags="lto", **limits):
    trial = projects.Trial(project, tmp_path, flags, limits=Guards(**limits))
    return {violation.guard for violation in trial.build()}


@pytest.mark.parametrize(
    ("limits", "broken"),
    [
        ({"max_stack": ["600"]}, set()),
        ({"max_stack": ["400"]}, {"stack"}),
        ({"max_stack": ["^reset$=600", "400"]}, set()),
        ({"max_stack": ["400"], "stack_allowance_bytes": 1000}, {"stack"}),
        ({"accept": ["^reset$"]}, set()),
        ({"accept": ["^first$"]}, {"stack"}),
    ],
)
def test_a_root_may_use_the_stack_that_it_has(tmp_path, limits, broken):
    assert guards_broken(tmp_path, merging(tmp_path / "src"), **limits) == broken


def test_a_budget_does_not_cover_code_that_cannot_be_seen(tmp_path):
    project = merging(tmp_path / "src", "void in_rom(void); in_rom(); use(b);")
    helpers.edit(project.root / "link.ld", "ENTRY", "in_rom = 0x100001; ENTRY")
    assert guards_broken(tmp_path, project, max_stack=["4096"]) == {"stack"}


def test_turns_stay_guarded(tmp_path):
    case = cases.CASES["a recursion"]
    project = projects.Project(tmp_path / "src", case.sources)
    assert guards_broken(tmp_path, project, case.flags, max_stack=["9999999"]) == {"recursion"}


@pytest.mark.parametrize("text", ["8k", "task=", "(=5", "-1"])
def test_a_budget_that_cannot_be_read_is_refused(text):
    with pytest.raises(errors.Error, match="--max_stack"):
        StackBudget([text])


@pytest.mark.slow
def test_the_plan_remembers_both_and_check_holds_each_root_to_its_own(tmp_path):
    project = merging(tmp_path)
    assert "names no root" in project.shrink(max_stack="rest=9", ok=False).stderr
    assert "Repairs" not in project.shrink(max_stack="reset=600", accept="^none$").stdout
    assert "Repairs" not in project.shrink().stdout
    assert index.read(str(project.plan)).guards == {
        "max_stack": ["reset=600"],
        "accept": ["^none$"],
    }
    helpers.tool("check", "--max_stack=1", binary=project.binary, max_stack="reset=600")
    done = helpers.tool("check", binary=project.binary, max_stack="reset=100", ok=False)
    assert "reset needs" in done.stderr
