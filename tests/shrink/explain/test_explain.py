import json
import re
import shutil

import pytest

from compiler_opt.binary import linked
from compiler_opt.shrink.explain import explanation, names
from tests import helpers
from tests.shrink.guards.projects import CORTEX_M
from tests.shrink.projects import linux_only

pytestmark = linux_only
SCRIPT = """/* MEMORY { OLD : ORIGIN = 1, LENGTH = 2 } */
boot_size = 0x400;
MEMORY
{
  FLASH (rx) : ORIGIN = 0x08000000 + boot_size, LENGTH = 64K - boot_size
  RAM (!rx): org = 0x20000000, len = 16k
  SPARE : ORIGIN = ORIGIN(RAM) + LENGTH(RAM),
          LENGTH = DEFINED(spare_size) ? spare_size : 1M
}
ENTRY(reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > FLASH
  .rodata : ALIGN(64) { *(.rodata* .srodata*) } > FLASH
  .data : { *(.data* .sdata*) } > RAM AT > FLASH
  .bss (NOLOAD) : { *(.bss* .sbss*) } > RAM AT > RAM
  /DISCARD/ : { *(.ARM.exidx* .eh_frame) }
}
"""
SOURCES = {
    "app/main.c": """int decode(int); volatile int port, start = 7; char buffer[900];
      #define APART __attribute__((noinline))
      APART void leaf(void) { volatile char b[400]; b[port] = 1; }
      APART void middle(void) { volatile char b[200]; leaf(); b[port] = buffer[port]++; }
      APART int down(int n) { return n > 1 ? down(n - 1) * port + down(n - 2) : n; }
      void (*volatile hook)(void) = leaf;
      void reset(void) { for (;;) { middle(); port = decode(port) + start; } }
      void on_timer(void) { port = down(port); }
      void on_button(void) { hook(); port = 0; }
      void on_packet(void) { volatile int b[port]; b[0] = 1; }
      __attribute__((used, section(".vectors"))) void (*const vectors[])(void) = {
        reset, on_timer, on_button, on_packet};""",
    "lib/codec.c": """const int weights[500] = {3, 1, 4, [499] = 1};
      __attribute__((noinline)) int decode(int n) { return weights[n]; }""",
}
TARGETS = [CORTEX_M, "--target=aarch64-none-elf", "--target=riscv32-none-elf -march=rv32imac"]
TARGETS += ["--target=x86_64-none-elf -fno-pic -mno-red-zone"]


def build(root, flags=CORTEX_M, linker="ld.lld-22", link=(), sources=SOURCES):
    """Returns what the linker printed."""
    for name, text in {**sources, "board.ld": SCRIPT}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    words = [helpers.need("clang-22"), "-Oz", "-ffunction-sections", "-fdata-sections", "-c"]
    helpers.run([*words, *flags.split(), *sources], cwd=root)
    helpers.run([helpers.need("llvm-ar-22"), "rc", "libcodec.a", "codec.o"], cwd=root)
    words = [helpers.need(linker), "-Tboard.ld", "main.o", "libcodec.a", "-o", "app.elf", *link]
    return helpers.run([*words, "--gc-sections", "--print-memory-usage"], cwd=root).stdout


def explained(root, why=None):
    return explanation.of_file(str(root / "app.elf"), why)


def flash(rows):
    return {row.name: row.flash for row in rows}


@pytest.mark.parametrize("linker", ["ld.lld-22", "arm-none-eabi-ld"])
@pytest.mark.parametrize("link", [[], ["-Map=app.map"]])
def test_regions_agree_with_the_linker(tmp_path, linker, link):
    printed = build(tmp_path, linker=linker, link=link)
    units = {"B": 0, "KB": 10, "MB": 20, "GB": 30}
    expected = {
        name: [int(used) << units[a], int(size) << units[b]]
        for name, used, a, size, b in re.findall(r"(\w+): +(\d+) (\w+) +(\d+) (\w+)", printed)
    }
    assert {r.name: [r.used, r.size] for r in explained(tmp_path).regions} == expected
    assert len(expected) == 3


