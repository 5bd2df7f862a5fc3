"""Fetches Debian source packages and builds them for size, with their own build systems."""

from __future__ import annotations

import copy
import glob
import os
import pathlib
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import TypeVar

from compiler_opt.builds.extract import inventory, loaders
from compiler_opt.data.snapshot import records
from compiler_opt.llvm import objects
from tools.benchmark.packages import WHOLE_LIBRARY, Project

RELEASE = 22
CC, CXX, LLVM_SIZE = (f"{tool}-{RELEASE}" for tool in ("clang", "clang++", "llvm-size"))
COMPILE_FLAGS = "-Oz -ffunction-sections -fdata-sections -w"
LINK_FLAGS = "-fuse-ld=lld -Wl,--gc-sections -Wl,--icf=safe"
LAUNCHER = os.path.join(os.path.dirname(sys.executable), "compiler-opt-cc")
# They need Debian's libstdc++-12-dev-armhf-cross and libstdc++-12-dev-riscv64-cross.
THUMB, RISC_V = "--target=arm-linux-gnueabihf -mthumb", "--target=riscv64-linux-gnu"
AARCH64 = "--target=aarch64-linux-gnu"  # It needs g++-aarch64-linux-gnu.
_EMULATORS = {
    THUMB: ("qemu-arm", "-L", "/usr/arm-linux-gnueabihf"),
    AARCH64: ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
}
WORKERS = len(os.sched_getaffinity(0))
_Checkout = TypeVar("_Checkout", bound="Checkout")


def run(
    command: Sequence[object],
    cwd: pathlib.Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
) -> str:
    """Returns a command's stdout, or exits with all that it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        sys.exit(f"failed: {shlex.join(words)}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def instructions(command: Sequence[object], stdin: str = "") -> int:
    """What a program of this machine runs, as Valgrind counts them."""
    counter = ["valgrind", "-q", "--tool=cachegrind", "--cache-sim=no"]
    with tempfile.NamedTemporaryFile("r") as counts:
        run([*counter, f"--cachegrind-out-file={counts.name}", *command], stdin=stdin)
        return int(counts.read().rpartition("summary:")[2].split()[0])


def tool(name: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"compiler_opt.tools.{name}", *arguments]


def _apt_options(work: pathlib.Path) -> list[str]:
    """Points apt at a private deb-src twin of the machine's Debian sources."""
    root = work / "apt"
    places = {"Etc::sourceparts": "parts", "State::lists": "lists", "Cache": "cache"}
    options = [f"-oDir::{key}={root / name}" for key, name in places.items()]
    options.append("-oDir::Etc::sourcelist=/dev/null")
    if not glob.glob(f"{glob.escape(str(root))}/lists/*Sources*"):
        for name in ("parts", "lists/partial", "cache"):
            (root / name).mkdir(parents=True, exist_ok=True)
        etc = pathlib.Path("/etc/apt")
        for path in [*etc.glob("sources.list"), *etc.glob("sources.list.d/*")]:
            if "debian" in (text := path.read_text()):
                text = re.sub(r"^(Types: )?deb(?=\s)", r"\1deb-src", text, flags=re.M)
                (root / "parts" / path.name).write_text(text)
        run(["apt-get", *options, "update"])
    return options


def fetch(package: str, work: pathlib.Path, *, with_patches: bool = True) -> pathlib.Path:
    """Unpacks a Debian source package under `work`, once. Returns its directory."""
    root = work / package
    if not (root / "source").exists():
        root.mkdir(parents=True, exist_ok=True)
        run(["apt-get", *_apt_options(work), "source", "--download-only", package], root)
        patches = [] if with_patches else ["--skip-patches"]
        run(["dpkg-source", *patches, "-x", next(root.glob("*.dsc")), root / "source"])
    return root / "source"


