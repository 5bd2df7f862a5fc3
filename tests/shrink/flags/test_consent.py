"""LTO is the user's decision, and another linker needs tests that run the binary."""

import os
import signal
import subprocess
import sys

import pytest

from compiler_opt.builds import user_build
from compiler_opt.shrink.flags.consent import Consent
from compiler_opt.shrink.plan import build_flags, index
from tests import helpers
from tests.shrink.guards import projects
from tests.shrink.projects import linux_only

pytestmark = linux_only
SOURCES = {
    "main.c": "unsigned checksum(const char *, int); int helper(int);"
    "int main(int count, char **words) { return checksum(*words, count - 1) + helper(count) - 3; }",
    "helper.c": "int helper(int n) { return 2 * n + 1; }",
}


@pytest.mark.parametrize(
    ("consent", "covered"),
    [
        (Consent(), set()),
        (Consent(is_tested=True), {"lld"}),
        (Consent(frozenset({"lto"})), {"lld", "lto", "thin-lto"}),
        (Consent(frozenset({"thin-lto"})), {"lld", "thin-lto"}),
        (Consent(has_lto=True), {"lto", "thin-lto"}),
    ],
)
def test_what_needs_consent(consent, covered):
    asked = {"lld", "lto", "thin-lto", "no-lto", "icf-all"}
    assert {name for name in asked if not consent.objection([name])} == covered


def test_allowing_lto_overrules_no_guard():
    consent = Consent(frozenset({"lto", "lld", "gc-sections"}), True, True)
    assert not consent.overrules_guards(["lto"]) and not consent.overrules_guards(["lld"])
    assert consent.overrules_guards(["sections", "gc-sections"])


@pytest.mark.parametrize(("version", "allowed"), [(3, ["lto"]), (4, [])])
def test_an_earlier_plan_that_has_lto_allows_it(tmp_path, version, allowed):
    (tmp_path / "plan.json").write_text(
        f'{{"format_version": {version}, "compiler": "", "keep": [], "dropped": [], '
        '"flags": ["lld", "lto"]}'
    )
    assert index.read(str(tmp_path)).allowed == allowed


@pytest.fixture
def built(tmp_path, monkeypatch):
    (project := projects.Project(tmp_path, SOURCES)).make()
    monkeypatch.chdir(tmp_path)
    return project


@pytest.mark.parametrize(
    ("test", "runs"),
    [
        ("./app", True),
        ("make -s app && env ./app", True),
        ("./app || sleep 60", True),
        ("true", False),
        ("./app || true", False),
        ("make -s app && test -x app && size app", False),
    ],
)
def test_tests_count_only_if_they_run_the_binary(built, test, runs):
    before, names = built.binary.stat(), set(os.listdir())
    user = user_build.UserBuild("", test, ["app"], 60)
    assert not user.test(None)
    assert user.runs("app", 2) == runs
    after = built.binary.stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert set(os.listdir()) == names


def test_tests_run_a_library_though_the_loader_could_find_another_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.c").write_text("int a(void) { return 0; }")
    (tmp_path / "main.c").write_text("int a(void); int main(void) { return a(); }")
    for place in ("built", "installed"):
        os.mkdir(place)
        helpers.run([helpers.need("clang-22"), "-shared", "a.c", "-o", f"{place}/liba.so"])
    helpers.run(["clang-22", "main.c", "-Lbuilt", "-la", "-o", "app"])
    user = user_build.UserBuild("", "LD_LIBRARY_PATH=built:installed ./app", [], 60)
    assert not user.test(None)
    assert user.runs("built/liba.so", 5) and not user.runs("installed/liba.so", 5)


def test_the_binary_comes_back_if_we_are_killed_meanwhile(built):
    content = built.binary.read_bytes()
    program = "import os; from compiler_opt.builds import swapping\n"
    program += "with swapping.unrunnable('app'): os.killpg(0, 9)"
    done = subprocess.run([sys.executable, "-c", program], start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    helpers.wait_for(lambda: built.binary.read_bytes() == content)


@pytest.mark.slow
def test_lto_is_priced_until_it_is_allowed_and_then_remembered(built):
    def flags():
        return set(index.read(str(built.plan)).flags)

    done = built.shrink(allow=None, test_command="true")
    assert "passes even if app cannot be run" in done.stderr
    assert "has not been tested" in done.stdout
    assert "gc-sections" in flags() and flags().isdisjoint(["lld", "icf", *build_flags.LTO])

    printed = built.shrink(allow=None, test_command="./app").stdout
    assert "passed the tests" in printed and flags().isdisjoint(build_flags.LTO)
    saved = built.trials()["lto"]["saved"]
    assert f"would save {saved} bytes with --allow lto. Check that" in printed

    built.shrink(allow="lto")
    assert {"lld", "lto"} <= flags()
    built.shrink(allow=None)
    assert {"lld", "lto"} <= flags()


@pytest.mark.slow
def test_a_build_that_has_lto_keeps_it(tmp_path):
    project = projects.Project(tmp_path, SOURCES, flags="-O2 -flto", link="-fuse-ld=lld")
    project.shrink(allow=None)
    project.make(project.plan)
    assert "Oz" in index.read(str(project.plan)).flags
    assert (tmp_path / "helper.o").read_bytes().startswith(b"BC")