@pytest.mark.parametrize("saved", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_script_and_a_map_are_read_as_editors_save_them(tmp_path, saved, encoding):
    build(tmp_path, link=["-Map=app.map"])
    clean = explained(tmp_path)
    for path in (tmp_path / "board.ld", tmp_path / "app.map"):
        text = saved(path.read_text())
        path.write_bytes((text.lstrip("\ufeff") if encoding == "utf-16" else text).encode(encoding))
    assert explained(tmp_path) == clean


def test_a_stale_map_or_a_doubtful_script_is_not_used(tmp_path):
    build(tmp_path, f"{CORTEX_M} -O0", link=["-Map=app.map"])
    build(tmp_path)
    (tmp_path / "larger.ld").write_text(SCRIPT.replace("64K", "128K"))
    found = explained(tmp_path)
    assert not found.regions and "libcodec.a" not in flash(found.libraries)
    assert all(flag in " ".join(found.notes) for flag in ("--script_path", "-Wl,-Map=", "-g"))
    error = helpers.error_of("explain", binary=tmp_path / "app.elf", map_path=tmp_path / "app.map")
    assert "is not the map of" in error


@pytest.mark.parametrize("lto", ["", "-flto"])
def test_every_view_adds_up_and_names_the_right_file(tmp_path, lto):
    build(tmp_path, f"{CORTEX_M} -g {lto}", link=["-Map=app.map"])
    found = explained(tmp_path)
    assert found.flash == linked.footprint([str(tmp_path / "app.elf")]).flashed
    for rows in (found.directories, found.files, found.libraries, found.symbols):
        assert [sum(r.flash for r in rows), sum(r.ram for r in rows)] == [found.flash, found.ram]
    codec = flash(found.symbols)["weights"] + flash(found.symbols)["decode"]
    assert flash(found.files)["lib/codec.c"] == flash(found.directories)["lib"] == codec
    assert lto or flash(found.libraries)["libcodec.a"] == codec
    assert 900 < found.ram < 940


@pytest.mark.parametrize("flags", TARGETS)
def test_the_stack_and_the_chain_of_references_on_each_machine(tmp_path, flags):
    build(tmp_path, flags)
    found = explained(tmp_path, "weights")
    roots = {root.symbol: root for root in found.stack}
    assert roots["reset"].bounded and 600 <= roots["reset"].bytes < 720
    assert [name for name, _ in roots["reset"].path] == ["reset", "middle", "leaf"]
    assert sum(size for _, size in roots["reset"].path) == roots["reset"].bytes
    assert roots["on_timer"].reasons == ["down is part of a recursion"]
    assert roots["on_button"].reasons == [
        "on_button calls through a pointer",
        "a pointer may lead to down, which is part of a recursion",
    ]
    assert roots["on_packet"].reasons == ["on_packet has a frame of variable size"]
    assert "middle" not in roots and not any(roots[n].bounded for n in roots if n[:3] == "on_")
    assert found.why[0].names == ["reset", "decode", "weights"]
    assert explained(tmp_path, "down").why[0].names == ["vectors", "on_timer", "down"]


def test_exported_and_address_taken_functions_are_roots_though_they_are_called(tmp_path):
    (tmp_path / "a.c").write_text(
        """volatile int port;
        #define BODY { volatile char b[200]; b[port] = 1; }
        [[gnu::noinline, gnu::visibility("protected")]] void exported(void) BODY
        [[gnu::noinline]] static void taken(void) BODY
        [[gnu::noinline]] static void inner(void) BODY
        void (*hook)(void) = taken;
        void top(void) { exported(); taken(); inner(); port = 1; }"""
    )
    words = [helpers.need("clang-22"), "-O1", "-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld"]
    helpers.run([*words, "a.c", "-o", "app.elf"], cwd=tmp_path)
    assert {root.symbol for root in explained(tmp_path).stack} == {"top", "exported", "taken"}


@pytest.mark.parametrize("flags", ["-pie -fuse-ld=lld", "-no-pie -fno-pic", "-shared -fPIC"])
def test_why_follows_a_hosted_programs_tables(tmp_path, flags):
    (tmp_path / "a.cc").write_text(
        """volatile int port; namespace zoo {
        template <int N> [[gnu::noinline]] static int feed(int x) { return port * N + x; }
        static int lion() { return feed<3>(port) + feed<5>(port); }
        static int (*volatile table[])() = {lion, nullptr}; }
        int main() { return zoo::table[port](); }"""
    )
    helpers.run(
        [helpers.need("clang-22"), "-O1", *flags.split(), "a.cc", "-o", "app.elf"], cwd=tmp_path
    )
    found = explained(tmp_path, "feed<>")
    assert [chain.names[-4:-1] for chain in found.why] == [
        ["main", "zoo::table", "zoo::lion()"]
    ] * 2
    assert next(row.count for row in found.symbols if row.name == "zoo::feed<>") == 2


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZNSt6vectorIiSaIiEE9push_backERKi", "std::vector<>::push_back"),
        ("_ZSt3maxIiERKT_S2_S2_", "std::max<>"),
        ("_ZNK1AltERKS_", "A::operator<"),
        ("_ZlsIiEvR1AT_", "operator<< <>"),
        ("_ZTV3BoxIiE", "vtable for Box<>"),
        ("_ZN12_GLOBAL__N_11fEv", "(anonymous namespace)::f"),
        ("_Znwm", "operator new"),
        ("main", "main"),
    ],
)
def test_templates_and_overloads_share_a_name(symbol, name):
    assert names.grouped(symbol) == name


