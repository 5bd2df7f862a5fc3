"""extract --build_command, on real builds with clang and lld."""

import dataclasses
import os
import pickle
import shutil

import pytest

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import (
    build_run,
    extract,
    interposer,
    link_record,
    link_recorder,
    link_watch,
)
from compiler_opt.compiling import module_compiler
from compiler_opt.data import corpus
from compiler_opt.llvm import objects, toolchain
from tests import helpers

_SOURCES = {
    "main.c": "int twice(int), third(int);\n"
    "int main(int n, char **v) { return twice(n) + third(n) + TAG; }\n",
    "twice.c": "volatile int sink;\nint twice(int x) { sink = x; return 2 * x; }\n",
    "third.c": "int third(int x) { return x / 3; }\n",
}
_ARM = "clang-22 --target=thumbv7em-none-eabi -Oz -ffunction-sections -DTAG=1"
_HOST = "clang-22 -Oz -Werror -DTAG=1"


class Build:
    def __init__(self, root):
        self.root, self.output = root / "tree é", root / "corpus"
        self.write(**_SOURCES)

    def write(self, **texts):
        for name, text in texts.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def extract(self, script, *binaries, **options):
        paths = [str(self.root / name) for name in binaries or ["app"]]
        command = f"set -e; cd '{self.root}'\n{script}"
        chosen = extract.Options(str(self.output), binaries=paths, num_workers=2, **options)
        return extract.extract_build(command, chosen)

    def relink(self, link, replace=()):
        output = self.root.parent / "relinked"
        helpers.run([*link.command(dict(replace)), "-o", output], cwd=link.directory)
        return output

    def check(self, *names):
        """Away from the build and with every module made again, a link has its binary's size."""
        sizes = [objects.text_size(link.binary) for link in corpus.load(str(self.output)).links]
        shutil.rmtree(self.root)
        moved = corpus.load(str(self.output.rename(self.output.with_name("moved"))))
        compiler = module_compiler.ModuleCompiler(moved.origin["compiler"])
        (link,) = pickle.loads(pickle.dumps(moved.links))
        assert sorted(link.modules) == sorted(names)
        digest, replace = link.digest(), {}
        for module in (module for module in moved.modules if module.name in names):
            replace[module.name] = str(self.root.parent / f"new{len(replace)}.o")
            prelink = compiler.prelink_command(module.file_paths, link.lto)
            helpers.run([*prelink, "-o", replace[module.name]])
        self.relink(link)
        assert link.digest() == digest, "a link writes nothing in its directory"
        for path in link.modules.values():
            os.unlink(os.path.join(link.directory, path))
        assert link.digest() != digest
        output = self.relink(link, replace)
        assert [objects.text_size(str(output))] == sizes
        assert "main" in objects.symbol_table(str(output)).symbols
        return link


@pytest.fixture
def build(tmp_path):
    for tool in ("clang-22", "ld.lld-22", "llvm-ar-22"):
        helpers.need(tool)
    return Build(tmp_path)


def without_interposer(monkeypatch):
    """As away from glibc, where only the watch sees a link."""
    monkeypatch.setattr(interposer, "environment", lambda scratch: {})


def test_a_build_with_the_bundled_clang_is_extracted(tmp_path):
    build, zig = Build(tmp_path), toolchain.bundled_clang()
    build.extract(
        f"'{zig}' clang --target=thumbv7em-none-eabi -Oz -flto -DTAG=1 -c *.c\n"
        f"'{zig}' ld.lld -e main main.o twice.o third.o -o app"
    )
    (link,) = corpus.load(str(build.output)).links
    assert sorted(link.modules) == ["main.o", "third.o", "twice.o"]


def test_cmake_is_recorded_without_its_probes_and_with_its_library(build):
    helpers.need("cmake"), helpers.need("ninja")
    lists = """cmake_minimum_required(VERSION 3.20)
    project(p C)
    add_library(parts twice.c third.c)
    add_executable(app main.c)
    target_link_libraries(app parts)"""
    build.write(**{"CMakeLists.txt": lists})
    command = (
        "CC=clang-22 CFLAGS='-Oz -flto=thin -Werror -DTAG=1' LDFLAGS='-fuse-ld=lld -s "
        "-Wl,-Map=map,--thinlto-cache-dir=cache,-rpath,/usr/lib,-rpath,.,--dependency-file=d' "
        "cmake -GNinja -B b && cmake --build b"
    )
    flags = {"build_command": command, "binary": "b/app", "output_dir": build.output}
    done = helpers.tool("extract", cwd=build.root, **flags)
    assert "Extracted 3 modules" in done.stdout
    assert "Recorded the ThinLTO link of" in done.stdout
    assert "warning" not in done.stderr
    assert "skipped" not in done.stderr
    assert helpers.read_json(build.output / corpus.ORIGIN)["format_version"] == 2
    names = [f"CMakeFiles/{name}.c.o" for name in ("app.dir/main", "parts.dir/twice")]
    assert build.check(*names, "CMakeFiles/parts.dir/third.c.o").lto == "thin"


