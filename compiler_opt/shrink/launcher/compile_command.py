"""The command that the launcher was given, and how it speaks about it."""

from __future__ import annotations

import os
import re
import sys
import zlib

from compiler_opt.base import files
from compiler_opt.llvm import command_line, toolchain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from compiler_opt.llvm import driver

# Paths that give away a configure probe.
_PROBES = ("/conftest.", "/CMakeTmp/", "/CMakeScratch/", "/CompilerId", "/meson-private/")
_LANGUAGES = ("c", "c++", "cpp-output", "c++-cpp-output", "objective-c", "objective-c++")


class CompileCommand:
    """A compiler, what wraps it, and its arguments. Raises CorpusError for endless @files."""

    def __init__(self, words: list[str], is_strict: bool) -> None:
        self.words, self._is_strict = words, is_strict
        self.settings, rest = command_line.strip_wrappers(words)
        # A wrapper that we have never heard of has the compiler among its first arguments.
        at = 0
        for position, word in enumerate(rest[:4]):
            name = os.path.basename(word)
            if (name == "zig" or "clang" in name) and toolchain.which(word):
                at = position
                break
        self.tool = rest[at] if rest else ""
        at += 1 + (os.path.basename(self.tool) == "zig")
        # Without caches, which cannot see a policy's answers.
        self.start = ["env", *self.settings, *rest[:at]] if self.settings else rest[:at]
        self.arguments = rest[at:]
        self.expanded = command_line.expand_response_files(self.arguments, "")
        self.source = self.output = ""  # These three are known once there is a job.
        self.is_lto = False
        self._job: driver.Job | None | bool = False

    def with_flags(self, flags: list[str]) -> CompileCommand:
        """Reads the command again, with its response files."""
        return CompileCommand(self.words_with(flags), self._is_strict) if flags else self

    @property
    def named_output(self) -> str:
        """What it makes, as far as its words say. The default is a link's."""
        outputs = [
            word
            if previous in ("-o", "--output")
            else word.removeprefix("-o").removeprefix("--output=")
            for previous, word in zip(["", *self.expanded], self.expanded, strict=False)
            if previous in ("-o", "--output") or word.startswith(("-o", "--output="))
        ]
        return outputs[-1] if outputs else "a.out"

    @property
    def is_lld(self) -> bool:
        """Whether it runs lld itself, under any of its names."""
        path = toolchain.which(self.tool) or ""
        names = (os.path.basename(each) for each in (path, os.path.realpath(path)))
        return any("lld" in name for name in names) or "ld.lld" in (
            *self.start[-1:],
            *self.arguments[:1],
        )

    @property
    def can_be_marked(self) -> bool:
        """Not if that would take the place of the user's own record of the command."""
        return not any(
            w in ("-frecord-command-line", "-frecord-gcc-switches") for w in self.expanded
        )

    @property
    def asks_for_cfi(self) -> bool:
        return any(word.startswith("-fsanitize=") and "cfi" in word for word in self.expanded)

    def words_with(self, flags: list[str]) -> list[str]:
        """Last, so that they win, unless a `--` would make files of them."""
        at = len(self.words)
        if "--" in self.expanded:
            at -= len(self.arguments)
            at += self.arguments.index("--") if "--" in self.arguments else 0
        return [*self.words[:at], *flags, *self.words[at:]]

    def compiler(self) -> toolchain.Compiler | None:
        """None unless it is clang."""
        inspected = toolchain.which(self.tool) and toolchain.inspect(self.tool)
        return inspected if inspected and inspected.release else None

    def has_inputs(self) -> bool:
        """Whether it makes something of files: not a question, a configure probe or a pipe."""
        words, here = self.expanded, os.getcwd() + "/"
        paths = [word for word in words if word[:1] != "-"]
        return (
            any(map(os.path.isfile, paths))
            and not any(mark in here + path for path in paths for mark in _PROBES)
            and not any(map(_is_stream, words))
            and "-" not in words
        )

    def job(self) -> driver.Job | None:
        """The compile, if the driver says that the command optimises one source into one object."""
        if self._job is False:
            self._job = self._ask_driver()
        return self._job or None  # type: ignore[return-value]

    def _ask_driver(self) -> driver.Job | None:
        # A pipe can be read only once, and the driver would read an @file that is one.
        if self.compiler() is None or any(map(_is_stream, self.expanded)):
            return None
        from compiler_opt.llvm import cc1, driver, process

        try:
            jobs = driver.jobs(self.start, self.arguments)
        except process.ToolError:
            return None  # The compiler will say why.
        if len(jobs) != 1 or not (job := jobs[0]).is_cc1 or job.language not in _LANGUAGES:
            return None
        is_lto = any(option.startswith("-flto") for option in job.options)
        if not ("-emit-obj" in job.options or is_lto) or cc1.level(job.options) == "-O0":
            return None
        directory = cc1.value_of(job.options, "-working-directory") or ""
        source, output = (
            os.path.abspath(os.path.join(directory, p or "-")) for p in (job.input, job.output)
        )
        if "-" in (job.input, job.output) or any(mark in source + output for mark in _PROBES):
            return None
        self.source, self.output = source, output
        self.is_lto = is_lto
        return job

    def remove_output(self) -> None:
        """Or make would take the object for a finished one."""
        if os.path.isfile(self.output):
            os.unlink(self.output)

    def warn(self, problem: object, remedy: str = "Compiling as usual.") -> None:
        """Says in one line why something is not applied. Under COMPILER_OPT_STRICT, exits."""
        where = f"{os.path.relpath(self.source)}: " if self.source else ""
        text = where + " ".join(str(problem).split())
        if self._is_strict:
            self.remove_output()
            say(f"error: {text} (COMPILER_OPT_STRICT is set)")
            sys.exit(1)
        say(f"warning: {text} {remedy}")