@pytest.fixture
def grown(tmp_path):
    """With one root, whose stack has a bound."""
    main = SOURCES["app/main.c"].replace(", on_timer, on_button, on_packet", "")
    build(tmp_path, sources=SOURCES | {"app/main.c": main})
    shutil.copy(tmp_path / "app.elf", tmp_path / "old.elf")
    main = main.replace("b[400]", "b[480]").replace("buffer[900]", 'buffer[1000] asm("a|`<b>")')
    build(
        tmp_path,
        sources={"app/main.c": main, "lib/codec.c": SOURCES["lib/codec.c"].replace("500", "600")},
    )
    return {"binary": "app.elf", "baseline": "old.elf", "cwd": tmp_path}


def test_a_baseline_makes_each_view_a_difference(grown):
    found = json.loads(helpers.tool("explain", "--json", **grown).stdout)
    changes = {row["name"]: (row["flash_change"], row["ram_change"]) for row in found["symbols"]}
    assert (changes["weights"], changes["buffer"]) == ((400, 0), (0, -900))
    assert sum(flash for flash, _ in changes.values()) == found["flash_change"]
    assert (found["stack"][0]["change"], found["regions"][1]["change"]) == (80, 100)
    assert re.search(r"\+400 +\+0  weights", helpers.tool("explain", **grown).stdout)


def test_check_writes_what_grew_and_limits_the_stack(grown, tmp_path):
    done = helpers.tool("check", ok=False, markdown="size.md", max_stack=2000, **grown)
    text = (tmp_path / "size.md").read_text()
    assert done.returncode == 1 and "too large" in text and "| `weights` | +400 | +0 |" in text
    assert re.search(r"\| stack \| \d+ \| \+80 \| 2,000 \|", text) and "| `` a\\|`<b> `` |" in text
    deepest = explained(tmp_path).deepest
    helpers.tool("check", binary=tmp_path / "app.elf", max_stack=deepest)
    done = helpers.tool("check", ok=False, binary=tmp_path / "app.elf", max_stack=deepest - 1)
    assert done.returncode == 1 and "by reset > middle > leaf" in done.stderr
    build(tmp_path)
    done = helpers.tool("check", ok=False, binary=tmp_path / "app.elf", max_stack=10**6)
    assert done.returncode == 2 and "has no bound" in done.stderr


def test_what_cannot_be_explained_gets_its_cause(tmp_path):
    build(tmp_path)
    (tmp_path / "short").write_bytes((tmp_path / "app.elf").read_bytes()[:300])
    for flags, cause in [
        ({"binary": "board.ld"}, "not an ELF file"),
        ({"binary": "main.o"}, "is an object file"),
        ({"binary": "short"}, "cut short"),
        ({"binary": "app.elf", "why": "weight"}, "Is it weights?"),
        ({"binary": "app.elf", "output_path": "./app.elf"}, "Name a new file"),
    ]:
        assert cause in helpers.error_of("explain", cwd=tmp_path, **flags)
    build(tmp_path, link=["-s"])
    assert explained(tmp_path).flash and "Link without -s" in " ".join(explained(tmp_path).notes)


def linked_by_script(root, source, script, flags=CORTEX_M, **more):
    for name, text in {"main.c": source, "link.ld": script, **more}.items():
        (root / name).write_text(text)
    inputs = ["main.c", *(name for name in more if name.endswith((".c", ".S")))]
    words = [helpers.need("clang-22"), *flags.split(), "-Os", "-g", "-w", "-c", *inputs]
    helpers.run(words, cwd=root)
    words = [helpers.need("ld.lld-22"), "-Tlink.ld", "-Map=app.map", "-o", "app.elf"]
    helpers.run([*words, *(f"{name[:-2]}.o" for name in inputs)], cwd=root)