def test_a_direct_link_keeps_its_scripts_and_prebuilt_libraries(build, tmp_path):
    script = """INCLUDE ld/memory.ld
    SEARCH_DIR(vendor) INPUT(-lthird)
    SECTIONS { .text : { KEEP(table.o(.table)) KEEP(*libparts.a:*(.more)) *(.text*) } > FLASH }"""
    build.write(
        **{
            "ld/memory.ld": "MEMORY { FLASH : ORIGIN = 0, LENGTH = 1M }",
            "ld/app.ld": script,
            "table.s": '.section .table,"a"\n.space 100',
            "more.s": '.section .more,"a"\n.space 40\n.globl more\nmore:',
            "vendor/README": "",
        }
    )
    prebuild = f"{_ARM} -c third.c -fno-ident && llvm-ar-22 rc vendor/libthird.a third.o"
    helpers.run(["sh", "-c", prebuild], cwd=build.root)
    summary = build.extract(
        f"""{_ARM} -flto -c main.c twice.c table.s more.s
        llvm-ar-22 rc libparts.a twice.o more.o; rm twice.o
        echo 'main.o table.o -L. --start-group -lparts --end-group' > inputs
        $(command -v ld.lld-22) --gc-sections -e main -u more -T ld/app.ld @inputs -o app"""
    )
    assert summary.warnings == []
    assert objects.text_size(str(build.root / "app")) > 140
    assert build.check("main.o", "twice.o").lto == "full"


def test_whole_and_thin_archives_are_expanded_as_the_linker_reads_them(build):
    build.write(**{"kept.c": "__attribute__((used, retain)) int kept(int x) { return x * x; }"})
    build.write(**{"left.c": "__attribute__((used, retain)) int left(int x) { return x * 9; }"})
    summary = build.extract(
        f"""{_ARM} -flto -c *.c; mkdir lib
        llvm-ar-22 rcT lib/thin.a twice.o third.o left.o; llvm-ar-22 rc whole.a kept.o
        ld.lld-22 -e main main.o lib/thin.a --push-state --whole-archive whole.a --pop-state \\
          lib/thin.a -o app"""
    )
    assert summary.warnings == []
    build.check("main.o", "twice.o", "third.o", "left.o", "kept.o")


@pytest.mark.parametrize("is_interposed", [True, False])
def test_a_command_that_compiles_and_links_is_recorded_though_its_output_is_moved(
    build, monkeypatch, is_interposed
):
    if not is_interposed:
        without_interposer(monkeypatch)
    summary = build.extract(
        f"""{_HOST} -MM main.c -o main.d
        for out in app.tmp other; do {_HOST} -flto -fuse-ld=lld *.c -o $out -s; done
        mv app.tmp app"""
    )
    assert (summary.warnings, summary.skipped) == ([], [])
    build.check("main.o", "twice.o", "third.o")


@pytest.mark.parametrize("seen_by", ["interposer", "watch", "watch without leases"])
def test_each_of_several_links_at_once_is_its_own_binarys(build, monkeypatch, seen_by):
    hold = release = ""
    if seen_by != "interposer":
        without_interposer(monkeypatch)
    if seen_by == "watch without leases":
        monkeypatch.setattr(link_watch, "_lease", lambda descriptor: False)
        # Then a link may end before we look, so these wait until their maps are read.
        hold, release = "mkfifo map;", "sleep 2; cat */map;"
    tags = range(10, 13)  # The programs have one name and one size.
    summary = build.extract(
        f"""{_HOST} -flto -c twice.c third.c
        for n in {" ".join(map(str, tags))}; do
          mkdir $n; clang-22 -Oz -flto -DTAG=$n -c main.c -o $n/main.o
        done
        for n in 1?; do
          (cd $n; {hold} clang-22 -flto -fuse-ld=lld -Wl,-Map=map main.o ../*.o -o app) &
        done; {release} wait""",
        *(f"{tag}/app" for tag in tags),
    )
    recorded = {int(link.binary.split("/")[-2]): link for link in summary.links}
    assert (list(recorded), summary.warnings) == (list(tags), [])
    for tag, link in recorded.items():
        assert f"{tag}/main.o" in link.modules
        assert helpers.run([build.relink(link)], ok=False).returncode == tag + 2


