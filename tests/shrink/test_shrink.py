import os
import re
import shutil
import signal
import subprocess

import pytest

from compiler_opt.binary.image import Image
from compiler_opt.builds import build_run, user_build
from compiler_opt.llvm import objects
from compiler_opt.shrink.flags import build_parts, configuration, trial_builds
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.plan import build_flags, index
from tests import helpers
from tests.shrink import projects

pytestmark = projects.linux_only


def test_each_step_is_measured_and_credited_to_its_owner(shrunk, tmp_path):
    result = shrunk.result()
    shipped, free, options, *_, last = result["steps"]
    assert result["default_size"] == shipped["text"] == objects.text_size(f"{shrunk.root}/shipped")
    assert result["policy_size"] == last["text"] == objects.text_size(str(shrunk.binary))
    assert last["text"] < options["text"] <= free["text"] < shipped["text"]
    helpers.run([helpers.need("llvm-strip-22"), shrunk.binary, "-o", tmp_path / "stripped"])
    assert last["stripped"] == (tmp_path / "stripped").stat().st_size
    sizes = helpers.run(["llvm-size-22", shrunk.binary]).stdout.split()[6:8]
    assert [last["text"], last["data"]] == list(map(int, sizes))
    for step in result["steps"]:
        assert f"{step['name']:12}{step['text']:12,}{step['data']:10,}" in shrunk.printed
    assert "Who saved what" in (shrunk.plan / "report.html").read_text()
    cut = result["binaries"][0]["cuts"][0]
    assert f"{cut['bytes']:,} bytes  {cut['from'][:40]}" in shrunk.printed

    flags = index.read(str(shrunk.plan)).flags
    assert {"lld", "gc-sections", "lto"} <= set(flags)
    risky = [
        name for name, flag in build_flags.CATALOGUE.items() if flag.risk and flag.group != "lto"
    ]
    assert not set(risky) & set(flags)
    undoing = {"relax", "tail-calls", "no-frame-pointer"}  # This build made none of those choices.
    assert undoing.isdisjoint(shrunk.trials())
    assert {shrunk.trials()[name]["outcome"] for name in {*risky} - undoing} == {"not allowed"}
    for name in ("--icf=all", "-zpack-relative-relocs"):
        assert f"Linking with -Wl,{name} [flags: " in shrunk.progress
        assert f"{name} " not in " ".join(re.findall("Building with .*", shrunk.progress))
    assert shrunk.trials()["no-unwind-tables"]["saved"] > 0
    assert "with --allow no-unwind-tables. Backtraces" in shrunk.printed


def test_the_launcher_and_plan_cmake_give_the_binary_that_was_tested(shrunk, copied):
    assert copied.make(copied.plan) == shrunk.result()["policy_size"]
    sources = " ".join(name for name in helpers.SOURCES if name.endswith(".cc"))
    (copied.root / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(app CXX)\nadd_executable(app {sources})\n"
        "set_source_files_properties(src/main.cc PROPERTIES COMPILE_OPTIONS -O2)"
    )
    defines = ["CXX_COMPILER=clang++-22", "CXX_FLAGS=-O2 -fno-exceptions -Werror"]
    defines += ["EXE_LINKER_FLAGS=-nostdlib++", f"PROJECT_INCLUDE={copied.plan}/plan.cmake"]
    helpers.run(
        [helpers.need("cmake"), "-B", "b", *(f"-DCMAKE_{d}" for d in defines)], cwd=copied.root
    )
    helpers.run(["cmake", "--build", "b"], cwd=copied.root)
    assert (copied.root / "b/app").read_bytes() == shrunk.binary.read_bytes()

    flags = {"build_command": "cmake --build b --clean-first", "binary": "b/app"}
    assert "has a plan already" in copied.shrink(ok=False, **flags).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"build_command": "echo broken; exit 3"}, "exited with status 3"),
        ({"test_command": "echo broken; false"}, "the tests must pass as shipped"),
        ({"test_command": "mkdir ran"}, "it is flaky"),
        ({"build_command": "env -u LD_PRELOAD make -B CXX=g++ CXXFLAGS=-O2"}, "keeps LD_PRELOAD"),
        ({"build_command": "true"}, "recompiled nothing"),
        ({"build_command": "rm app; make"}, "recompiled nothing"),
        ({"build_command": "[ -e once ] || make -B; touch once"}, "recompiled nothing"),
        ({"build_command": "make -B && strip app"}, "is stripped"),
        ({"binary": "src/main.cc"}, "left"),
        ({"binary": "nothing"}, "did not make"),
        ({"allow": "everything"}, "names no flag"),
        ({"build_command": "unset LD_PRELOAD; make -B"}, "no linker was seen to make it"),
        (
            {"build_command": "unset LD_PRELOAD; make -B 'CXXFLAGS=-O2 -fuse-ld=lld'"},
            "Put compiler-opt-cc in front",
        ),
    ],
)
def test_what_cannot_be_shrunk_is_named_and_the_earlier_plan_stays(copied, flags, cause):
    helpers.edit(copied.root / "Makefile", " -nostdlib++", "")
    copied.make()
    before = copied.plan_files()
    assert cause in copied.shrink(ok=False, **flags).stderr
    assert copied.plan_files() == before


