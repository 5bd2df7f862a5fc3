import json
import os
import shutil

import pytest

from compiler_opt.llvm import objects, toolchain
from compiler_opt.testing import fakes
from tests import helpers


def test_a_plan_applies_after_the_checkout_moves_and_tells_equal_names_apart(moved, tuned):
    assert moved.build(plan=moved.root / "plan", strict=1) == ""
    for row in helpers.read_json(tuned / "result.json")["modules"]:
        assert objects.text_size(str(moved.build_dir / row["name"])) == row["policy_size"]
    assert moved.output() != moved.plain()


def test_the_launcher_adds_flags_and_becomes_the_compiler(moved):
    clang = " ".join(toolchain.driver(moved.compiler.path))
    body = f'[ "$1" = --version ] || echo $PPID "$@"; exec {clang} "$@"'
    spy = fakes.script(moved.root / "clang-spy", body)
    start = len(toolchain.driver(moved.compiler.path))
    done = moved.launch(words=[spy, *moved.compile(moved.OBJECT)[start:]], strict=1)
    parent, *arguments = done.stdout.split()
    assert int(parent) == os.getpid()
    assert "-inline-cost-full" in arguments
    assert "channel" not in done.stdout


def test_diagnostics_dependencies_and_response_files_are_the_compilers_own(moved):
    (moved.build_dir / "flags").write_text("-MD -MF out.d -Wmissing-prototypes")
    found = []
    for plan in ("", moved.root / "plan"):
        done = moved.launch("@flags", plan=plan, strict=1)
        depends = (moved.build_dir / "out.d").read_text()
        found.append((done.returncode, done.stdout, done.stderr, depends, moved.output()))
    assert "no previous prototype" in found[0][2]
    assert found[0][:-1] == found[1][:-1]
    assert found[0][-1] != found[1][-1]


def test_an_error_in_the_source_is_the_compilers_own(moved):
    (moved.root / "src/a/util.cc").write_text("not C++")
    ours, theirs = moved.launch(), moved.launch(plan="")
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr)


def test_rules_survive_an_edit_and_those_for_lost_functions_make_no_noise(moved):
    helpers.edit(moved.root / "src/stage.h", "emit(total); }", "emit(total); emit(1); }")
    helpers.edit(moved.root / "src/a/util.cc", "Stage<3>", "Stage<4>")
    assert "ILi3E" in moved.rules.read_text()
    done = moved.launch(strict=1)
    assert (done.returncode, done.stderr) == (0, "")
    names = " ".join(objects.pieces(str(moved.build_dir / moved.OBJECT)))
    assert "ILi2EE6finish" not in names
    assert "ILi4EE6finish" in names, "new code gets the heuristic"


def test_another_version_of_clang_uses_the_plan_and_says_so_once(moved):
    words = [helpers.need("clang-19"), *moved.flags, "-c", "../src/a/util.cc", "-o", moved.OBJECT]
    first, second = (moved.launch(words=words, strict=1) for _ in range(2))
    assert (first.returncode, first.stderr.count("\n"), second.stderr) == (0, 1, "")
    assert "note: using a plan from" in first.stderr
    planned = len(moved.output())
    moved.launch(words=words, plan="")
    assert planned < len(moved.output())


def test_a_plans_llvm_options_go_only_to_the_release_that_it_was_made_with(moved):
    plan = helpers.read_json(path := moved.root / "plan/plan.json")
    for entry in plan["modules"]:
        entry["options"] = {"-disable-lsr": 1}
    path.write_text(json.dumps(plan))
    words = [helpers.need("clang-19"), *moved.flags, "-c", "../src/a/util.cc", "-o", moved.OBJECT]
    own, other = (moved.launch("-v", words=each, strict=1).stderr for each in (None, words))
    assert "-disable-lsr" in own
    assert "-inline-cost-full" in other and "-disable-lsr" not in other


