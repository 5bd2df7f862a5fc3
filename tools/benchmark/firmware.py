"""A firmware of Debian's Mbed TLS, lwIP, LZ4 and picolibc, which QEMU runs."""

from __future__ import annotations

import json
import pathlib
import shlex
import tempfile
from typing import NamedTuple

from compiler_opt.llvm.objects import elf_file
from tools.benchmark import packages, projects

_SOURCES = pathlib.Path(__file__).with_name("firmware_sources")
_LIBRARIES = ("mbedtls", "lwip", "lz4")
# With -icount, time is a count of instructions, so the firmware's timer gives the same each run.
_QEMU_FLAGS = """-nodefaults -display none -icount shift=0,sleep=off -chardev stdio,id=out
    -semihosting-config enable=on,target=native,chardev=out -kernel""".split()
# The one memory of the board that QEMU can keep in a file.
_FILE_RAM, _FILE_RAM_BYTES, _PAINT = 0x21000000, 16 << 20, b"\xa5"
_COUNT = "instructions "


class Board(NamedTuple):
    """`triple` and `multilib` find its libraries in Debian's packages."""

    name: str
    triple: str
    multilib: str
    qemu: str
    options: str = ""  # For CMake.

    @property
    def prebuilt(self) -> dict[str, tuple[str, str]]:
        """For each of CMakeLists.txt's variables, a package and the part of it that is needed."""
        libc, gcc = f"picolibc-{self.triple}", f"gcc-{self.triple}"
        return {
            "LIBC_HEADERS": (libc, "usr/lib/picolibc/*/include"),
            "LIBC": (libc, f"usr/lib/picolibc/*/lib/{self.multilib}/libc.a"),
            "LIBGCC": (gcc, f"usr/lib/gcc/*/*/{self.multilib}/libgcc.a"),
        }


CORTEX_M4 = Board(
    "firmware", "arm-none-eabi", "thumb/v7e-m/nofp", "qemu-system-arm -machine mps2-an386"
)
RV32 = Board(
    "firmware-rv32",
    "riscv64-unknown-elf",
    "rv32imac/ilp32",
    "qemu-system-riscv32 -machine virt -bios none",
    "-DRV32=ON",
)


class Firmware(projects.Checkout):
    """Used as any other checkout is. `source` holds the prebuilt libraries."""

    def __init__(self, work: pathlib.Path, board: Board = CORTEX_M4) -> None:
        self._prebuilt = board.prebuilt
        self._qemu = ["timeout", "120", *board.qemu.split(), *_QEMU_FLAGS]
        places = {name.upper(): work / name / "source" for name in _LIBRARIES}
        for key, (_, pattern) in self._prebuilt.items():
            places[key] = work / board.name / "source" / pattern.rpartition("/")[2]
        options = shlex.join(f"-D{key}={path}" for key, path in places.items())
        options = f"{options} {board.options}"
        project = packages.Project(board.name, options, "", ["firmware"], "C", str(_SOURCES))
        super().__init__(project, work)

    def fetch(self) -> None:
        for name in _LIBRARIES:
            projects.fetch(name, self._work)
        if self.source.exists():
            return
        self.source.parent.mkdir(parents=True, exist_ok=True)
        # Unpacked and not installed, since only 15 MB of their 800 are needed.
        with tempfile.TemporaryDirectory(dir=self.source.parent) as scratch:
            root = pathlib.Path(scratch)
            for package in dict.fromkeys(package for package, _ in self._prebuilt.values()):
                projects.run(["apt-get", "download", package], root)
                projects.run(["dpkg-deb", "-x", next(root.glob(f"{package}_*.deb")), root])
            (root / "kept").mkdir()
            for _, pattern in self._prebuilt.values():
                found = next(root.glob(pattern))
                found.rename(root / "kept" / found.name)
            (root / "kept").rename(self.source)

    def _extract_flags(self) -> list[str]:
        return [f"--build_command={self.build_command(self.baseline)}"]

    @property
    def version(self) -> str:
        libraries = (projects.Checkout(packages.Project(name), self._work) for name in _LIBRARIES)
        return ", ".join(f"{library.name} {library.version}" for library in libraries)

    def test_command(self, build: pathlib.Path) -> str:
        """A shell command that fails unless the firmware passes its own checks."""
        return shlex.join([*self._qemu, *map(str, self.programs(build))]) + " </dev/null"

    def _output(self, build: pathlib.Path) -> list[str]:
        return projects.run([*self._qemu, *self.programs(build)]).splitlines()

    def behaviour(self, build: pathlib.Path) -> str:
        return "\n".join(line for line in self._output(build) if not line.startswith(_COUNT))

    def workloads(self, build: pathlib.Path) -> dict[str, int]:
        """The instructions that each part of a run takes, to the nearest 40."""
        counts = (line.split()[1:] for line in self._output(build) if line.startswith(_COUNT))
        return {name: int(count) for name, count in counts}

    def instructions(self, build: pathlib.Path) -> int:
        return sum(self.workloads(build).values())

    def painted_stack(self, build: pathlib.Path) -> int:
        """The stack that a run on Cortex-M4 overwrites, in a copy whose stack is a painted file."""
        (program,) = self.programs(build)
        image, top = program.read_bytes(), _FILE_RAM + _FILE_RAM_BYTES // 2
        vectors = elf_file.ElfFile(image)
        at = next(h.offset for h in vectors.headers if vectors.name(h) == ".text")
        with tempfile.TemporaryDirectory() as scratch:
            copy, memory = pathlib.Path(scratch, "firmware"), pathlib.Path(scratch, "memory")
            copy.write_bytes(image[:at] + top.to_bytes(4, "little") + image[at + 4 :])
            memory.write_bytes(_PAINT * _FILE_RAM_BYTES)
            backend = (
                f"memory-backend-file,id=ram,size={_FILE_RAM_BYTES},mem-path={memory},share=on"
            )
            projects.run([*self._qemu, copy, "-object", backend, "-machine", "memory-backend=ram"])
            return len(memory.read_bytes()[: top - _FILE_RAM].lstrip(_PAINT))

    def largest_frame(self, build: pathlib.Path) -> int:
        """In bytes, of the linked functions other than the prebuilt libraries'."""
        reader = [f"llvm-readobj-{projects.RELEASE}", "--stack-sizes", "--elf-output-style=JSON"]
        (report,) = json.loads(projects.run([*reader, *self.programs(build)]))
        return max(int(frame["Entry"]["Size"]) for frame in report["StackSizes"])
