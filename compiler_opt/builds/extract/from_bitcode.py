"""Loads bitcode files: bare ones, and those that a ThinLTO link leaves."""

from __future__ import annotations

import functools
import os
import shutil

from compiler_opt import errors
from compiler_opt.builds.extract.inventory import Candidate, Command, Inventory, Skipped
from compiler_opt.data import carried, corpus
from compiler_opt.llvm import driver, input_files, toolchain

IMPORTED = ".3.import.bc"
_INDEX = ".thinlto.bc"


def load(paths: list[str], root: str, clang: str | None, inventory: Inventory) -> None:
    """Each NAME.bc is a module. If every one has a NAME.thinlto.bc, that is its index."""
    bitcode = [path for path in paths if path.endswith(".bc") and not path.endswith(_INDEX)]
    indexes = {path: path.removesuffix(".bc") + _INDEX for path in bitcode}
    inventory.has_thinlto = bool(bitcode) and all(map(os.path.isfile, indexes.values()))
    for path in bitcode:
        index = indexes[path] if inventory.has_thinlto else None
        write = functools.partial(_copy, path, index, clang)
        inventory.candidates.append(Candidate(os.path.relpath(path, root)[: -len(".bc")], write))


def load_thinlto_link(paths: list[str], root: str, clang: str | None, inventory: Inventory) -> None:
    """Each file that lld saved after importing functions is a module."""
    inventory.has_thinlto, inventory.lto = True, "thin"
    for path in paths:
        stem = path.removesuffix(IMPORTED)
        if os.path.isfile(stem + _INDEX):
            write = functools.partial(_copy, path, stem + _INDEX, clang)
            inventory.candidates.append(Candidate(os.path.relpath(stem, root), write, None, stem))
        else:
            reason = "it has no index; link with -Wl,--thinlto-emit-index-files"
            inventory.skipped.append(Skipped(path, reason))


def _copy(path: str, index: str | None, clang: str | None, stem: str) -> Command:
    if not input_files.is_bitcode(path):
        raise errors.CorpusError("it is not LLVM bitcode")
    shutil.copyfile(path, stem + ".bc")
    if index:
        shutil.copyfile(index, stem + _INDEX)
    directory = os.path.dirname(path)
    if os.path.isfile(command := path.removesuffix(".bc") + ".cmd"):
        arguments = corpus.read_command(command)
        place = carried.find(arguments, command)
        return Command(clang, arguments, place[1] if place else directory)
    if clang is None:
        raise errors.ToolchainError(
            f"it has no .cmd, and no clang was found. {toolchain.INSTALL_ADVICE}"
        )
    # Left to itself, clang would compile the module for the host.
    target = driver.target_of_bitcode(clang, path)
    if target is None:
        raise errors.CorpusError(f"it names no target; put its -cc1 arguments in {command}")
    flags = [f"--target={target}", "-Oz", "-fintegrated-as", "-c", "-x", "ir", path]
    return Command(clang, driver.jobs(toolchain.driver(clang), flags)[0].options, directory)
