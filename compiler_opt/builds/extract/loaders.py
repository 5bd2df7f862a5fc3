"""Chooses the loader for an input."""

from __future__ import annotations

import os
from collections.abc import Iterator

from compiler_opt import errors
from compiler_opt.builds.extract import compile_database, from_bitcode, from_database, from_objects
from compiler_opt.builds.extract.inventory import Inventory, Options
from compiler_opt.problems import support


def load(path: str, options: Options, inventory: Inventory) -> None:
    """Finds the modules in a file or a directory, leaving out the corpus that is being written."""
    is_database = os.path.isfile(path) and path.lower().endswith(".json")
    database = path if is_database else os.path.join(path, compile_database.FILE_NAME)
    if os.path.isfile(database):
        entries = compile_database.read(database)
        from_database.load(entries, os.path.dirname(database), options, inventory)
        if inventory.lto:
            inventory.warnings.append(
                "the build uses -flto, so its final inlining happens at the link, which --input "
                "does not record. To tune it, extract with --build_command and --binary."
            )
        return
    root = path if os.path.isdir(path) else os.path.dirname(path)
    paths, clang = list(_walk(path, os.path.abspath(options.output_dir))), None
    try:
        clang = support.find_compiler(options.clang_path).path
    except errors.ToolchainError:
        inventory.warnings.append("no clang was found, so the modules were not tried.")
    if imported := [path for path in paths if path.endswith(from_bitcode.IMPORTED)]:
        from_bitcode.load_thinlto_link(imported, root, clang, inventory)
    else:
        from_bitcode.load(paths, root, clang, inventory)
    if not inventory.has_thinlto:  # A corpus has an index for every module or for none.
        from_objects.load(paths, root, clang, inventory)


def _walk(path: str, output_dir: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for directory, children, names in os.walk(path):
        children[:] = sorted(
            child for child in children if os.path.join(directory, child) != output_dir
        )
        paths = (os.path.join(directory, name) for name in sorted(names))
        yield from filter(os.path.isfile, paths)
