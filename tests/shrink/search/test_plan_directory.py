"""`tune` never loses work or files, and never reports a false figure."""

import json
import os
import shutil
import sys

import pytest

from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.llvm import objects
from compiler_opt.shrink.plan import index, placement, plan
from compiler_opt.testing import fakes
from tests import helpers


class Tuned(helpers.Project):
    def tune(self, compiles=8, **flags):
        flags = {
            "binary": self.binary,
            "gin": ["Compile.inline=True", "Tune.attributes=False"],
            **flags,
        }
        paths = {"data_path": self.corpus, "output_path": self.root / "plan"}
        return helpers.tool("tune", max_compiles_per_module=compiles, **paths, **flags)

    def result(self):
        return helpers.read_json(self.root / "plan/result.json")

    def sizes(self):
        return self.result()["default_size"], self.result()["policy_size"]

    def rules(self):
        top = self.root / "plan/rules"
        return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*.csv")}


@pytest.fixture(scope="module")
def first(tmp_path_factory, compiler):
    project = Tuned(tmp_path_factory.mktemp("first"), compiler)
    project.build(), project.extract(), project.tune()
    assert set(project.rules()) == {"a/util.cc.csv", "b/util.cc.csv"}
    return project


@pytest.fixture
def tuned(first, tmp_path, compiler):
    """A copy of the tuned project in another place, with a corpus that names the first."""
    project = Tuned(tmp_path, compiler)
    for name in ("plan", "corpus", "build"):
        shutil.copytree(
            first.root / name,
            tmp_path / name,
            dirs_exist_ok=name == "build",
            ignore=shutil.ignore_patterns("compile_commands.json"),
        )
    return project


def test_rules_are_sorted_with_their_demangled_names_and_bytes(first):
    lines = first.rules()["a/util.cc.csv"].splitlines()
    assert lines[2::2] == sorted(lines[2::2])
    assert any(line.endswith(" bytes: Stage<2>::finish(int)") for line in lines[1::2])
    assert "," not in "".join(lines[1::2]), "clang would take such a comment for a rule"


def test_files_that_are_not_the_plans_stay(tuned):
    mine = [
        "notes.txt",
        "rules/mine.csv",
        "rules/main.cc.csv",
        ".search/mine.json",
        "modules/a.json",
    ]
    for name in mine:
        (tuned.root / "plan" / name).parent.mkdir(exist_ok=True)
        (tuned.root / "plan" / name).write_text("mine")
    tuned.tune(12)
    assert {(tuned.root / "plan" / name).read_text() for name in mine} == {"mine"}


@pytest.mark.parametrize(
    "content", ['{"terraform_version": "1.9"}', '{"format_version": 1}', "<<<"]
)
def test_another_plan_json_is_refused_and_stays(tuned, content):
    (tuned.root / "plan/plan.json").write_text(content)
    assert "Nothing was changed" in tuned.tune(ok=False).stderr
    assert (tuned.root / "plan/plan.json").read_text() == content


def test_a_plan_for_another_project_is_refused(tuned):
    index = tuned.root / "plan/plan.json"
    index.write_text(index.read_text().replace('.cc", "object', '.cpp", "object'))
    assert "a plan for other sources" in tuned.tune(ok=False).stderr


def test_a_filter_keeps_the_rest_of_the_plan_and_its_figures(first, tuned):
    tuned.tune(12, module_filter="^main")
    assert (tuned.rules(), tuned.sizes()) == (first.rules(), first.sizes())
    helpers.tool("extract", input=tuned.build_dir, output_dir=tuned.corpus, module_filter="main")
    tuned.tune()
    assert tuned.rules() == first.rules()
    assert "rules/a/util.cc.csv" in (tuned.root / "plan/plan.json").read_text()


def test_a_checked_in_plan_is_a_start_and_is_replaced_only_by_a_better_one(first, tuned):
    shutil.rmtree(tuned.root / "plan/.search")
    path = tuned.root / "plan/rules/a/util.cc.csv"
    path.write_text(path.read_text() + "# Reviewed.\n")
    tuned.extract(), tuned.tune(1)
    assert tuned.sizes() == first.sizes()
    assert "# Reviewed." in path.read_text()
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    tuned.tune(1)
    assert tuned.sizes()[1] > first.sizes()[1], "an edited plan is what counts"
    tuned.tune(12)
    assert tuned.sizes()[1] <= first.sizes()[1]


