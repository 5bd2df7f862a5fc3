import pytest

from compiler_opt import errors
from compiler_opt.llvm import objects, toolchain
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
TARGETS += "thumbv7em-none-eabi riscv32-none-elf arm64-apple-macos11 x86_64-apple-macos11".split()


def compiled(directory, compiler, target, *flags):
    (directory / "a.cc").write_text(SOURCE)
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
