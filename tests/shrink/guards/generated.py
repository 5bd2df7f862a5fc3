"""Random programs that mix what the guards protect, for the host and for a Cortex-M.

Each prints what it observes, and last how many bytes of stack it used.
"""

import platform
import random

from tests.shrink.guards import projects

_HEADER = """void say(const char *), number(unsigned), touch(void *);
unsigned checksum(const unsigned char *, int);
extern volatile unsigned seed;
#define NOINLINE __attribute__((noinline))
#define HERE() ({ unsigned long at; __asm__ volatile(READ_PC : "=r"(at)); at; })
#ifdef __arm__
#define READ_PC "mov %0, pc"
#elif defined __aarch64__
#define READ_PC "adr %0, ."
#else
#define READ_PC "lea 0(%%rip), %0"
#endif
"""
_SUPPORT = """volatile unsigned seed = 3; char *top, *lowest = (char *)-1;
NOINLINE void touch(void *buffer) {
  char *here = __builtin_frame_address(0); if (here < lowest) lowest = here;
  __asm__ volatile("" : : "r"(buffer) : "memory"); }
NOINLINE void number(unsigned n) {
  char digits[12], *first = digits + 10; first[0] = ' '; first[1] = 0;
  do *--first = '0' + n % 10; while (n /= 10);
  say(first); }
NOINLINE void finish(void) { say("\\nstack "); number(top - lowest); }
"""
_HOST = """int printf(const char *, ...); extern char *top;
NOINLINE void say(const char *text) { printf("%s", text); }
__attribute__((constructor(101))) static void start(void) { top = __builtin_frame_address(0); }
"""
_BOARD = """extern char *top, stack_top[], ram_start[], ram_end[], ram_image[];
extern char bss_start[], bss_end[];
extern void (*const init_start[])(void), (*const init_end[])(void); int main(void);
static void ask(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation; register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory"); }
NOINLINE void say(const char *text) { ask(4, text); }
void fault(void) { for (;;) ask(0x18, (void *)0x20023); }
void reset(void) {
  for (volatile char *to = ram_start, *from = ram_image; to < ram_end;) *to++ = *from++;
  for (volatile char *to = bss_start; to < bss_end;) *to++ = BSS_FILL;
  top = stack_top;
  for (void (*const *volatile each)(void) = init_start; each < init_end; each++) (*each)();
  main();
  for (;;) ask(0x18, (void *)0x20026); }
"""
_VECTORS = "stack_top, reset, fault, fault"


