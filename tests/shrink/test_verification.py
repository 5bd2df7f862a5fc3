"""What the guards blame for nothing during a search is put back."""

import pytest

from compiler_opt.shrink import verification
from compiler_opt.shrink.flags import budget
from compiler_opt.shrink.guards import guarded_build
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.plan import plan
from compiler_opt.tools import shrink
from tests.shrink.guards import cases, projects
from tests.shrink.projects import linux_only
from tests.shrink.search.test_options import LOOPS

pytestmark = [linux_only, pytest.mark.slow]


def kinds(path):
    return {key.kind for key in plan.read(str(path)).settings}


def test_only_the_option_at_fault_is_lost(tmp_path, monkeypatch, capsys):
    names = [f"loop{n}" for n in range(40)]
    calls = "".join(f"{name}(0, 0, 0, PORT(0));" for name in names)
    sources = {
        "loops.c": LOOPS,
        "main.c": f"void use() {{}} void reset(void) {{ {calls} }}",
        "link.ld": projects.script(cases.TEXT),
    }
    project = projects.Project(tmp_path, sources, "-Oz -ffunction-sections -Wno-implicit")
    real_build = guarded_build.GuardedBuild.build

    def build(self, plan_path, *more):
        self.has_option = bool(plan_path) and "option" in kinds(plan_path)
        return real_build(self, plan_path, *more)

    def violations(self, trial, facts):
        """Blame takes the functions' own settings out before any option."""
        broken = Violation("stack", "reset", "would grow", functions={"reset", *names})
        return [broken] * self.has_option

    monkeypatch.setattr(guarded_build.GuardedBuild, "build", build)
    monkeypatch.setattr(guarded_build.GuardedBuild, "violations", violations)
    monkeypatch.setattr(budget.Budget, "can_judge_search", lambda self, seconds: True)
    monkeypatch.setattr(verification, "_WORTH_A_BUILD", 0)
    monkeypatch.chdir(tmp_path)
    words = ["--build_command=make -sB", "--binary=app", "--output_path=plan", "--num_workers=1"]
    shrink.COMMAND.invoke(shrink.main, [*words, "--gin_bindings=Tune.share_for_extra_flags=0"])
    assert capsys.readouterr().err.count("Taking out the rules at fault") >= 2
    assert kinds(project.plan) == {"attribute"}
