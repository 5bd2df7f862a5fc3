"""Finds compilers and LLVM tools, and learns by trying what a compiler can do."""

from __future__ import annotations

import collections
import json
import os
import re
import zlib

from compiler_opt import errors, files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INSTALL_ADVICE = 'Install clang 21 or newer, or run: pip install ".[toolchain]"'
# Homebrew keeps its LLVM off PATH.
HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
_PROBE_VERSION = 1


class Compiler(
    collections.namedtuple("Compiler", "path version release has_channel has_heuristic features")
):
    """A compiler and what it was seen to do.

    `version` is the line that names it, and `release` its number, or () if it is not clang.
    `has_heuristic` says that it reports its own decisions truthfully on the channel.
    """

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def identity(self) -> str:
        """Changes when the compiler is upgraded or rebuilt."""
        status = os.stat(self.path)
        return f"{self.version} {status.st_size} {status.st_mtime_ns}"

    def require_channel(self) -> None:
        if not self.has_channel:
            raise errors.ToolchainError(
                f"{self.name} cannot take inlining decisions from a policy.\n{INSTALL_ADVICE}"
            )

    def require_heuristic(self) -> None:
        self.require_channel()
        if not self.has_heuristic:
            raise errors.ToolchainError(
                f"{self.name} does not report its own inlining decisions (inlining_default is "
                f"always 0, as in clang 19 and 20), and this needs them.\n{INSTALL_ADVICE}"
            )


def driver(path: str) -> list[str]:
    """The command that starts clang's driver."""
    return [path, "clang"] if os.path.basename(path) == "zig" else [path]


def which(name: str) -> str | None:
    """Like shutil.which, whose import would cost the launcher 5 ms. Keeps symbolic links."""
    for directory in [""] if "/" in name else os.get_exec_path():
        path = os.path.join(directory, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None


def locate(name: str, setting: str) -> str:
    path = which(os.path.expanduser(name))
    if path is None:
        raise errors.ToolchainError(
            f"{name} is not an executable, nor on PATH. Install it, or correct {setting}."
        )
    return path


def inspect(name: str) -> Compiler:
    """Describes a compiler. It is probed once, and the result cached until the file changes."""
    path = locate(name, "clang_path")
    real = os.path.realpath(path)
    status = os.stat(path)
    key = [_PROBE_VERSION, path, real, status.st_size, status.st_mtime_ns]
    cache = files.cache_dir("compilers", f"{zlib.crc32(os.fsencode(path)):08x}.json")
    found: dict[str, Any]
    try:
        found = json.loads(files.read_bytes(cache))
        if found.pop("key") == key:
            return Compiler(path, **found)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    from compiler_opt.llvm import probe

    found = probe.probe(driver(path))
    # ccache's links stay the same while the compiler behind them changes.
    if found["version"] and "ccache" not in os.path.basename(real):
        try:
            files.write_json(cache, {"key": key, **found})
        except OSError:
            pass  # A read-only home only costs time.
    return Compiler(path, **found)


def bundled_clang() -> str | None:
    """The clang inside the `ziglang` wheel, if that is installed."""
    import importlib.util

    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    return which(os.path.join(os.path.dirname(spec.origin), "zig"))


def installed(tool: str) -> list[str]:
    """Every `tool` and `tool-N` on PATH and in Homebrew, each file once."""
    import glob

    directories = os.get_exec_path()
    for prefix in filter(None, (os.environ.get("HOMEBREW_PREFIX"), *HOMEBREW_PREFIXES)):
        directories += sorted(glob.glob(os.path.join(glob.escape(prefix), "opt/llvm*/bin")))
    found: dict[str, str] = {}
    for directory in directories:
        for path in sorted(glob.glob(os.path.join(glob.escape(directory), tool + "*"))):
            if re.fullmatch(re.escape(tool) + r"(-\d+)?", os.path.basename(path)) and which(path):
                found.setdefault(os.path.realpath(path), os.path.abspath(path))
    return list(found.values())


def find_compiler(chosen: str | None = None, extracted_with: str | None = None) -> Compiler:
    """The chosen compiler, else the corpus's, else the newest installed, else the bundled one."""
    if chosen:
        return inspect(chosen)
    if extracted_with and which(extracted_with):
        return inspect(extracted_with)
    clangs = [compiler for compiler in map(inspect, installed("clang")) if compiler.release]
    if not any(compiler.has_heuristic for compiler in clangs) and (bundled := bundled_clang()):
        return inspect(bundled)
    if not clangs:
        raise errors.ToolchainError(f"no clang was found.\n{INSTALL_ADVICE}")
    return max(clangs, key=lambda found: (found.has_heuristic, found.has_channel, found.release))