@pytest.mark.slow
def test_ctrl_c_leaves_the_earlier_plan_and_the_next_run_goes_on(copied):
    before = copied.plan_files()
    command = "echo >>builds; make -B; [ $(wc -l <builds) != 3 ] || { touch waiting; sleep 77; }"
    words = helpers.command("shrink", **copied.flags(build_command=command))
    with subprocess.Popen(words, cwd=copied.root, stderr=subprocess.PIPE, text=True) as running:
        helpers.wait_for((copied.root / "waiting").exists, 60)
        running.send_signal(signal.SIGINT)
        said = running.communicate(timeout=60)[1]
    assert running.returncode == 130
    assert "No plan in plan was changed" in said
    assert "so rebuild it from clean" in said
    assert copied.plan_files() == before
    helpers.wait_for(lambda: not helpers.processes_naming("sleep 77"))

    (copied.plan / "notes.txt").write_text("mine")
    assert "--gc-sections" in said.partition("Building with")[2].partition("\n")[0]
    again = copied.shrink(build_command=command).stderr
    assert "Building with -Oz -ffunction-sections" not in again.partition("saves")[0]
    assert copied.result()["policy_size"] < copied.result()["default_size"]
    assert (copied.plan / "notes.txt").read_text() == "mine"


def test_a_short_budget_does_not_replace_a_better_plan_and_tune_refuses_its_flags(copied, project):
    before = copied.plan_files()
    done = copied.shrink(time_budget="0.1s", gin=[])
    warned = re.search(r"no time left to search for rules. Give --time_budget \d+s", done.stderr)
    assert warned.start() < done.stderr.index("not tried")
    assert "is still the smallest, so it stays" in done.stdout
    assert copied.plan_files() == before
    assert objects.text_size(str(copied.binary)) == copied.result()["policy_size"]

    shutil.rmtree(copied.plan)
    copied.shrink(time_budget="0.1s")
    assert {row["outcome"] for row in copied.trials().values()} == {"not tried", "not allowed"}
    helpers.edit(copied.plan / "plan.json", '"keep"', '"flags": ["Oz"], "keep"')
    error = helpers.error_of("tune", data_path=project.corpus, output_path=copied.plan)
    assert "only `shrink` builds with" in error


@pytest.mark.slow
def test_a_flag_that_breaks_the_build_or_the_tests_is_dropped_and_named(tmp_path):
    project = projects.MakeProject(tmp_path)
    helpers.edit(
        tmp_path / "src/unused.cc", "int", "#ifdef __OPTIMIZE_SIZE__\n#error No\n#endif\nint"
    )
    done = project.shrink(
        "--allow=no-unwind-tables",
        "--allow=lto",
        test_command="grep -q _Z6unusedi app",
        time_budget="5m",
    )
    trials, flags = project.trials(), index.read(str(project.plan)).flags
    for name in ("Os", "Oz", "sections gc-sections", "lto"):
        assert trials[name]["outcome"] == "broke"
    assert "-Os: dropped, since --build_command exited with status 2: src/unused.cc" in done.stdout
    assert "-Wl,--gc-sections: dropped, since --test_command exited with status 1" in done.stdout
    assert "no-unwind-tables" in flags
    assert not {"Os", "Oz", "gc-sections", "lto"} & set(flags)
    assert b"_Z6unusedi" in project.binary.read_bytes()


