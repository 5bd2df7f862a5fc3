"""Programs that a flag makes wrong. Each has a fact about its binary that must stay as it is."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests import helpers
from tests.shrink.guards.projects import Project, script

GC, LTO = "sections lld gc-sections", "sections lld gc-sections lto"
TEXT = ".text : { *(.text*) *(.rodata*) } > FLASH"
STDIO = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n"
NOINLINE = "__attribute__((noinline))"
BUSY = "PORT(1) = 5; PORT(2) = 7; while (PORT(3) & 1) {} PORT(4) = PORT(5) + 9; PORT(6) = 17;"
# Prints how far the stack has grown, to the nearest so many bytes.
GAUGE = (
    STDIO
    + """static char *lowest, *top;
__attribute__((constructor)) static void start(void) { top = __builtin_frame_address(0); }
__attribute__((noinline)) void touch(char *buffer) {
  char *here = __builtin_frame_address(0); if (!lowest || here < lowest) lowest = here;
  __asm__ volatile("" : : "r"(buffer) : "memory"); }
__attribute__((noinline)) void report(int unit) { printf("%ld", (top - lowest) / unit); }
"""
)
USES_GAUGE = "void touch(char *), report(int); volatile int count, sink;\n"


class Case(NamedTuple):
    flags: str
    guard: str
    detail: str
    repair: str
    sources: dict[str, str]
    fact: Callable[[Project], object] = Project.output
    build: dict[str, str] = {}


def image(project):
    words = [helpers.need("llvm-objcopy-22"), "-O", "binary", "app", "image"]
    helpers.run(words, cwd=project.root)
    return (project.root / "image").read_bytes()


def in_ram(name):
    return lambda project: (project.address(name) or 0) >= 0x20000000


def holds(text):
    return lambda project: text in project.binary.read_bytes()


def calls(name):
    return lambda project: len(re.findall(rf"\tb.*<(__\w+Thunk_)?{name}>", project.disassembly()))


def _layers(count, size):
    """Each layer calls the next through a pointer, after a helper with a buffer."""
    layers = "".join(
        f"void note{n}(void); void layer{n}(void) {{ note{n}(); next[{n + 1}](); sink++; }}"
        for n in range(count)
    )
    table = ", ".join(f"layer{n}" for n in range(count))
    return {
        "gauge.c": GAUGE,
        "notes.c": USES_GAUGE.replace("volatile", "extern volatile")
        + "".join(f"void note{n}(void) {{ char b[{size}]; touch(b); }}" for n in range(count)),
        "main.c": f"{USES_GAUGE} extern void (*volatile next[])(void); {layers}"
        f"void last(void) {{ touch(0); }} void (*volatile next[])(void) = {{ {table}, last }};"
        "int main(void) { next[0](); report(1024); }",
    }


def _recursion(size, walk, more=""):
    return {
        "gauge.c": GAUGE,
        "note.c": f"void touch(char *); void note(void) {{ char b[{size}]; touch(b); }}",
        "main.c": f"{USES_GAUGE} void note(void); {walk}"
        f"int main(void) {{ {more} walk(count + 1000); report(24000); }}",
    }


CASES = {
    "code that a script puts in RAM by its file": Case(
        LTO,
        "placement",
        "would go from .ram",
        "left driver.c out of LTO",
        {
            "main.c": "void erase(int); void reset(void) { for (;;) erase(PORT(0)); }",
            "driver.c": f"void erase(int page) {{ PORT(0) = page; {BUSY} }}",
            "link.ld": script(f".ram : {{ *driver.o(.text*) }} > RAM AT> FLASH {TEXT}"),
        },
        in_ram("erase"),
    ),
    "code that a script puts in RAM by its archive": Case(
        "lto",
        "placement",
        "would move from .ram to .text",
        "left driver.c out of LTO",
        {
            "main.c": "void erase(int); void reset(void) { for (;;) erase(PORT(0)); }",
            "driver.c": f"{NOINLINE} void erase(int page) {{ PORT(0) = page; {BUSY} }}",
            "link.ld": script(f".ram : {{ *libflash.a:*(.text*) }} > RAM AT> FLASH {TEXT}"),
        },
        in_ram("erase"),
        {"inputs": "main.o libflash.a", "more": "libflash.a: driver.o ; llvm-ar-22 rc $@ $^"},
    ),
    "one call of two to code in RAM": Case(
        "lto",
        "placement",
        "would be inlined out of .ram",
        "forbade inlining kick",
        {
            "main.c": "void kick(void); void (*volatile hook)(void) = kick;"
            "void reset(void) { for (;;) { kick(); hook(); } }",
            "kick.c": '__attribute__((section(".ram"))) void kick(void) { PORT(0) = 1; }',
            "link.ld": script(f"{TEXT} .ram : {{ *(.ram) *(.data*) }} > RAM AT> FLASH"),
        },
        calls("kick"),
    ),
    "a helper that would leave RAM": Case(
        "Oz",
        "placement",
        "would come to refer to wait",
        "left flash.c at its own level",
        {
            "main.c": "void lock(void), other(int); void reset(void) { for (;;) lock(), other(3); "
            "}",
            "flash.c": f"static inline void wait(void) {{ {BUSY} }}"
            f'{NOINLINE} __attribute__((section(".ram"))) static void erase(void) {{ wait(); }}'
            "void lock(void) { wait(); PORT(9) = 1; wait(); erase(); wait(); PORT(9) = 2; wait(); "
            "}",
            "other.c": f"{NOINLINE} static void erase(int n) {{ PORT(20) = n; }}"
            "void other(int n) { erase(n); erase(n + 1); }",
            "link.ld": script(f"{TEXT} .ram : {{ *(.ram) }} > RAM AT> FLASH"),
        },
        lambda project: "Thunk" in project.disassembly("-j", ".ram"),
        {"flags": "-Os"},
    ),
    "a function between two symbols that is like another": Case(
        "icf",
        "placement",
        "would be folded with",
        "linked app without icf",
        {
            "main.c": f"{NOINLINE} void slow(void) {{ {BUSY} }} {NOINLINE} void fast(void) "
            f"{{ {BUSY} }}"
            "void reset(void) { for (;;) slow(), fast(); }",
            "link.ld": script(
                ".text : { *(.text.reset) from = .; *(.text.fast) to = .; *(.text*) } > FLASH"
            ),
        },
        lambda project: project.address("slow") == project.address("fast"),
        {"flags": "-Os -ffunction-sections"},
    ),
    "an entry that is first by the link's order": Case(
        "lto",
        "placement",
        "would no longer start .text",
        "left start.c out of LTO",
        {
            "start.c": "void delay(void); void reset(void) { for (;;) delay(); }",
            "delay.S": ".global delay\n.thumb_func\ndelay: nop\nbx lr\n",
            "link.ld": script(TEXT),
        },
        lambda project: project.address("reset"),
    ),
    "a table in the link's order": Case(
        "lld lto",
        "placement",
        "would not keep its place",
        "left a.c out of LTO",
        {
            "a.c": '__attribute__((used, section("steps"))) static const int a = 1;',
            "b.c": '__attribute__((used, section("steps"))) static const int b = 2;',
            "main.c": f"{STDIO} extern const int __start_steps[], __stop_steps[]; int main(void) {{"
            'for (const int *p = __start_steps; p < __stop_steps; p++) printf("%d", *p); }',
        },
        build={"more": "b.o: CFLAGS += -fno-lto"},
    ),
    "a script that knows no sections by function": Case(
        "sections",
        "placement",
        "would move from .text",
        "left main.c in its own sections",
        {
            "start.S": ".global reset\n.thumb_func\nreset: b work\n",
            "main.c": f"void work(void) {{ for (;;) {{ {BUSY} }} }}",
            "link.ld": script(".text : { *(.text) end_of_code = .; } > FLASH"),
        },
        lambda project: ".text.work" in project.disassembly(),
    ),
    "a header that a later step patches": Case(
        "lld lto",
        "placement",
        "might no longer read it",
        "left header.c out of LTO",
        {
            "header.c": '__attribute__((used, section(".header"))) const char header[] = "LEN=0";',
            "main.c": f"{STDIO} extern const char header[]; int main(void) {{ putchar(header[4]); "
            "}",
        },
        build={"after": " && sed -i s/LEN=0/LEN=7/ $@"},
    ),
    "vectors with no label": Case(
        GC,
        "roots",
        "would go from the section .vectors",
        "kept the section .vectors",
        {
            "start.S": '.section .vectors, "a"\n.word 0x20004000, reset\n',
            "main.c": "void reset(void) { for (;;) PORT(0) = 1; }",
            "link.ld": script(".text : { *(.vectors) *(.text*) } > FLASH"),
        },
        lambda project: image(project)[:4],
    ),
    "entries of one name between two symbols": Case(
        GC,
        "roots",
        "would go from the section .rodata.steps",
        "kept the section .rodata.steps",
        {
            "a.c": '__attribute__((used, section(".rodata.steps"))) static const int step = 1;',
            "b.c": '__attribute__((used, section(".rodata.steps"))) static const int step = 2;',
            "main.c": f"{STDIO} extern const int from[], to[];"
            'int main(void) { for (const int *p = from; p < to; p++) printf("%d", *p); }',
            "steps.ld": "SECTIONS { .steps : { from = .; *(.rodata.steps) to = .; } }"
            "INSERT AFTER .rodata;",
        },
        build={"link": "-fuse-ld=lld -T steps.ld"},
    ),
    "a version string that is marked used": Case(
        GC,
        "roots",
        "is marked `used`",
        "kept the section .rodata.version",
        {"main.c": '[[gnu::used]] static const char version[] = "@(#)4.2"; int main(void) {}'},
        holds(b"@(#)4.2"),
    ),
    "a function for the debugger, under GNU ld": Case(
        "sections gc-sections",
        "roots",
        "is marked `used`",
        "kept dump",
        {
            "main.c": f"{STDIO} __attribute__((used)) void dump(void) {{ putchar(1); }} "
            "int main() {}"
        },
        lambda project: project.address("dump") is None,
    ),
    "a string in a file whose compile was not seen": Case(
        GC,
        "roots",
        "no code to read",
        "kept the section .rodata",
        {
            "main.c": "int main(void) {}",
            "old.c": '__attribute__((used)) static const char version[] = "@(#)1.0";',
        },
        holds(b"@(#)1.0"),
        {"more": "old.o: old.c ; LD_PRELOAD= gcc -O2 -c $< -o $@"},
    ),
    "a constructor that LTO would run early": Case(
        "lld lto",
        "meaning",
        "would no longer run",
        "left serial.cc out of LTO",
        {
            "clock.cc": f'{STDIO} long hertz = getenv("NO_SUCH_NAME") ? 1 : 48000;',
            "serial.cc": "extern long hertz; long divider = hertz / 96;",
            "main.cc": f'{STDIO} extern long divider; int main() {{ printf("%ld", divider); }}',
        },
    ),
    "constructors in and out of LTO": Case(
        "lld lto",
        "meaning",
        "would run after",
        "left a.c out of LTO",
        {
            **{
                f"{name}.c": f"{STDIO} __attribute__((constructor)) static void start() "
                f'{{ puts("{name}"); }}'
                for name in "abc"
            },
            "main.c": "int main(void) {}",
        },
        build={"more": "b.o: CFLAGS += -fno-lto"},
    ),
    "destructors in and out of LTO": Case(
        "lld lto",
        "meaning",
        "would run after",
        "left a.c out of LTO",
        {
            **{
                f"{name}.c": f"{STDIO} __attribute__((destructor)) static void end() "
                f'{{ puts("{name}"); }}'
                for name in "abc"
            },
            "main.c": "int main(void) {}",
        },
        build={"more": "b.o: CFLAGS += -fno-lto"},
    ),
    "an old table of constructors": Case(
        "lld",
        "meaning",
        "would no longer run",
        "linked app without lld",
        {
            "main.c": f"{STDIO} static int scale; static void set_up(void) {{ scale = 7; }}"
            '__attribute__((used, section(".ctors"))) static void (*entry)(void) = set_up;'
            'int main(void) { printf("%d", scale); }',
        },
    ),
    "two archives that define one function": Case(
        "lld",
        "meaning",
        "would come from libb.a",
        "linked app without lld",
        {
            "main.c": f'{STDIO} int user(void); int main(void) {{ printf("%d", user()); }}',
            "user.c": "int port(void); int user(void) { return port(); }",
            "a.c": "int port(void) { return 1; }",
            "b.c": "int port(void) { return 2; }",
        },
        build={
            "inputs": "main.o libb.a libuser.a liba.a",
            "more": "lib%.a: %.o ; llvm-ar-22 rc $@ $^",
        },
    ),
    "two archives that define one function, under LTO": Case(
        "lld lto",
        "meaning",
        "would be linked, and was not",
        "linked app without lld",
        {
            "main.c": f'{STDIO} int user(void); int main(void) {{ printf("%d", user()); }}',
            "user.c": "int port(void); int user(void) { return port(); }",
            "a.c": "int port(void) { return 1; }",
            "b.c": "int port(void) { return 2; }",
        },
        build={
            "inputs": "main.o libb.a libuser.a liba.a",
            "more": "lib%.a: %.o ; llvm-ar-22 rc $@ $^",
        },
    ),
    "a wrapper that lld would give more calls": Case(
        "lld",
        "meaning",
        "catch",
        "linked app without lld",
        {
            "main.c": f"{STDIO} int get(void), twice(void), __real_get(void);"
            "int __wrap_get(void) { return __real_get() + 10; }"
            'int main(void) { printf("%d %d", get(), twice()); }',
            "get.c": f"volatile int value = 1; {NOINLINE} int get(void) {{ return value; }}"
            "int twice(void) { return 2 * get(); }",
        },
        build={"link": "-Wl,--wrap=get"},
    ),
    "a wrapper of malloc": Case(
        "lld lto",
        "meaning",
        "would no longer catch",
        "left main.c out of LTO",
        {
            "main.c": f"{STDIO} void drop(void *); int main(void) {{ drop(malloc(8)); }}",
            "drop.c": f"{STDIO} void drop(void *block) {{ free(block); }}",
            "count.c": f"{STDIO} void *__real_malloc(size_t);"
            'void *__wrap_malloc(size_t size) { puts("counted"); return __real_malloc(size); }',
        },
        build={"link": "-Wl,--wrap=malloc"},
    ),
    "a library's default that a program replaces": Case(
        "lld lto",
        "meaning",
        "can be replaced",
        "kept the exports of errors.c replaceable",
        {
            "errors.c": "int on_error(void) { return 1; }",
            "store.c": "int on_error(void); int put(void) { return on_error() + 1; }",
            "user/main.c": f"{STDIO} int put(void); int on_error(void) {{ return 7; }}"
            'int main(void) { printf("%d", put()); }',
        },
        lambda project: (
            helpers.run(
                ["clang-22", "user/main.c", project.binary, "-o", "user/app"], cwd=project.root
            )
            and helpers.run([project.root / "user/app"]).stdout
        ),
        {"flags": "-O2 -fPIC", "link": "-shared", "inputs": "errors.o store.o"},
    ),
    "a library that only dead code needs": Case(
        GC,
        "meaning",
        "would not be loaded",
        "linked app without gc-sections",
        {
            "main.c": "void hello(void); void never(void) { hello(); } int main(void) {}",
            "hello.c": f'{STDIO} __attribute__((constructor)) void hello(void) {{ puts("hello"); '
            "}",
        },
        build={
            "inputs": "main.o | libhello.so",
            "link": "-Wl,--as-needed,-rpath,'$$ORIGIN' -L. -lhello",
            "more": "libhello.so: hello.c ; $(CC) -fPIC -shared $^ -o $@",
        },
    ),
    "zeros that start-up code only copies": Case(
        "lto",
        "meaning",
        "would move from .data to .bss",
        "left main.c out of LTO",
        {
            "start.c": "void run(void); void reset(void) { run(); }",
            "main.c": "volatile unsigned presses[8]; void run(void) { for (;;) "
            "presses[PORT(0)]++; }",
            "link.ld": script(f"{TEXT} .data : {{ *(.data*) }} > RAM .bss : {{ *(.bss*) }} > RAM"),
        },
        lambda project: "d presses" in helpers.run(["llvm-nm-22", project.binary]).stdout.lower(),
        {"flags": "-Os -fno-zero-initialized-in-bss"},
    ),
    "a buffer whose caller opts out of canaries": Case(
        "lld lto",
        "hardening",
        "would lose its stack protector",
        "forbade inlining greet",
        {
            "greet.c": f"{STDIO} void greet(void) {{ char name[64]; puts(fgets(name, 64, stdin)); "
            "}",
            "main.c": "void greet(void); int main(void) { greet(); }",
        },
        lambda project: "<__stack_chk_fail" in project.disassembly("-j", ".text"),
        {"more": "greet.o: CFLAGS += -fstack-protector-strong"},
    ),
    "a key that is wiped before it is freed": Case(
        "lld lto",
        "hardening",
        "handles a secret",
        "left wipe.c out of LTO",
        {
            "wipe.c": f"{STDIO} void secureZero(void *key, size_t size) {{ memset(key, 0, size); "
            "}",
            "main.c": f"{STDIO} void secureZero(void *, size_t); int main(void) {{"
            "char *key = malloc(640); puts(fgets(key, 640, stdin)); secureZero(key, 640); "
            "free(key); }",
        },
        lambda project: "<memset" in project.disassembly("-j", ".text"),
    ),
    "a stack that must be executable": Case(
        "lld",
        "hardening",
        "executable",
        "linked app without lld",
        {"main.c": "int main(void) {}", "nested.S": "nop\n"},
        lambda project: bool(
            re.search(
                "GNU_STACK.* RWE", helpers.run(["llvm-readelf-22", "-l", project.binary]).stdout
            )
        ),
    ),
    "two large buffers that are used in turn": Case(
        "lld lto",
        "stack",
        "bytes of stack, not",
        "kept LTO from inlining first",
        {
            "gauge.c": GAUGE,
            "both.c": "void touch(char *); void first(void) { char b[20000]; touch(b); }"
            f"{NOINLINE} void second(void) {{ char b[20000]; touch(b); }}",
            "main.c": f"{USES_GAUGE} void first(void), second(void);"
            "int main(void) { first(); second(); report(15000); }",
        },
    ),
    "a handler's buffer under a call to a library": Case(
        "lld lto",
        "stack",
        "at a call out of sight",
        "kept LTO from inlining first",
        {
            "gauge.c": GAUGE,
            "first.c": "void first(void) { volatile char b[20000]; for (int n = 0; n < 20000; "
            "n++) b[n] = 1; }",
            "main.c": f"{STDIO} {USES_GAUGE} void first(void);"
            "int order(const void *a, const void *b) { touch(0); return 0; }"
            f"{NOINLINE} void sort(void) {{ int v[2]; first(); qsort(v, 2, 4, order); }}"
            "int main(void) { sort(); report(15000); }",
        },
    ),
    "a buffer above a recursion": Case(
        "lld lto",
        "stack",
        "on the way to a recursion",
        "kept LTO from inlining first",
        {
            "gauge.c": GAUGE,
            "first.c": "void touch(char *); int puts(const char *);"
            "void first(void) { char b[20000]; b[0] = 0; touch(b); puts(b); touch(b); }",
            "main.c": f"{USES_GAUGE} void first(void);"
            "void walk(int n) { char b[100]; touch(b); if (n) walk(n - 1); sink++; }"
            "int main(void) { first(); walk(count + 180); report(15000); }",
        },
    ),
    "a chain of calls through pointers": Case(
        "lld lto",
        "stack",
        "with its calls through pointers",
        "kept LTO from inlining note0",
        _layers(40, 48),
    ),
    "a recursion": Case(
        "lld lto",
        "recursion",
        "for each turn of a recursion,",
        "kept LTO from inlining note",
        _recursion(40, "void walk(int n) { note(); if (n) walk(n - 1); sink++; }"),
    ),
    "a recursion whose helper a lower level no longer inlines": Case(
        "Oz",
        "recursion",
        "for each turn of a recursion,",
        "inlined step as shipped",
        {
            "gauge.c": GAUGE,
            "main.c": f"{USES_GAUGE} void walk(int);"
            "static void step(int n, int a, int b, int c) { touch(0); sink = a; walk(n - 1);"
            "  sink = b; touch(0); sink = c; touch(0); sink = n; }"
            "void walk(int n) { int a = sink, b = sink, c = sink; if (!n) return;"
            "  if (n & 1) step(n, a, b, c); else step(n, c, a, b); touch(0); sink = a + n; "
            "  touch(0); sink = b; sink = c; }"
            "void other(int n) { step(n, sink, count, 1); }"
            "int main(void) { walk(count + 1000); report(24000); }",
        },
    ),
    "a recursion through a table": Case(
        "lld lto",
        "recursion",
        "for each turn of a recursion,",
        "kept LTO from inlining note",
        _recursion(
            40,
            "void walk(int); void (*volatile table[])(int) = {walk};"
            "void walk(int n) { note(); if (n) table[0](n - 1); sink++; }",
        ),
    ),
    "a recursion through an object's pointer": Case(
        "lld lto",
        "recursion",
        "that a pointer or an error might close",
        "kept LTO from inlining note",
        _recursion(
            96,
            "struct node { void (*volatile visit)(struct node *, int); };"
            "void visit(struct node *p, int n) { note(); if (n) p->visit(p, n - 1); sink++; }"
            f"{NOINLINE} void walk(int n) {{ struct node root = {{visit}}; root.visit(&root, n); "
            "}",
        ),
    ),
}