def _is_stream(word: str) -> bool:
    return any(mark in word for mark in ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")) or (
        os.path.exists(path := word.removeprefix("@"))
        and not (os.path.isfile(path) or os.path.isdir(path) or path == os.devnull)
    )


def say(text: str) -> None:
    """Prints a line of the launcher's own."""
    write_stderr(f"compiler-opt-cc: {text}\n".encode(errors="backslashreplace"))


def note_once(text: str, key: tuple[str, ...]) -> None:
    """Says what holds for every file of a build, for only the first."""
    marker = files.cache_dir("notices", f"{zlib.crc32(ascii(key).encode()):08x}")
    try:
        os.makedirs(os.path.dirname(marker), exist_ok=True)
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except FileExistsError:
        return
    except OSError:
        pass  # With nowhere to remember it, it is said each time.
    say(f"note: {text}")


def write_stderr(data: bytes) -> None:
    """Writes to stderr, if there is one."""
    try:
        while data:
            data = data[os.write(2, data) :]
    except OSError:
        pass


def filter_stderr(noise: bytes) -> None:
    """Passes stderr through a child, which drops the lines that match a pattern.

    No flag silences what a compiler says of rules. The child ends when that stderr closes.
    """
    try:
        os.fstat(2)
    except OSError:
        return
    source, sink = os.pipe()
    if os.fork():
        os.dup2(sink, 2)
        os.close(source)
        os.close(sink)
        return
    try:
        os.close(sink)
        with open(source, "rb") as lines:
            for line in lines:
                if not re.fullmatch(noise, line):
                    write_stderr(line)
    finally:
        os._exit(0)


def colour_flags(arguments: list[str]) -> list[str]:
    """What keeps the colours that a compiler would use, when its stderr passes through a pipe."""
    is_chosen = any(
        "color-diagnostics" in word or "diagnostics-color" in word for word in arguments
    )
    has_colours = os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
    return ["-fdiagnostics-color"] if has_colours and os.isatty(2) and not is_chosen else []