@pytest.mark.slow
def test_no_flag_moves_code_out_of_ram_or_drops_a_vector_table(tmp_path):
    link = "ld.lld-22 -T link.ld -e main"
    project = projects.MakeProject(
        tmp_path, "--target=thumbv7em-none-eabi -O2 -fno-unwind-tables", link
    )
    (tmp_path / "link.ld").write_text(
        "SECTIONS { .text : { *(.vectors) *(.text*) *(.rodata*) } /DISCARD/ : { *(.ARM.exidx*) }\n"
        ". = 0x20000; .data : { *(.ram) *(.data*) } .bss : { *(.bss*) } }"
    )
    with (tmp_path / "src/main.cc").open("a") as file:
        file.write('__attribute__((used, section(".vectors"))) int (*const vectors)() = main;')
    helpers.edit(
        tmp_path / "src/b/util.cc", "int third", '__attribute__((section(".ram"))) int third'
    )
    assert "kept the section .vectors (" in project.shrink("--allow=lto").stdout
    places = {atom.symbol: atom.source.output for atom in Image(str(project.binary)).atoms}
    assert (places["_Z5thirdi"], places["_ZL7vectors"]) == (".data", ".text")


@pytest.mark.slow
def test_a_shared_library_keeps_its_exports_and_a_build_its_own_choices(tmp_path):
    project = projects.MakeProject(
        tmp_path, "-Oz -fPIC -fuse-ld=lld -w", "$(CXX) $(CXXFLAGS) -shared"
    )
    with (tmp_path / "Makefile").open("a") as file:
        file.write("src/unused.o: CXXFLAGS += -O0 -fno-lto\n")
    project.make()

    def exports():
        return {
            n for n, s in Image(str(project.binary)).exports.items() if s.binding == 1 and s.type
        }

    gin = [each for each in helpers.QUICK_SHRINK if "extra" not in each]
    before, size = exports(), os.path.getsize(project.binary)
    printed = project.shrink("--allow=lto", gin=gin).stdout
    assert "_Z12never_calledi" in before == exports()
    assert os.path.getsize(project.binary) < size
    assert "Left as it is built: unused.o: it is built with -O0." in printed
    assert project.trials()["hidden-visibility"]["outcome"] == "not allowed"
    assert "lld" not in index.read(str(project.plan)).flags


@pytest.mark.parametrize(
    ("flags", "source", "expected"),
    [
        ("--target=aarch64-none-elf", "", {"omit-frame-pointer"}),
        ("--target=aarch64-none-elf -fno-omit-frame-pointer", "", set()),
        ("--target=aarch64-none-elf", "void *up() { return __builtin_return_address(1); }", set()),
        ("--target=x86_64-linux-gnu", "", {"frame-pointer"}),
        ("--target=x86_64-linux-gnu", 'void raw() { __asm__ volatile("" ::: "rbp"); }', set()),
        ("--target=riscv32-none-elf", "", {"save-restore"}),
        ("--target=riscv32-none-elf -mno-save-restore", "", set()),
    ],
)
def test_the_guess_has_the_flags_that_suit_the_target_and_its_source(
    tmp_path, monkeypatch, flags, source, expected
):
    (tmp_path / "a.c").write_text(f"void _start(void) {{ for (;;); }} {source}")
    command = f"{helpers.need('clang-22')} {flags} -Os -w -c a.c && ld.lld-22 a.o -o app"
    monkeypatch.chdir(tmp_path)
    user = user_build.UserBuild(command, None, [str(tmp_path / "app")], 60)
    with build_run.scratch_directory() as scratch:
        (builds := trial_builds.TrialBuilds(user, scratch, Guards(), [])).measure_shipped()
        shipped = configuration.of(build_parts.BuildParts(builds, []))
    assert set(shipped.guess) - shipped.barred.keys() == expected
