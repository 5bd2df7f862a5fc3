"""Set COMPILER_OPT_TESTS_PROGRAMS for more programs than these few."""

import os

import pytest

from tests import helpers
from tests.shrink.guards import generated
from tests.shrink.projects import linux_only

pytestmark = linux_only


def observe(project):
    printed, _, stack = project.output().partition("\nstack ")
    return (printed, b"@(#)version" in project.binary.read_bytes()), int(stack)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPILER_OPT_TESTS_PROGRAMS", 2))))
def test_a_generated_program_behaves_the_same_after_shrink(tmp_path, monkeypatch, seed):
    project = generated.project(tmp_path, seed)
    project.make()
    (behaviour, stack), size = observe(project), project.size()
    # A few get every trial. With the short budget, a slow machine repairs the best guess whole.
    budget = "10m" if seed % 20 == 19 else "20s"
    gin = [f"Tune.share_for_extra_flags={int(budget == '10m')}"]
    monkeypatch.chdir(tmp_path)
    flags = {"build_command": "make -sB", "binary": "app", "output_path": "plan"}
    helpers.invoke("shrink", **flags, allow="lto", num_workers=1, gin=gin, time_budget=budget)
    project.make(project.plan)
    # Under GNU ld at -Oz, the guards may rightly refuse all that could save.
    assert project.size() < size + (project.trials().get("lld", {}).get("outcome") == "refused")
    assert observe(project)[0] == behaviour
    assert observe(project)[1] <= stack + generated.allowance(project, stack)