def test_the_launcher_can_say_any_text_in_an_ascii_locale(moved, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    helpers.edit(moved.root / "plan/plan.json", '"compiler": "', '"compiler": "Zo\\u00eb ')
    done = moved.launch(strict=1)
    assert (done.returncode, "a plan from Zoë " in done.stderr) == (0, True)


def test_a_clang_that_ignores_rules_gets_a_warning(moved):
    old = fakes.script(
        moved.root / "clang-17",
        'case "$*" in --version) echo clang version 17.0.1;; *csv-path*) exit 1;; esac',
    )
    done = moved.launch(words=[old, "-Oz", "-c", "../src/unused.cc"])
    assert (done.returncode, "Install clang 18 or newer" in done.stderr) == (0, True)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


FAULTS = {
    "format version 9": lambda m: helpers.edit(m.root / "plan/plan.json", 'ion": ', 'ion": 9'),
    "not valid JSON": lambda m: helpers.edit(m.root / "plan/plan.json", "{", "<<<<<<< HEAD\n{"),
    "is damaged": lambda m: helpers.edit(m.root / "plan/plan.json", '"rules/', '"../rules/'),
    "line 3": lambda m: rewrite(m.rules, lambda b: b.replace(b"000\n", b"000 \n")),
    "is not a rule": lambda m: m.rules.write_text("_Z6sharedi,alwaysinline\n"),
    "has a rule already": lambda m: rewrite(m.rules, lambda b: b + b),
    "Save it as UTF-8": lambda m: rewrite(m.rules, lambda b: b.decode().encode("utf-16")),
    "with LF or CRLF": lambda m: rewrite(m.rules, lambda b: b.replace(b"\n", b"\r")),
    "cannot read": lambda m: m.rules.unlink(),
    "does not exist": lambda m: shutil.rmtree(m.root / "plan"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_damaged_plan_warns_in_one_line_or_fails_if_strict(moved, cause):
    FAULTS[cause](moved)
    done = moved.launch()
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert done.stderr.startswith("compiler-opt-cc: warning: ")
    assert cause in done.stderr
    assert moved.output() == moved.plain()
    assert moved.launch(strict=1).returncode == 1
    assert not (moved.build_dir / moved.OBJECT).exists()


def test_a_plan_saved_on_windows_with_comments_gives_the_same_object(moved):
    moved.launch()
    expected = moved.output()
    for path in (moved.rules, moved.root / "plan/plan.json"):
        rewrite(path, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"))
    rewrite(moved.rules, lambda b: b + b"\r\n  # mine, all mine \xe9")
    assert moved.launch(strict=1).stderr == ""
    assert moved.output() == expected


@pytest.mark.parametrize("path", ["src/tests/util.cc", "src/tests/a/util.cc", "other/a/util.cc"])
def test_another_file_of_the_same_name_gets_no_rules(moved, path):
    (moved.root / path).parent.mkdir(parents=True)
    (moved.root / path).write_text(f'#include "{moved.root}/src/a/util.cc"')
    moved.objects[moved.OBJECT] = f"../{path}"
    assert moved.launch(strict=1).stderr == ""
    assert moved.output() == moved.plain()


def test_a_source_that_is_compiled_twice_gets_each_objects_own_rules(tmp_path, compiler):
    project = helpers.Project(tmp_path, compiler)
    (project.build_dir / ".libs").mkdir()
    (tmp_path / "src/two.cc").write_text(
        '#include "stage.h"\nint two(int x) { Stage<WHICH> s; s.finish(x); return s.total; }'
    )
    start = [*toolchain.driver(compiler.path), *project.flags, "-c", "../src/two.cc"]
    commands = [[*start, "-DWHICH=2", "-o", ".libs/two.o"], [*start, "-DWHICH=3", "-o", "two.o"]]
    entries = [
        {"directory": str(project.build_dir), "file": "../src/two.cc", "arguments": words}
        for words in commands
    ]
    (project.build_dir / "compile_commands.json").write_text(json.dumps(entries))
    project.extract()
    helpers.tool("tune", data_path=project.corpus, output_path=tmp_path / "plan")
    env = {"COMPILER_OPT_PLAN": tmp_path / "plan", "COMPILER_OPT_STRICT": 1}
    for words in commands:
        helpers.run([helpers.LAUNCHER, *words], cwd=project.build_dir, env=env)
        assert "finish" not in " ".join(objects.pieces(str(project.build_dir / words[-1])))
    third = [helpers.LAUNCHER, *start, "-DWHICH=4", "-o", "third.o"]
    assert "could be either" in helpers.run(third, ok=False, cwd=project.build_dir, env=env).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "-Oz a.o b.o -o app",
        "-Oz -E ../src/a/util.cc",
        "-Oz -M ../src/a/util.cc",
        "-Oz -c start.S",
        "-O0 -c ../src/a/util.cc",
        "-Oz -c conftest.c",
        "-Oz -x c++-header -c ../src/a/util.cc",
        "-Oz -x c -c -",
        "--version",
    ],
)
def test_what_optimises_no_source_needs_neither_plan_nor_policy(moved, arguments):
    for name in ("start.S", "conftest.c"):
        (moved.build_dir / name).touch()
    words, run = [*toolchain.driver(moved.compiler.path), *arguments.split()], {"input": ""}
    ours = moved.launch(words=words, plan="missing", policy="missing", strict=1, run=run)
    theirs = moved.launch(words=words, plan="", run=run)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        theirs.returncode,
        theirs.stdout,
        theirs.stderr,
    )


@pytest.mark.parametrize("policy", ["", "builtin"])
def test_gcc_passes_through(moved, policy):
    calls = moved.root / "calls"
    gcc = fakes.script(moved.root / "g++", f'echo "$1" >>"{calls}"; echo "g++ (GCC) 12.2.0" "$@"')
    plan = "" if policy else moved.root / "plan"
    done = moved.launch(words=[gcc, "-Os", "-c", "../src/a/util.cc"], plan=plan, policy=policy)
    assert (done.stdout, done.stderr) == ("g++ (GCC) 12.2.0 -Os -c ../src/a/util.cc\n", "")
    assert calls.read_text().split() == ["--version", "-Os"], "it is asked nothing meant for clang"


def test_a_plan_for_plain_objects_is_not_given_to_lto(moved):
    done = moved.launch("-flto=thin")
    assert (done.returncode, "inlining happens at the link" in done.stderr) == (0, True)
    assert moved.output() == moved.plain("-flto=thin")


@pytest.mark.parametrize("wrapper", ["ccache", "unknown"])
def test_a_wrapper_gets_the_rules_and_a_cache_never_serves_stale_ones(moved, wrapper):
    if moved.compiler.name == "zig":
        pytest.skip("ccache does not know zig")
    front = ["env", f"CCACHE_DIR={moved.root}/cache", helpers.need("ccache")]
    if wrapper == "unknown":
        front = [fakes.script(moved.root / "wrap", f'exec {" ".join(map(repr, front))} "$@"')]
    found = []
    for change in (False, False, True):
        if change:
            rewrite(moved.rules, lambda b: b.replace(b"=-100000", b"=100000"))
        assert moved.launch(front=front, strict=1).stderr == ""
        found.append(moved.output())
    assert moved.plain() != found[0] == found[1] != found[2]
    stats = helpers.run(
        ["ccache", "--print-stats"], env={"CCACHE_DIR": moved.root / "cache"}
    ).stdout
    assert "direct_cache_hit\t1\n" in stats
