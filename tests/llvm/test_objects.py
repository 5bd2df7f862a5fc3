import pytest

from compiler_opt import errors
from compiler_opt.llvm import objects, toolchain
from compiler_opt.llvm.objects import archive, relocations
from tests import helpers

SOURCE = """
struct Guard { ~Guard(); };
void emit(const char *);
int counter = 3;
extern const int table[64] = {1};
inline __attribute__((noinline)) void callee() { emit("callee"); }
void caller() { Guard guard; callee(); emit("caller"); }
"""
TARGETS = "x86_64-linux-gnu i386-linux-gnu aarch64-linux-gnu powerpc64-linux-gnu".split()
TARGETS += ["mips64el-linux-gnuabi64", "mips64-linux-gnuabi64", "mipsel-linux-gnu"]
TARGETS += "thumbv7em-none-eabi riscv32-none-elf arm64-apple-macos11 x86_64-apple-macos11".split()


def compiled(directory, compiler, target, *flags, source=SOURCE):
    (directory / "a.cc").write_text(source)
    words = [f"--target={target}", "-Oz", *flags, "-c", "a.cc", "-o", "a.o"]
    helpers.run([*toolchain.driver(compiler.path), *words], cwd=directory)
    return str(directory / "a.o")


@pytest.mark.parametrize("target", [*TARGETS, "wasm32-unknown-unknown"])
def test_the_size_read_in_process_is_llvm_sizes(tmp_path, compiler, target):
    path = compiled(tmp_path, compiler, target, "-g")
    assert objects.text_size(path) == objects.text_size(path, helpers.need("llvm-size-22")) > 0


@pytest.mark.parametrize("sections", ["-ffunction-sections", "-fno-function-sections"])
@pytest.mark.parametrize("target", TARGETS[:3] + TARGETS[4:])
def test_pieces_have_their_linkage_and_references(tmp_path, compiler, target, sections):
    pieces = objects.pieces(compiled(tmp_path, compiler, target, sections))
    caller, callee = pieces["_Z6callerv"], pieces["_Z6calleev"]
    assert (caller.linkage, callee.linkage) == ("strong", "weak")
    assert "_Z6calleev" in caller.references
    assert caller.size > callee.size > 0
    assert pieces["counter"].size == 0
    if "apple" not in target:
        assert caller.size > caller.symbol_size, "unwind data is charged to its function"


def test_a_cut_object_is_named(tmp_path, compiler):
    path = compiled(tmp_path, compiler, TARGETS[0])
    (tmp_path / "a.o").write_bytes((tmp_path / "a.o").read_bytes()[:200])
    with pytest.raises(errors.ObjectError, match="a.o is cut short"):
        objects.text_size(path)


CREL = "-Wa,--crel,--allow-experimental-crel"
# Statics in shared sections, so that a relocation names the section and its addend the target.
STATICS = """
extern "C" {
void emit(const void *);
static int first[40] asm("first") = {1}, second[40] asm("second") = {2};
#define APART(name) static void name() asm(#name); \\
  __attribute__((noinline, section(".text.apart"))) static void name()
APART(early) { emit(first); }
APART(late) { emit(second); }
void calls_early() { early(); emit(0); }
void calls_late() { late(); emit(0); }
}
"""


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "aarch64-linux-gnu", "riscv32-none-elf"])
@pytest.mark.parametrize("source", [SOURCE, STATICS], ids=["unwinding", "statics"])
def test_compact_relocations_give_the_same_pieces(tmp_path, compiler, target, source):
    expected = objects.pieces(compiled(tmp_path, compiler, target, source=source))
    path = compiled(tmp_path, compiler, target, CREL, source=source)
    assert b".crel.text" in (tmp_path / "a.o").read_bytes()
    assert objects.pieces(path) == expected


def test_a_compact_table_without_addends_takes_them_from_the_place():
    # Two entries, with offsets in units of 4: (+1, symbol +5, type +1), then (+1, symbol -2).
    table, patched = bytes([2 << 3 | 2, 1 << 2 | 3, 5, 1, 1 << 2 | 1, 0x7E]), bytes(4)
    patched += (7).to_bytes(4, "little") + (-4).to_bytes(4, "little", signed=True)
    found = relocations.Encoding(relocations.I386, False, "<").decode(
        relocations.CREL, table, patched
    )
    assert found == [(4, 5, 7, 1), (8, 3, -4, 1)]


@pytest.mark.parametrize("pic", ["-fno-pic", "-fpic"])
@pytest.mark.parametrize(
    "target",
    "i686-linux-gnu x86_64-linux-gnu armv6-linux-gnueabi mips-linux-gnu mipsel-linux-gnu "
    "mips64el-linux-gnuabi64".split(),
)
def test_a_reference_into_a_shared_section_finds_its_target(tmp_path, compiler, target, pic):
    flags = [pic, "-mno-global-merge"]
    pieces = objects.pieces(compiled(tmp_path, compiler, target, *flags, source=STATICS))
    expected = {"calls_early": "early", "calls_late": "late", "early": "first", "late": "second"}
    for name, used in expected.items():
        # The first reference only ties the pieces of one section together.
        assert set(pieces[name].references[1:]) & set(expected.values()) - {name} == {used}


@pytest.mark.parametrize("target", ["i686-linux-gnu", "mipsel-linux-gnu", "thumbv7em-none-eabi"])
def test_unwind_data_in_a_shared_section_goes_to_each_function(tmp_path, compiler, target):
    source = "void emit(); void a() { emit(); emit(); } void b() { emit(); emit(); }"
    pieces = objects.pieces(compiled(tmp_path, compiler, target, source=source))
    assert pieces["_Z1av"].size == pieces["_Z1bv"].size > pieces["_Z1bv"].symbol_size


@pytest.mark.parametrize(
    ("kind", "exported"), [("-bundle", {"api"}), ("-dylib", {"api"}), ("-execute", set())]
)
def test_a_mach_o_binary_exports_what_others_may_load(tmp_path, compiler, kind, exported):
    source = """extern "C" { void host(); void api() { host(); }
    __attribute__((visibility("hidden"))) void inner() {} }"""
    compiled(tmp_path, compiler, "arm64-apple-macos11", source=source)
    flags = "-arch arm64 -platform_version macos 11 11 -undefined dynamic_lookup -e _api a.o -o out"
    helpers.run([helpers.need("ld64.lld-22"), kind, *flags.split()], cwd=tmp_path)
    assert objects.symbol_table(str(tmp_path / "out")).exported == exported


@pytest.mark.parametrize("layout", ["--format=gnu", "--format=bsd", "--thin"])
def test_an_archive_gives_each_members_name_and_content(tmp_path, layout):
    contents = {"odd.o": b"123", "a name of more than sixteen.o": b"4567", "empty.o": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    helpers.run([toolchain.bundled_clang(), "ar", layout, "rc", "l.a", *contents], cwd=tmp_path)
    assert {m.name: m.read() for m in archive.members(str(tmp_path / "l.a"))} == contents
    (tmp_path / "l.a").write_bytes((tmp_path / "l.a").read_bytes()[:-61])
    with pytest.raises(errors.ObjectError, match="l.a is cut short"):
        list(archive.members(str(tmp_path / "l.a")))