class Checkout:
    """One project's source, build and corpus under the benchmark's directory."""

    def __init__(self, project: Project, work: pathlib.Path) -> None:
        self.project, self.name, self._work = project, project.package, work
        self.root = work / project.package
        self.source, self.corpus = self.root / "source", self.root / "corpus"
        self.baseline = self.root / "build"
        self._plain = self  # A variant's has no flags.
        self.flags = ""  # For every compile and link.
        # With none of our flags: CMake's MinSizeRel, or -Os for a Makefile.
        self.is_advised = False

    def variant(self: _Checkout, flags: str) -> _Checkout:
        """The same source with more flags, such as -flto, and a root of its own below this one."""
        other = copy.copy(self)
        other.flags = f"{self.flags} {flags}".strip()
        other.root = self.root / "-".join(re.findall(r"\w+", flags))
        other.baseline, other.corpus = other.root / "build", other.root / "corpus"
        return other

    def prepare(self: _Checkout) -> _Checkout:
        self.fetch()
        if not (self.corpus / "corpus_description.json").exists():
            self.configure(self.baseline)
            binaries = [f"--binary={path}" for path in self.programs(self.baseline)]
            run(tool("extract", *self._extract_flags(), f"--output_dir={self.corpus}", *binaries))
        return self

    def build_baseline(self) -> None:
        """As `prepare`, where no corpus is needed."""
        self.fetch()
        if not all(program.exists() for program in self.programs(self.baseline)):
            self.configure(self.baseline)
            self.build(self.baseline, record=True)

    def fetch(self) -> None:
        """Downloads the source, once."""
        # Debian's patches replace Lua's makefile with one that needs libtool.
        fetch(self.name, self._work, with_patches=self.name != "lua5.4")
        if level := self.project.own_level:
            lists = self.source / "CMakeLists.txt"
            if level in (text := lists.read_text()):
                lists.write_text(text.replace(level, "-Oz"))

    def _extract_flags(self) -> list[str]:
        """Has extract run a build with LTO. Any other is built here, and read afterwards."""
        if "-flto" in self.flags:
            return [f"--build_command={self.build_command(self.baseline)}"]
        self.build(self.baseline, record=True)
        # Leaves out targets that were configured but not built.
        built = "|".join(
            re.escape(os.path.relpath(path, self.baseline)) + "$" for path in self._objects()
        )
        return [f"--input={self.baseline}", f"--module_filter={built}"]

    @property
    def version(self) -> str:
        return next(self.source.parent.glob("*.dsc")).stem.partition("_")[2]

    def configure(
        self,
        build: pathlib.Path,
        *,
        launcher: bool = False,
        plan: pathlib.Path | None = None,
    ) -> None:
        """Starts a build afresh. `plan` goes in through plan.cmake."""
        front = [LAUNCHER] if launcher else []
        shutil.rmtree(build, ignore_errors=True)
        flags = "-w" if self.is_advised else f"{COMPILE_FLAGS} {self.flags}"
        link_flags = "" if self.is_advised else LINK_FLAGS
        if self.name == "lua5.4":
            # An LTO link needs the compile flags, which CMake would give it unasked.
            link_flags = f"{flags} {link_flags}" if self.flags else link_flags
            flags += " -Os" if self.is_advised else ""
            shutil.copytree(self.source / "src", build)
            compiler = " ".join([*front, CC])
            (build / "make-arguments").write_text(
                f"CC={compiler} -std=gnu99\nCFLAGS={flags} -DLUA_COMPAT_5_3 -DLUA_USE_LINUX\n"
                f"CMCFLAGS=\nMYLDFLAGS={link_flags}\nSYSLIBS=-ldl"
            )
            return
        settings = {
            "CMAKE_BUILD_TYPE": "MinSizeRel" if self.is_advised else "None",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "CMAKE_EXE_LINKER_FLAGS": link_flags,
            "CMAKE_POLICY_DEFAULT_CMP0056": "NEW",  # So that its own trial links use lld too.
            "BUILD_SHARED_LIBS": "OFF",
            "BUILD_TESTING": "OFF",
            # Or jsoncpp would put ccache in the launcher's place.
            "CCACHE_EXECUTABLE": "",
        }
        for language, compiler in (("C", CC), ("CXX", CXX)):
            settings[f"CMAKE_{language}_COMPILER"] = compiler
            settings[f"CMAKE_{language}_FLAGS"] = f"{flags} -DNDEBUG"
            settings[f"CMAKE_{language}_COMPILER_LAUNCHER"] = ";".join(front)
            settings[f"CMAKE_{language}_LINKER_LAUNCHER"] = ";".join(front)
        if plan:
            settings["CMAKE_PROJECT_INCLUDE"] = str(plan / "plan.cmake")
        defines = [f"-D{key}={value}" for key, value in settings.items()]
        source = self.source / self.project.cmake_dir
        run(
            [
                "cmake",
                "-GNinja",
                "-S",
                source,
                "-B",
                build,
                *defines,
                *shlex.split(self.project.options),
            ]
        )
        self._require_as_asked(build, launcher=launcher)

    def _require_as_asked(self, build: pathlib.Path, *, launcher: bool) -> None:
        """A CMakeLists.txt can set its own launcher or level, and another build be measured."""
        commands = run(["ninja", "-t", "commands", *self.project.targets.split()], build)
        for command in commands.splitlines():
            if not re.search(r"/clang(\+\+)?-\d+ ", command):
                continue
            if launcher and LAUNCHER not in command:
                sys.exit(f"{self.name} would not be steered: no launcher runs {command}")
            level, last = (re.findall(r" (-O\w*)", t)[-1:] for t in (f" -Oz {self.flags}", command))
            if not self.is_advised and last != level:
                sys.exit(f"{self.name} would not be built with {level[0]}: {command}")

    def _build_words(self, build: pathlib.Path) -> list[str]:
        if self.name == "lua5.4":
            arguments = (build / "make-arguments").read_text().split("\n")
            return ["make", f"-j{WORKERS}", "lua", *arguments]
        return ["ninja", f"-j{WORKERS}", *self.project.targets.split()]

    def build_command(self, build: pathlib.Path) -> str:
        """A shell command that builds a configured directory's programs from clean."""
        words = self._build_words(build)
        steps = [["cd", str(build)], [words[0], "clean"], words, *self._library_link(build)]
        return " && ".join(map(shlex.join, steps))

    def build(
        self, build: pathlib.Path, env: Mapping[str, str] | None = None, *, record: bool = False
    ) -> None:
        bear = ["bear", "--"] if record and self.name == "lua5.4" else []
        run([*bear, *self._build_words(build)], build, env)
        for words in self._library_link(build):
            run([LAUNCHER, *words], build, env)

    def _library_link(self, build: pathlib.Path) -> list[list[str]]:
        """For a library, a command that links it as if a program called its whole API."""
        if WHOLE_LIBRARY not in self.project.programs:
            return []
        native = self._plain.prepare() if "-flto" in self.flags else self
        paths = native._objects()
        roots = {
            f"--undefined={name}\n"
            for path in paths
            for name, piece in objects.pieces(path).items()
            if piece.linkage == "strong"
        }
        (build / "roots.rsp").write_text("".join(sorted(roots)))
        flags = f"{COMPILE_FLAGS} {self.flags} {LINK_FLAGS}".split()
        lenient = "-Wl,--unresolved-symbols=ignore-all,--allow-multiple-definition,@roots.rsp"
        inputs = [os.path.relpath(path, native.baseline) for path in paths]
        return [[CXX, *flags, lenient, *inputs, "-o", WHOLE_LIBRARY]]

    def _objects(self) -> list[str]:
        options = inventory.Options(str(self.corpus), num_workers=WORKERS)
        loaders.load(str(self.baseline), options, found := inventory.Inventory())
        return sorted({c.output for c in found.candidates if c.output and os.path.exists(c.output)})

    def programs(self, build: pathlib.Path) -> list[pathlib.Path]:
        return [build / program for program in self.project.programs]

    def runnable(self, build: pathlib.Path) -> list[pathlib.Path]:
        return [build / self.project.loader] if self.project.loader else self.programs(build)

    @property
    def emulator(self) -> Sequence[str]:
        return next((words for flags, words in _EMULATORS.items() if flags in self.flags), ())

    def linked_size(self, build: pathlib.Path) -> int:
        return sum(objects.text_size(str(path), LLVM_SIZE) for path in self.programs(build))

    def flashed_size(self, build: pathlib.Path) -> int:
        """Text and data."""
        rows = run([LLVM_SIZE, *self.programs(build)]).splitlines()[1:]
        return sum(int(size) for row in rows for size in row.split()[:2])

    def instructions(self, build: pathlib.Path) -> int:
        """Those that Lua runs for its script."""
        return instructions([*self.programs(build), "-"], _LUA_SCRIPT)

    def require_same_behaviour(self, build: pathlib.Path) -> None:
        if self.behaviour(build) != self.behaviour(self.baseline):
            sys.exit(f"{build} does not behave as the plain build does.")

    def behaviour(self, build: pathlib.Path) -> str:
        """Runs a benchmark project's programs. Each must succeed; returns what they print."""
        programs: list[object] = [*self.emulator, *self.runnable(build)]
        if self.project.check:
            return run(
                ["bash", "-eo", "pipefail", "-c", self.project.check, "-", *programs], self.source
            )
        if self.name == "googletest":
            return "".join(run([program, "--gtest_print_time=0"]) for program in programs)
        if self.name == "tinyxml2":
            (self.source / "resources/out").mkdir(exist_ok=True)
            return run(programs, self.source).splitlines()[-1]
        if self.name == "yaml-cpp":
            return run(
                programs, stdin="a: &x [1, {b: 'c'}]\nd: *x\ne: |\n  text\n? [f]\n: !!str 2\n"
            )
        if self.name == "leveldb":
            batch = struct.pack("<QI", 7, 2) + b"\x01\x03key\x05value\x00\x03old"
            checksum = records.masked_crc(b"\x01" + batch)
            log = self.root / "000001.log"
            log.write_bytes(checksum + struct.pack("<HB", len(batch), 1) + batch)
            return run([*programs, "dump", log])
        return run([*programs, "-"], stdin=_LUA_SCRIPT)


_LUA_SCRIPT = """
local t = {}
for i = 1, 20000 do t[i] = ("%05d"):format(i * 7919 % 10007) end
table.sort(t)
local next_square = coroutine.wrap(function() for i = 1, 9 do coroutine.yield(i * i) end end)
collectgarbage()
print(#table.concat(t):gsub("0+", "x"), next_square(), next_square(), pcall(error, "e"))
print(load(string.dump(function(x) return x // 3, math.floor(x ^ 0.5), utf8.char(x) end))(955))
"""