@pytest.mark.parametrize("has_script", [True, False])
def test_flash_and_ram_go_by_where_bytes_lie(tmp_path, has_script):
    source = """const char curve[4000] = {1}; volatile int level, start = 3;
      char settings[200] __attribute__((section(".eeprom"))) = {1};
      int serial[25] __attribute__((section(".factory"))) = {1};
      __attribute__((constructor)) static void prepare(void) { level = start; }
      void reset(void) { for (;;) level = curve[level]; }"""
    script = """MEMORY { A : ORIGIN = 0x8000000, LENGTH = 64K  B : ORIGIN = 0x20000000, LENGTH = 2K
                         C : ORIGIN = 0x8080000, LENGTH = 1K }
      ENTRY(reset) SECTIONS {
        .text : { *(.text* .rodata*) KEEP(*(.init_array)) } > A  .factory : { *(.factory) } > A
        .data : { *(.data*) } > B AT > A  .bss : { *(.bss*) } > B  .eeprom : { *(.eeprom) } > C
        /DISCARD/ : { *(.ARM.exidx*) } }"""
    linked_by_script(tmp_path, source, script)
    if not has_script:
        (tmp_path / "link.ld").unlink()
    found = explained(tmp_path)
    rows = {row.name: (row.flash, row.ram) for row in found.symbols}
    assert bool(found.regions) == has_script and found.ram == 8
    expected = {"curve": (4000, 0), "start": (4, 4), "settings": (0, 0), "serial": (100, 0)}
    assert expected.items() <= rows.items()
    assert sum(leaf.ram for leaf in found.leaves) == 8


def test_a_scripts_includes_are_followed(tmp_path):
    script = """MEMORY { INCLUDE "rom.inc" RAM : ORIGIN = 0x20000000, LENGTH = 020K }
      /* INCLUDE gone.inc */ ENTRY(reset)
      SECTIONS { .text : { *(.text*) } > ROM  /DISCARD/ : { *(.ARM.exidx*) } }"""
    more = {"rom.inc": "INCLUDE inner.inc\n", "inner.inc": "ROM : ORIGIN = 0x1000, LENGTH = 64K\n"}
    linked_by_script(tmp_path, "void reset(void) {}", script, **more)
    sizes = {region.name: region.size for region in explained(tmp_path).regions}
    assert sizes == {"ROM": 65536, "RAM": 20480}
    (tmp_path / "inner.inc").write_text("INCLUDE rom.inc\nINCLUDE gone.inc")
    (tmp_path / "rom.inc").write_text("INCLUDE gone.inc INCLUDE inner.inc")
    error = helpers.error_of("explain", binary="app.elf", script_path="link.ld", cwd=tmp_path)
    assert "includes gone.inc" in error


@pytest.mark.parametrize("origin", ["0", "0x8000000"])
@pytest.mark.parametrize("language", ["c", "S"])
def test_a_table_of_vectors_is_a_root(tmp_path, origin, language):
    source = """volatile int healthy = 1; void tick(void) { healthy = 2; }
      void reset(void) { for (;;) healthy = healthy; }"""
    table = {
        "S": '.section .first, "a"\n.global table\ntable: .word 0x20004000, reset, tick\n',
        "c": """void reset(void), tick(void); __attribute__((section(".first")))
          void (*const table[])(void) = {(void *)0x20004000, reset, tick};""",
    }
    script = f"""ENTRY(reset) SECTIONS {{ .text {origin} : {{ *(.first) *(.text*) }}
      .data 0x20000000 : {{ *(.data*) }} /DISCARD/ : {{ *(.ARM.exidx*) }} }}"""
    linked_by_script(tmp_path, source, script, **{f"table.{language}": table[language]})
    (chain,) = explained(tmp_path, "tick").why
    assert chain.names == ["table", "tick"] and "table of vectors" in chain.reason


def test_merged_strings_belong_to_no_file_and_have_their_own_view(tmp_path):
    source = f"""const char *volatile out; int weight(int);
      void reset(void) {{ out = "{"long " * 100}"; out = "short" + weight(1); }}"""
    small = "int weight(int n) { static const int weights[4] = {3, 5, 7, 9}; return weights[n]; }"
    linked_by_script(tmp_path, source, "ENTRY(reset)", **{"small.c": small})
    found = explained(tmp_path)
    assert flash(found.files)["small.c"] < 100 and flash(found.files)["(the linker)"] > 500
    assert [(row.bytes, row.users) for row in found.strings] == [(501, ["reset"]), (6, ["reset"])]


def test_gnu_lds_own_tables_belong_to_no_file(tmp_path):
    (tmp_path / "a.c").write_text('int puts(const char *); int main(void) { puts("hello"); }')
    helpers.run([helpers.need("gcc"), "a.c", "-Wl,-Map=app.map", "-o", "app.elf"], cwd=tmp_path)
    tables = [
        leaf for leaf in explained(tmp_path).leaves if leaf.name.startswith(("(.dyn", "(.plt"))
    ]
    assert {leaf.file for leaf in tables} == {"(the linker)"}