class _Program:
    def __init__(self, seed):
        self.random, self.is_firmware = random.Random(seed), seed % 2 == 1
        self.files = {f"part{n}.c": "" for n in range(self.random.randint(3, 5))}
        self.steps, self.flags, self.link, self.more, self.in_ram = [], [], [], [], []
        self.after = self.first = ""  # What follows the link, and what starts main.

    def put(self, text, name=None):
        name = name or self.random.choice(list(self.files))
        self.files[name] = self.files.get(name, "") + text + "\n"
        return name

    def step(self, name, body, before="", file=None):
        self.put(f"{before}\nvoid {name}(void) {{ {body} }}", file)
        self.steps.append(name)

    def table(self):
        for n in range(self.random.randint(2, 4)):
            self.put(
                f'__attribute__((used, section("rows"))) static const unsigned row{n} = {n + 1};'
            )
        loop = "for (const unsigned *row = __start_rows; row < __stop_rows; row++) number(*row);"
        self.step("list_rows", loop, "extern const unsigned __start_rows[], __stop_rows[];")

    def constructors(self):
        self.put("unsigned order = 1;")
        for n in range(self.random.randint(2, 4)):
            term = self.random.choice(["seed", "2"])
            self.put(
                f"extern unsigned order; __attribute__((constructor)) static void set_up{n}(void)"
                f"{{ order = order * 7 + {n} + {term}; }}"
            )
        self.step("show_order", "number(order);", "extern unsigned order;")

    def version(self):
        linkage = self.random.choice(["static", ""])
        self.put(f'__attribute__((used)) {linkage} const char version[] = "@(#)version";')

    def placed(self):
        how = self.random.choice(
            ["attribute", "file", "name"] if self.is_firmware else ["attribute"]
        )
        attribute = '__attribute__((section("fast")))' if how == "attribute" else ""
        self.put(f"{attribute} unsigned long where(void) {{ return HERE(); }}", "driver.c")
        if how == "name":
            self.more.append("driver.o: CFLAGS += -ffunction-sections")
        self.in_ram.append(
            {"file": "*driver.o(.text*)", "name": "*(.text.where)"}.get(how, "*(fast)")
        )
        start, end = (
            ("ram_start", "ram_end") if self.is_firmware else ("__start_fast", "__stop_fast")
        )
        self.step(
            "check_place",
            f"char *at = (char *)where(); number(at >= {start} && at < {end});",
            f"extern char {start}[], {end}[]; unsigned long where(void);",
        )

    def header(self):
        self.put(
            '__attribute__((used, section("header"))) const char stamp[] = "LEN=0";', "stamp.c"
        )
        self.step("read_stamp", "number(stamp[4]);", "extern const char stamp[];", "reader.c")
        self.after = " && sed -i s/LEN=0/LEN=7/ $@"

    def zeros(self):
        self.flags += ["-fno-zero-initialized-in-bss", "-DBSS_FILL=0xa5"]
        self.step("count", "number(++counts[seed % 8]);", "volatile unsigned counts[8];")

    def wrap(self):
        self.put(
            "NOINLINE unsigned get(void) { return seed; }\nvoid get_here(void) { number(get()); }",
            "get.c",
        )
        self.steps.append("get_here")
        self.put(
            "unsigned __real_get(void); unsigned __wrap_get(void) { return __real_get() + 10; }"
        )
        self.step("get_there", "number(get());", "unsigned get(void);", "getter.c")
        self.link.append("-Wl,--wrap=get")

    def weak(self):
        for n, name in enumerate(self.random.sample(list(self.files), 2)):
            attribute = "__attribute__((weak))" if n == 0 or self.random.random() < 0.5 else ""
            self.put(f"{attribute} unsigned board(void) {{ return {n}; }}", name)
        self.step("show_board", "number(board());", "unsigned board(void);", "shower.c")

    def buffers(self):
        for n in range(self.random.randint(2, 3)):
            size, attribute = (
                self.random.choice([40, 100, 3000]),
                self.random.choice(["", "NOINLINE"]),
            )
            self.step(
                f"buffer{n}", f"char b[{size}]; touch(b); number(seed + {n}); touch(b);", attribute
            )

    def recursion(self):
        self.put(
            f"void note(void) {{ char b[{self.random.choice([100, 400])}]; touch(b); "
            "touch(b + 1); }"
        )
        callee = self.random.choice(["walk", "again"])
        self.put(
            "void note(void), walk(int); void (*volatile again)(int) = walk;"
            f"void walk(int n) {{ note(); if (n) {callee}(n - 1); seed++; }}"
        )
        self.step("recurse", f"walk({_TURNS}); number(seed);", "void walk(int);")

    def twins(self):
        for n, name in enumerate(self.random.sample(list(self.files), 2)):
            helper = f"NOINLINE static unsigned helper(unsigned n) {{ return n * {n + 3} + seed; }}"
            self.step(f"twin{n}", "number(helper(seed) + helper(2));", helper, name)

    def assembly_call(self):
        """C always passes 1, and assembly passes 40."""
        self.put("unsigned total; NOINLINE void add(unsigned n) { total += n; }")
        call = "movs r0, #40; b add" if self.is_firmware else "mov $40, %edi; jmp add"
        if self.is_firmware or platform.machine() == "x86_64":
            self.put(f'__attribute__((naked)) void add_40(void) {{ __asm__("{call}"); }}', "jump.c")
            declared = "extern unsigned total; void add(unsigned), add_40(void);"
            self.step("sum", "add(1); add_40(); add(1); number(total);", declared, "sum.c")

    def copied(self):
        """A function that shares its ending with others is run from a copy."""
        if self.is_firmware:
            ending = "p[1] = 69; p[2] += 205; p[3] ^= 48; p[1] |= 128; p[2] += p[3]; p[3] = 17;"
            twins = "".join(
                f"NOINLINE void launch{n}(volatile unsigned *p) {{ p[0] = {n}; {ending} }}"
                for n in range(3)
            )
            self.step(
                "run_copy",
                "volatile unsigned p[4] = {0}; _Alignas(4) volatile short copy[32];"
                "const volatile short *code = (void *)((unsigned)launch1 & ~1u);"
                "for (int n = 0; n < 32; n++) copy[n] = code[n]; launch0(p);"
                "((void (*)(volatile unsigned *))((unsigned)copy | 1))(p);"
                "launch2(p); number(p[2]);",
                twins,
            )

    def canary(self):
        """`main` seeds it, and so must not check it."""
        if self.is_firmware:
            self.flags.append("-fstack-protector-strong")
            self.put("unsigned __stack_chk_guard; void fault(void);", "canary.c")
            self.put("void __stack_chk_fail(void) { fault(); }", "canary.c")
            self.put("void set_seed(void) { __stack_chk_guard = seed; }", "canary.c")
            self.step("show_name", "char name[12]; touch(name); number(seed);")
            self.first += "void set_seed(void); set_seed();"

    def floating_point(self):
        """`main` turns the unit on."""
        if self.is_firmware:
            self.flags.append("-mfloat-abi=softfp -mfpu=fpv4-sp-d16")
            self.first += "*(volatile unsigned *)0xe000ed88 |= 0xf << 20;"
            self.first += '__asm__ volatile("dsb; isb" ::: "memory");'
        loop = "for (int n = seed; n--;) { level += seed * 0.25f; touch(0); }"
        self.step("filter", f"float level = 0; {loop} number(level);", file="filter.c")

    def choices(self):
        name = self.random.choice(list(self.files))[:-1]
        self.more.append(f"{name}o: CFLAGS += {self.random.choice(['-O3', '-O0', '-fno-lto'])}")


