"""Finds compilers and LLVM tools, and remembers what was learned about each."""

from __future__ import annotations

import collections
import json
import os
import re
import zlib

from compiler_opt import errors
from compiler_opt.base import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

INSTALL_ADVICE = 'Install clang 21 or newer, or run: pip install ".[toolchain]"'
# Homebrew keeps its LLVM off PATH. The search is tested only on a mock of its directories.
HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
_PROBE_VERSION = 2


class Compiler(collections.namedtuple("Compiler", "path version release")):
    """An installed compiler. `version` is the line that names it, and `release` clang's number."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def identity(self) -> str:
        """Changes when the compiler is upgraded or rebuilt."""
        status = os.stat(self.path)
        return f"{self.version} {status.st_size} {status.st_mtime_ns}"


def release_name(version: str) -> str:
    """What must be the same for two compilers to have the same options.

    Apple's numbers are not LLVM's, so they are told apart.
    """
    number = version.partition("clang version ")[2].partition(" ")[0].partition("-")[0]
    return f"Apple {number}" if version.startswith("Apple") else number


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


def which_from(name: str, directory: str) -> str | None:
    """As `which`, for a command that runs in a directory."""
    return which(os.path.join(directory, name) if "/" in name else name)


def locate(name: str, setting: str) -> str:
    """The path of a tool that the user named in `setting`."""
    path = which(os.path.expanduser(name))
    if path is None:
        raise errors.ToolchainError(
            f"{name} is not an executable, nor on PATH. Install it, or correct {setting}."
        )
    return path


def inspect(name: str) -> Compiler:
    """Describes a compiler. One that does not run has no version."""
    path = locate(name, "clang_path")
    version = remembered(path, "version", lambda: _version(path)).get("version", "")
    number = re.search(r"clang version (\d+(?:\.\d+)*)", version)
    return Compiler(path, version, tuple(map(int, number[1].split("."))) if number else ())


def _version(path: str) -> dict[str, Any]:
    from compiler_opt.llvm import process  # The launcher seldom gets here.

    try:
        banner = process.run([*driver(path), "--version"], process.Limits(30)).stdout
    except process.ToolError:
        return {}
    lines = [line.strip() for line in banner.decode(errors="replace").splitlines()] or [""]
    return {"version": next((line for line in lines if "clang version" in line), lines[0])}


def remembered(path: str, topic: str, probe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `probe` finds about a tool. Any finding is kept until the tool changes."""
    real, status = os.path.realpath(path), os.stat(path)
    key = [_PROBE_VERSION, path, real, status.st_size, status.st_mtime_ns]
    cache = files.cache_dir("compilers", f"{zlib.crc32(os.fsencode(path)):08x}-{topic}.json")
    try:
        stored = json.loads(files.read_bytes(cache))
        if stored.pop("key") == key:
            return dict(stored)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    stored = probe()
    # ccache's links stay the same while the compiler behind them changes.
    if stored and "ccache" not in os.path.basename(real):
        try:
            files.write_json(cache, {"key": key, **stored})
        except OSError:
            pass  # A read-only home only costs time.
    return dict(stored)


def companion(clang_path: str, tool: str) -> str | None:
    """One of LLVM's tools, if it was installed with a compiler."""
    directories = map(os.path.dirname, (os.path.realpath(clang_path), clang_path))
    names = [os.path.join(directory or ".", tool) for directory in directories]
    if not (compiler := inspect(clang_path)).version.startswith("Apple"):
        names[1:1] = [f"{tool}-{major}" for major in compiler.release[:1]]
    return next(filter(None, map(which, names)), None)


def bundled_clang() -> str | None:
    """The clang inside the `ziglang` wheel, if that is installed."""
    import importlib.util

    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    return which(os.path.join(os.path.dirname(spec.origin), "zig"))


def inspected() -> list[str]:
    """The paths of the compilers that have been described before, which need not be on PATH."""
    import contextlib
    import glob

    paths = []
    for cache in sorted(glob.glob(glob.escape(files.cache_dir("compilers")) + "/*-version.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            paths.append(os.fspath(json.loads(files.read_bytes(cache))["key"][1]))
    return paths


def installed(tool: str) -> list[str]:
    """Every `tool` and `tool-N` on PATH and in Homebrew, each file once."""
    import glob

    directories = os.get_exec_path()
    for prefix in filter(None, (os.environ.get("HOMEBREW_PREFIX"), *HOMEBREW_PREFIXES)):
        directories += sorted(glob.glob(os.path.join(glob.escape(prefix), "opt/llvm*/bin")))
    by_real_path: dict[str, str] = {}
    for directory in directories:
        for path in sorted(glob.glob(os.path.join(glob.escape(directory), tool + "*"))):
            if re.fullmatch(re.escape(tool) + r"(-\d+)?", os.path.basename(path)) and which(path):
                by_real_path.setdefault(os.path.realpath(path), os.path.abspath(path))
    return list(by_real_path.values())
