"""The demo's program: a few lines of ours over the libc++ sources in the `ziglang` wheel.

Run as a module, this is its build system: python -m compiler_opt.tools.demo_project DIRECTORY
"""

from __future__ import annotations

import concurrent.futures
import os
import platform
import sys
import time

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import process, toolchain

PROGRAM = "app"
UNSEEN = "^(?!.*cxa_demangle)"  # The program's modules that the policy does not learn from.
_MAIN = r"""
#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <map>
#include <new>
#include <string>
#include <vector>

// libc++abi's own need its exception support.
void std::terminate() noexcept { std::abort(); }
std::new_handler std::get_new_handler() noexcept { return nullptr; }

int main() {
  std::vector<std::string> symbols = {"_ZNSt6vectorIiSaIiEE9push_backERKi", "_Z5parsePKcm"};
  std::map<std::string, std::size_t> lengths;
  for (const std::string& symbol : symbols) {
    std::string name = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
    lengths[name] = symbol.size();
  }
  for (const auto& [name, length] : lengths) {
    std::puts((name + " " + std::to_string(length)).c_str());
  }
  std::filesystem::path path = "a/./b/../c/file.txt";
  std::puts(path.lexically_normal().lexically_relative("a/d").replace_extension("o").c_str());
}
"""
_SOURCES = {
    "libcxxabi": "cxa_demangle abort_message cxa_virtual stdlib_new_delete",
    "libcxx": "string filesystem/path verbose_abort new_helpers",
}
# What the policy learns from. It must meet a large module, so it gets the program's demangler.
_LEARNED_SOURCES = {
    "libcxx": """filesystem/operations filesystem/directory_iterator filesystem/directory_entry
        memory_resource system_error hash""",
    "libcxxabi": "cxa_demangle fallback_malloc",
}
# And uses of templates, each under the name of its header.
_EXERCISES = {
    "algorithm": "void f(long *a, long *b) { stable_sort(a, b); rotate(a, unique(a, b), b); }",
    "deque": "int f(deque<int> &d, int x) { d.push_front(x); d.pop_back(); return d[x]; }",
    "list": "void f(list<int> &a, list<int> b) { b.sort(); a.merge(b); a.unique(); a.remove(0); }",
    "memory": "auto f(weak_ptr<int> w) { auto p = w.lock(); return p ? p : make_shared<int>(1); }",
    "queue": "int f(priority_queue<int> &q, int x) { q.push(x); q.pop(); return q.top(); }",
    "set": "auto f(set<int> a, int x) { a.insert(x); a.erase(x + 1); return a; }",
    "unordered_map": "auto f(unordered_map<int, long> m, int x) { m[x]++; m.erase(0); return m; }",
}
_LIBRARY_DEFINES = {
    "libcxx": "-D_LIBCPP_BUILDING_LIBRARY",
    "libcxxabi": "-D_LIBCXXABI_BUILDING_LIBRARY",
}
_DEFINES = """
NDEBUG _GNU_SOURCE _LIBCPP_ABI_VERSION=1 _LIBCPP_ABI_NAMESPACE=__1 _LIBCPP_HAS_THREADS=0
_LIBCPP_HAS_MONOTONIC_CLOCK=1 _LIBCPP_HAS_TERMINAL=1 _LIBCPP_HAS_MUSL_LIBC=1
_LIBCPP_HAS_FILESYSTEM=1 _LIBCPP_HAS_RANDOM_DEVICE=0 _LIBCPP_HAS_LOCALIZATION=0
_LIBCPP_HAS_UNICODE=0 _LIBCPP_HAS_WIDE_CHARACTERS=0
_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE _LIBCXXABI_HAS_NO_THREADS
_LIBCPP_PSTL_BACKEND_SERIAL _LIBCPP_ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE
_LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0 _LIBCPP_DISABLE_VISIBILITY_ANNOTATIONS
""".split()
_COMPILE_FLAGS = """
-std=c++23 -Oz -w -nostdinc -fno-exceptions -fno-rtti -ffunction-sections -fdata-sections
-fvisibility=hidden
""".split()
_LINK_FLAGS = ("-Os", "-g", "-fno-sanitize=all", "-Wl,--gc-sections")
# Always for Linux, so that the program needs nothing from this machine.
_MACHINE = "aarch64" if platform.machine() in ("arm64", "aarch64") else "x86_64"
_TARGET = f"{_MACHINE}-linux-musl"