_TURNS = 20
_FEATURES = """table constructors version placed header zeros wrap weak buffers recursion twins
    assembly_call copied canary floating_point choices""".split()


def allowance(project, used):
    """By how much the stack that a program used may grow."""
    least = 64 if (project.root / "link.ld").exists() else 1024
    recurses = any("walk(" in path.read_text() for path in project.root.glob("*.c"))
    return max(least, used // 20) + (16 * _TURNS if recurses else 0)


def project(root, seed):
    program = _Program(seed)
    chosen = program.random
    for feature in chosen.sample(_FEATURES, chosen.randint(5, 10)):
        getattr(program, feature)()
    chosen.shuffle(program.steps)
    declarations = "".join(f"void {name}(void);" for name in program.steps)
    body = "".join(f"{name}();" for name in program.steps)
    program.put(
        f"{declarations} void finish(void); int main(void) {{ {program.first} touch(0); {body}"
        'number(checksum((const unsigned char *)"text", seed % 4)); finish(); return 0; }',
        "main.c",
    )
    program.put(_SUPPORT + (_BOARD if program.is_firmware else _HOST), "support.c")
    sources = {name: _HEADER + text for name, text in program.files.items()}
    sources = dict(chosen.sample(list(sources.items()), len(sources)))
    level = chosen.choice(["-O1", "-O2", "-Os", "-Oz"])
    if program.is_firmware:
        _add_board(program, sources)
    elif chosen.random() < 0.3:
        program.link.append("-fuse-ld=lld")
    fill = [] if "-DBSS_FILL=0xa5" in program.flags else ["-DBSS_FILL=0"]
    flags, link = " ".join([level, *program.flags, *fill]), " ".join(program.link)
    return projects.Project(
        root, sources, flags, link, more="\n".join(program.more), after=program.after
    )


def _add_board(program, sources):
    if program.random.random() < 0.5:
        sources["vectors.S"] = f'.section .vectors, "a"\n.word {_VECTORS}\n'
    else:
        table = (
            f'__attribute__((used, section(".vectors"))) static void *const v[] = {{{_VECTORS}}};'
        )
        sources["support.c"] += table
    vectors = program.random.choice(["*(.vectors)", "KEEP(*(.vectors))"])
    sources["link.ld"] = projects.script(
        f".vectors : {{ {vectors} }} > FLASH\n"
        f".data : {{ ram_start = .; {' '.join(program.in_ram)} *(.data*) ram_end = .; }}"
        " > RAM AT> FLASH\n"
        ".text : { *(.text*) *(.rodata*) . = ALIGN(4); *(header) . = ALIGN(4);\n"
        "  __start_rows = .; *(rows) __stop_rows = .;\n"
        "  init_start = .; KEEP(*(.init_array*)) init_end = .; } > FLASH\n"
        ".bss (NOLOAD) : { bss_start = .; *(.bss*) bss_end = .; } > RAM\n"
        "ram_image = LOADADDR(.data); stack_top = ORIGIN(RAM) + LENGTH(RAM);"
    )