def test_the_wrong_binary_is_refused(first, tuned):
    (tuned.root / "other.cc").write_text("int main() { return 0; }")
    tuned.objects = {"other.o": "../other.cc"}
    tuned.build()
    assert "is another program" in tuned.tune(ok=False).stderr
    assert tuned.rules() == first.rules()


def test_a_binary_that_has_the_plan_is_never_taken_for_the_baseline(first, tuned):
    tuned.build(plan=tuned.root / "plan")
    assert "Counting from the build that an earlier run saw" in tuned.tune().stderr
    assert tuned.sizes() == first.sizes()
    helpers.edit(tuned.root / "src/main.cc", "31u + x", "31u + x * x - 77777")
    tuned.build(plan=tuned.root / "plan"), tuned.extract()
    assert "It has a plan already" in tuned.tune(ok=False).stderr
    tuned.build(), tuned.tune()
    assert tuned.sizes()[0] == objects.text_size(str(tuned.binary))


def test_a_full_disk_stops_the_search_and_costs_no_flip(first, tuned):
    shutil.rmtree(tuned.root / "plan")
    full = fakes.script(
        tuned.root / "full",
        f'case "$*" in *csv-path*) [ -e {tuned.root}/is-full ] && ulimit -f 1;; esac\n'
        'ulimit -c 0; exec "$@"',
    )
    gin = [f"launcher_path='{full}'", "Compile.inline=True", "Tune.attributes=False"]
    (tuned.root / "is-full").touch()
    assert "Free some space" in tuned.tune(gin=gin, ok=False).stderr
    (tuned.root / "is-full").unlink()
    tuned.tune(gin=gin)
    assert tuned.sizes() == first.sizes()


@pytest.mark.parametrize("name", ["module-*", "search"])
@pytest.mark.parametrize("change", ["cut", "renamed", "newer"])
def test_unreadable_state_is_an_error_that_loses_nothing(first, tuned, name, change):
    path = max(tuned.root.glob(f"plan/.search/{name}.json"), key=lambda p: p.stat().st_size)
    record = helpers.read_json(path)
    renamed = json.dumps(record).replace('"trials"', '"tries"').replace('"curve"', '"line"')
    texts = {"cut": "{", "renamed": renamed, "newer": '{"format_version": 9}'}
    path.write_text(texts[change])
    error = tuned.tune(ok=False).stderr
    assert (path.name in error, "Delete" in error) == (True, True)
    assert tuned.rules() == first.rules()


def test_a_corpus_that_is_not_optimised_gets_a_warning(tuned):
    for path in tuned.corpus.glob("*.cmd"):
        path.write_bytes(b"")
    done = helpers.tool("tune", data_path=tuned.corpus, output_path=tuned.root / "new")
    assert "warning: no module has a call to decide" in done.stderr
    assert "Apply" not in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="names a file in Latin-1")
def test_a_source_with_an_odd_name_is_tuned_and_gets_its_rules(tmp_path, compiler):
    project, name = helpers.Project(tmp_path, compiler), os.fsdecode(b"lat\xe9, $(x) [1].cc")
    shutil.copy(tmp_path / "src/a/util.cc", tmp_path / "src/a" / name)
    project.objects = {f"{name}.o": f"../src/a/{name}"}
    words = project.compile(f"{name}.o")
    entry = {"directory": str(project.build_dir), "file": words[-3], "arguments": words}
    (project.build_dir / "compile_commands.json").write_text(json.dumps([entry]))
    project.extract()
    helpers.tool("tune", data_path=project.corpus, output_path=tmp_path / "plan")
    helpers.tool("report", input=tmp_path / "plan", output_path=tmp_path / "report.html")
    env = {"COMPILER_OPT_PLAN": tmp_path / "plan", "COMPILER_OPT_STRICT": 1}
    helpers.run([helpers.LAUNCHER, *words], cwd=project.build_dir, env=env)
    result = helpers.read_json(tmp_path / "plan/result.json")
    size = objects.text_size(str(project.build_dir / words[-1]))
    assert size == result["policy_size"] < result["default_size"]


def test_a_module_outside_the_corpus_keeps_its_rules_only_while_its_source_is_there(tmp_path):
    for name in ("a.c", "b.c", "c.c"):
        (tmp_path / name).touch()
    paths = {f"{n}.o": placement.Paths(f"{tmp_path}/{n}.c", f"{tmp_path}/{n}.o") for n in "ab"}
    earlier = [
        plan.ModulePlan(index.Entry(f"{name}.o", f"{name}.c"), {InliningRule("f"): 1})
        for name in ("a", "b", "c", "gone")
    ]
    assert [each.entry.source for each in placement.place(paths, earlier).others] == ["c.c"]