def _zig() -> str:
    if (zig := toolchain.bundled_clang()) is None:
        raise errors.ToolchainError(
            "the demo compiles the libc++ sources in the ziglang wheel. "
            'Run: pip install ".[toolchain]"'
        )
    return zig


def configure(directory: str, compiler: toolchain.Compiler) -> None:
    """Writes the program's source and its compile_commands.json."""
    files.write_atomically(main := os.path.join(directory, "main.cpp"), _MAIN.encode())
    _write_commands(directory, compiler, {**_in_library(_SOURCES), main: "-DDEMO"})


def configure_lessons(directory: str, compiler: toolchain.Compiler) -> None:
    """Writes a compile_commands.json for the sources that the policy learns from."""
    sources = _in_library(_LEARNED_SOURCES)
    for header, code in _EXERCISES.items():
        text = f"#include <{header}>\nusing namespace std;\n{code}\n"
        files.write_atomically(path := os.path.join(directory, f"{header}.cpp"), text.encode())
        sources[path] = "-DDEMO"
    _write_commands(directory, compiler, sources)


def _library() -> str:
    return os.path.join(os.path.dirname(_zig()), "lib")


def _in_library(parts: dict[str, str]) -> dict[str, str]:
    """Each source's path, with the macro that it needs."""
    return {
        os.path.join(_library(), part, "src", f"{name}.cpp"): _LIBRARY_DEFINES[part]
        for part, names in parts.items()
        for name in names.split()
    }


def _write_commands(directory: str, compiler: toolchain.Compiler, sources: dict[str, str]) -> None:
    includes = ["libcxx/include", "libcxxabi/include", "libcxx/src", "include"]
    includes += [f"libc/include/{name}" for name in (_TARGET, "generic-musl", "any-linux-any")]
    includes.append(f"libc/include/{_MACHINE.removesuffix('_64')}-linux-any")
    flags = [
        f"--target={_TARGET}",
        *_COMPILE_FLAGS,
        *(f"-isystem{os.path.join(_library(), name)}" for name in includes),
        *(f"-D{define}" for define in _DEFINES),
    ]
    entries = []
    for source, define in sources.items():
        output = os.path.basename(source) + ".o"
        arguments = [*toolchain.driver(compiler.path), *flags, define, "-c", source, "-o", output]
        entries.append({"directory": directory, "file": source, "arguments": arguments})
    files.write_json(os.path.join(directory, "compile_commands.json"), entries)


def build(directory: str) -> float:
    """Compiles everything through the launcher, and links. Returns the compiles' seconds."""
    started = time.monotonic()
    entries = files.read_json(os.path.join(directory, "compile_commands.json"), errors.Error)
    launcher = [sys.executable, "-m", "compiler_opt.tools.cc"]
    commands = [[*launcher, *entry["arguments"]] for entry in entries]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for done in pool.map(lambda command: process.run(command, cwd=directory), commands):
            sys.stderr.buffer.write(done.stderr)
    seconds = time.monotonic() - started
    # Zig builds musl on first use, and keeps it in its cache.
    caches = [f"ZIG_{kind}_CACHE_DIR={files.cache_dir('zig')}" for kind in ("GLOBAL", "LOCAL")]
    link = ["env", *caches, _zig(), "cc", "-target", _TARGET, *_LINK_FLAGS]
    process.run([*link, *(command[-1] for command in commands), "-o", PROGRAM], cwd=directory)
    return seconds


if __name__ == "__main__":
    build(sys.argv[1])
