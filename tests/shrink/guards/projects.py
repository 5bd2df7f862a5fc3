"""Small Make projects, for the host and for a Cortex-M, and `shrink`'s steps run on them."""

import math
import re
import subprocess

from compiler_opt.builds import user_build
from compiler_opt.llvm import objects
from compiler_opt.shrink.flags import build_parts, plan_facts, repairs, trial_builds
from compiler_opt.shrink.guards.settings import Guards
from tests import helpers

CORTEX_M = "--target=thumbv7em-none-eabi -mcpu=cortex-m4 -mfloat-abi=soft -ffreestanding"
PORT = "#define PORT(n) (*(volatile unsigned *)(0x40020000 + 4 * (n)))\n"
# Code that flags make smaller, and code that only garbage collection removes.
SPARE = """unsigned checksum(const unsigned char *p, int n) {
  unsigned s = 0; while (n--) s = s * 31 + *p++; return s; }
unsigned spare(unsigned *p, int n) { unsigned s = 1; while (n--) s = s * s / (*p++ | 1); return s; }
"""
_MAKEFILE = """CC = {compiler}
CFLAGS = {flags}
app: {inputs}
\t$(CC) $(CFLAGS) $^ {link} -o $@{after}
%.o: %.c ; $(CC) $(CFLAGS) -w -c $< -o $@
%.o: %.cc ; $(CC) $(CFLAGS) -w -fno-exceptions -c $< -o $@
%.o: %.S ; $(CC) $(CFLAGS) -w -c $< -o $@
{more}
"""
_QEMU = """qemu-system-arm -machine mps2-an386 -nodefaults -display none -chardev stdio,id=out
    -semihosting-config enable=on,target=native,chardev=out -kernel""".split()


def script(sections, entry="reset"):
    return (
        "MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 64K"
        " RAM (w) : ORIGIN = 0x20000000, LENGTH = 64K }\n"
        f"ENTRY({entry})\nSECTIONS {{ {sections} /DISCARD/ : {{ *(.ARM.exidx*) }} }}\n"
    )


class Project:
    """Links its sources in their order, and `spare.c`, unless `inputs` says otherwise."""

    def __init__(
        self, root, sources, flags="-O2", link="", inputs=None, more="", after="", gcc=False
    ):
        helpers.need("clang-22"), helpers.need("ld.lld-22"), helpers.need("make")
        self.compiler = "clang-22"
        if gcc:
            self.compiler = "arm-none-eabi-gcc" if "link.ld" in sources else "gcc"
            helpers.need(self.compiler)
        self.root, self.binary, self.plan = root, root / "app", root / "plan"
        sources = {**sources, "spare.c": SPARE}
        if "link.ld" in sources:
            flags, link = f"{CORTEX_M} {flags}", f"-nostdlib -fuse-ld=lld -T link.ld {link}"
        if gcc:
            flags, link = (re.sub(r"--target=\S+|-fuse-ld=lld", "", each) for each in (flags, link))
        for name, text in sources.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(PORT + text if name.endswith(".c") else text)
        made = (re.sub(r"\.(c|cc|S)$", ".o", name) for name in sources)
        inputs = inputs or " ".join(name for name in made if name.endswith(".o"))
        fields = {"flags": flags, "link": link, "inputs": inputs, "more": more, "after": after}
        (root / "Makefile").write_text(_MAKEFILE.format(compiler=self.compiler, **fields))

    def make(self, plan=None, *arguments):
        launcher = [f"CC={helpers.LAUNCHER} {self.compiler}"] if plan else []
        env = {"COMPILER_OPT_PLAN": plan or "", "COMPILER_OPT_STRICT": 1}
        return helpers.run(["make", "-sB", *launcher, *arguments], cwd=self.root, env=env)

    def output(self):
        """What the program prints, and its status if that is not 0."""
        is_firmware = (self.root / "link.ld").exists()
        emulator = [helpers.need(_QEMU[0]), *_QEMU[1:]] if is_firmware else []
        done = subprocess.run(
            [*emulator, self.binary], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        return done.stdout.decode() + (f"status {done.returncode}" if done.returncode else "")

    def size(self):
        return objects.text_size(str(self.binary)) + objects.data_size(str(self.binary))

    def address(self, name):
        """None if the binary lacks it."""
        return min(
            (at for at, _ in objects.symbol_table(str(self.binary)).symbols.get(name, ())),
            default=None,
        )

    def disassembly(self, *flags):
        return helpers.run([helpers.need("llvm-objdump-22"), "-d", *flags, self.binary]).stdout

    def shrink(self, *arguments, ok=True, **flags):
        flags = {"test_command": "true", "time_budget": "1m", "num_workers": 1, **flags}
        flags.setdefault("allow", None if any("--allow" in each for each in arguments) else "lto")
        flags = {"build_command": "make -sB", "binary": "app", "output_path": "plan", **flags}
        flags.setdefault("gin", helpers.QUICK_SHRINK)
        flags = {name: value for name, value in flags.items() if value is not None}
        return helpers.tool("shrink", *arguments, ok=ok, cwd=self.root, **flags)

    def trials(self):
        rows = helpers.read_json(self.plan / "result.json")["flags"]
        return {" ".join(row["names"]): row for row in rows}


class Trial:
    """One set of flags on a project, which is left built as shipped."""

    def __init__(self, project, scratch, flags, keep=(), limits=None):
        command, self.flags, self.made = f"make -sB -C '{project.root}'", flags.split(), set()
        if project.compiler.endswith("gcc"):  # It keeps its linker.
            self.flags = [name for name in self.flags if name != "lld"]
        user = user_build.UserBuild(command, None, [str(project.binary)], math.inf)
        self.builds = trial_builds.TrialBuilds(user, str(scratch), limits or Guards(), keep)
        self.builds.measure_shipped()
        self.reach = build_parts.BuildParts(self.builds, ())
        self.made |= repairs.Repairer(self.reach, self.flags, ()).foreseen(self.made).keys()

    def build(self):
        """With the repairs so far. Returns the violations."""
        self.plan = self.builds.plan_of(self.flags, self.reach.scope(self.made))
        built = self.builds.with_flags(self.flags, self.plan)
        return self.builds.violations(built, plan_facts.of(self.flags, self.made, ()))

    def repair(self, violations, pace=repairs.Pace.CAREFUL):
        """Until none is left. Returns what was done, in words."""
        repairer, done = repairs.Repairer(self.reach, self.flags, ()), []
        while violations:
            chosen, hopeless = repairer.choose(violations, self.made, pace)
            assert not hopeless
            self.made |= chosen.keys()
            done += [row.repair for row in repairer.describe(chosen)]
            violations = self.build()
        return done