def test_a_link_with_its_own_reproducer_and_a_joined_output_is_recorded(build):
    link = "ld.lld-22 -e main *.o --reproduce=own.tar -oapp -mllvm -outliner-benefit-threshold=3"
    assert build.extract(f"{_ARM} -flto -c *.c; {link}").warnings == []
    assert (build.root / "own.tar").exists()
    build.check("main.o", "twice.o", "third.o")


def test_a_link_that_writes_its_own_map_and_dependencies_is_recorded_from_those(build, tmp_path):
    script = f"""cd '{build.root}'; {_ARM} -c third.c
    ld.lld-22 -e third third.o -Map=own.map --dependency-file own.d -o app"""
    run = build_run.run(script, [], str(tmp_path), interposer.environment(str(tmp_path)))
    (link,) = run.links
    assert list(link.inputs) == [str(build.root / "third.o")]
    for own, name in (("own.map", "map"), ("own.d", "dependencies")):
        assert (build.root / own).read_bytes() == files.read_bytes(link.file(name))
    written = (build.root / "own.d").stat().st_mtime_ns
    (again := tmp_path / "again").mkdir()
    assert objects.text_size(link.relink([], str(again), 60))
    assert (build.root / "own.d").stat().st_mtime_ns == written


def test_recording_leaves_a_thin_lto_binary_as_it_is_built_plainly(build):
    script = f"{_ARM} -flto=thin -c *.c; ld.lld-22 -e main *.o -o app"
    helpers.run(["sh", "-c", script], cwd=build.root)
    plain = (build.root / "app").read_bytes()
    assert build.extract(script).links
    assert (build.root / "app").read_bytes() == plain


def test_a_linker_that_is_too_old_to_be_recorded_still_links(tmp_path):
    linker = tmp_path / "ld"
    linker.write_text(
        """#!/bin/sh
        for word; do case $word in --dependency-file=*) echo "bad option $word" >&2; exit 1; esac
        done; echo linked > "$2"
        """
    )
    linker.chmod(0o755)
    link_recorder.prepare(records := str(tmp_path / "records"), [])
    command = [str(linker), "-o", str(tmp_path / "app")]
    assert link_recorder.Recorder(command, str(tmp_path), records).link() == 0
    assert (tmp_path / "app").read_text() == "linked\n"


def test_only_the_named_and_the_latest_lto_links_keep_their_packs(build, tmp_path, monkeypatch):
    without_interposer(monkeypatch)  # So that the limit below holds for the recorder.
    monkeypatch.setattr(link_recorder, "_OTHER_PACKS_KEPT", 1)
    script = f"""cd '{build.root}'; {_ARM} -flto -c third.c; {_ARM} -c twice.c
    for out in app early late; do ld.lld-22 -e third third.o -o $out; done
    ld.lld-22 -e twice twice.o -o plain"""
    run = build_run.run(script, [str(build.root / "app")], str(tmp_path / "scratch"), None)
    packed = {
        os.path.basename(link.output): os.path.exists(link.file(link_record.PACK))
        for link in run.links
    }
    assert packed == {"app": True, "early": False, "late": True, "plain": False}


def test_a_prebuilt_member_is_not_taken_for_a_deleted_object_of_its_name(build):
    prebuild = f"{_ARM} -flto -c third.c && llvm-ar-22 rc vendor.a third.o"
    helpers.run(["sh", "-c", prebuild], cwd=build.root)
    build.write(**{"tool/third.c": "int third(int x) { return 0; }"})
    summary = build.extract(
        f"""{_ARM} -flto -c main.c twice.c; {_ARM} -flto -c tool/third.c -o tool/third.o
        rm tool/third.o; ld.lld-22 -e main main.o twice.o vendor.a -o app"""
    )
    assert sorted(summary.links[0].modules) == ["main.o", "twice.o"]


def test_a_binary_that_is_replaced_after_its_link_is_a_mismatch(build):
    summary = build.extract(
        f"""{_ARM} -flto -c *.c; ld.lld-22 -e main *.o -o app
        cp {helpers.need("true")} app"""
    )
    assert summary.links == ()
    assert "is not recorded: size mismatch" in summary.warnings[0]


def test_a_link_without_lto_is_not_recorded_and_replaces_one_with(build):
    link = f"{_ARM} -c *.c $LTO; ld.lld-22 -e main *.o -o app"
    assert build.extract(f"LTO=-flto; {link}").links
    summary = build.extract(link)
    assert (summary.links, summary.warnings, summary.checked) == ((), [], 3)
    assert not list(build.output.glob("link-*"))
    assert not helpers.read_json(build.output / corpus.ORIGIN).get("links")


def test_lto_in_an_earlier_link_than_the_binarys_is_pointed_out(build):
    script = f"{_ARM} -flto -c *.c; ld.lld-22 -r *.o -o all; ld.lld-22 -e main all -o app"
    (warning,) = build.extract(script).warnings
    assert "tune needs the link that does it" in warning


def test_another_linker_is_named_with_what_to_use(build):
    build.write(gold='#!/bin/sh\ncp "$(command -v env)" app')
    (build.root / "gold").chmod(0o755)
    summary = build.extract(f"{_HOST} -flto --ld-path=./gold *.c -o app")
    assert summary.links == ()
    assert "gold, is not lld" in summary.warnings[0]
    assert "-fuse-ld=lld" in summary.warnings[0]


@pytest.mark.parametrize("flags", ["-flto -fuse-ld=lld", "-fuse-ld=lld", "-fuse-ld=bfd"])
def test_objects_that_were_up_to_date_are_named(build, flags):
    helpers.need("make")
    lto = "-flto" * ("-flto" in flags)
    rules = f"CC={_HOST} {lto}\napp: main.o twice.o third.o\n\t$(CC) {flags} $^ -o $@\n"
    build.write(Makefile=rules)
    helpers.run(["make", "third.o"], cwd=build.root)
    (warning,) = build.extract("make").warnings
    assert "not in the corpus: third.o. " in warning
    with pytest.raises(errors.CorpusError, match="compiled nothing. If the tree was up to date"):
        build.extract("make")
    assert len(corpus.load(str(build.output)).modules) == 2, "the earlier corpus stays"


def test_assembly_that_the_build_has_just_assembled_is_not_called_up_to_date(build):
    build.write(**{"part.S": '.globl part\npart: ret\n.section .note.GNU-stack,""\n'})
    steps = f"{_HOST} -g -c part.S -o part.o\n{_HOST} -flto -c main.c twice.c third.c\n"
    assert not build.extract(f"{steps}{_HOST} -flto -fuse-ld=lld *.o -o app").warnings


def test_a_stale_binary_is_not_given_another_links_record(build):
    (build.root / "app").write_text("old")
    summary = build.extract(f"{_ARM} -flto -c *.c; mkdir b; ld.lld-22 -e main *.o -o b/app")
    assert summary.links == ()
    assert "the build left it as it was" in summary.warnings[0]


def test_a_warm_ccache_and_a_plan_are_set_aside(build, monkeypatch):
    helpers.need("ccache")
    monkeypatch.setenv("CCACHE_DIR", str(build.root.parent / "ccache"))
    script = f"{helpers.LAUNCHER} ccache {_ARM} -c third.c; ld.lld-22 -e third third.o -o app"
    helpers.run(["sh", "-c", script], cwd=build.root)
    monkeypatch.setenv("COMPILER_OPT_PLAN", "/no/such/plan")
    monkeypatch.setenv("COMPILER_OPT_POLICY", "/no/such/policy")
    check = 'test -z "$COMPILER_OPT_PLAN$COMPILER_OPT_POLICY"'
    assert build.extract(f"{check}; {script}").names == ["third.o"]


def test_a_failed_build_a_wrong_binary_and_wrong_flags_are_explained(build):
    with pytest.raises(errors.CorpusError, match=r"(?s)exited with status 1.*undeclared.*TAG"):
        build.extract("clang-22 -Oz -c main.c")
    with pytest.raises(errors.CorpusError, match=r"did not make .*/app\. Correct --binary"):
        build.extract(f"{_ARM} -c main.c")
    assert not build.output.exists()
    assert "one of --input and --build_command" in helpers.error_of("extract", output_dir="c")
    both = {"input": ".", "build_command": "false", "output_dir": "c"}
    assert "only one of --input and" in helpers.error_of("extract", **both)


def test_a_stored_link_is_narrowed_with_the_corpus_and_checked(build):
    probe = "ld.lld-22 --version -o app"
    (link,) = build.extract(f"{_ARM} -flto -c *.c; ld.lld-22 -e main *.o -o app; {probe}").links
    assert list(corpus.load(str(build.output), "twice").links[0].modules) == ["twice.o"]
    assert dataclasses.replace(link, options=(*link.options, ("-O2",))).digest() != link.digest()
    sidecar = build.output / corpus.ORIGIN
    sound = sidecar.read_text()
    outside = [('"link-', '"../link-'), ('"twice.o": "twice.o"', '"twice.o": "../twice.o"')]
    for old, new in outside:
        sidecar.write_text(sound.replace(old, new))
        with pytest.raises(errors.CorpusError, match='"links" in .* is damaged'):
            corpus.load(str(build.output))
