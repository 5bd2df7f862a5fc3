"""Says which of a link's inputs is which module of the corpus."""

from __future__ import annotations

import collections
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from compiler_opt.base import files
from compiler_opt.builds.build_run import BuildRun
from compiler_opt.builds.extract.inventory import BITCODE_MAGICS, Candidate
from compiler_opt.builds.extract.link_files import Input
from compiler_opt.builds.link_watch import SeenLink

# With these the front end writes other bitcode for LTO than it wrote for the corpus.
_CHANGES_BITCODE = re.compile(
    r"-f(whole-program-vtables|virtual-function-elimination|unified-lto|sanitize=.*cfi)"
)


class ModuleFinder:
    """Knows the objects that a build compiled, by content, or by path once they are deleted."""

    def __init__(self, modules: Sequence[Candidate], run: BuildRun) -> None:
        compiles = run.compiles
        self.linked = {os.path.realpath(link.output) for link in run.links}  # As by `ld -r`.
        last = {step.output: step for step in compiles}
        self.directories = {step.directory for step in compiles}
        self.names: dict[str, str] = {}  # Of the module, by object.
        self._lto: dict[str, str | None] = {}
        self._fixed: set[str] = set()
        for module in modules:
            for step in (last[path] for path in module.objects):
                if step.source == module.source:
                    self.names[step.output] = module.name
                    self._lto[module.name] = step.lto
                    if any(map(_CHANGES_BITCODE.match, step.words)):
                        self._fixed.add(module.name)
        self._by_digest, self._deleted = (
            collections.defaultdict(list),
            collections.defaultdict(list),
        )
        for path in last:
            if os.path.isfile(path):
                self._by_digest[files.digest(path)].append(path)
            else:
                self._deleted[os.path.basename(path)].append(path)

    def for_link(self, link: SeenLink) -> LinkInputs:
        return LinkInputs(self, os.path.commonpath([link.directory, *self.directories]))

    def object_of(self, link_input: Input) -> str | None:
        """The path that a link's input was compiled to."""
        paths = self._by_digest.get(hashlib.sha256(link_input.content).hexdigest(), [])
        deleted = self._deleted.get(os.path.basename(link_input.path), [])
        for path in (*paths, *deleted):
            if os.path.realpath(path) == os.path.realpath(os.path.join("/", link_input.path)):
                return path
        if not paths:
            return deleted[0] if link_input.archive and len(deleted) == 1 else None
        # Two targets may compile a source alike. A library's is near it, and named for it.
        holder = link_input.archive or link_input.path
        target = os.path.basename(holder).removeprefix("lib").partition(".")[0]
        return max(
            paths,
            key=lambda path: (
                os.path.basename(path) == os.path.basename(link_input.path),
                len(os.path.commonpath([path, holder])),
                f"{target}." in path,
            ),
        )

    def lto_of(self, name: str) -> str | None:
        return self._lto[name]

    def commonest_lto(self, names: Iterable[str]) -> str | None:
        kinds = collections.Counter(self._lto[name] for name in names)
        return kinds.most_common(1)[0][0] if kinds else None

    def replaceable(self, modules: Mapping[str, str], lto: str) -> dict[str, str]:
        """Those that a prelink compile of this kind would make as the build did."""
        return {
            name: path
            for name, path in sorted(modules.items())
            if self._lto[name] == lto and name not in self._fixed
        }


class LinkInputs:
    """Notes what it is shown of one link's inputs."""

    def __init__(self, finder: ModuleFinder, tree: str) -> None:
        self._finder, self._tree = finder, tree
        self.has_bitcode = False
        self.hidden: list[str] = []  # What clang compiled in the build's tree, but not just now.

    def module_of(self, link_input: Input) -> str | None:
        """The name of the module, if the input is one that was compiled for LTO."""
        is_bitcode = link_input.content.startswith(BITCODE_MAGICS)
        self.has_bitcode |= is_bitcode
        holder, path = link_input.archive or link_input.path, self._finder.object_of(link_input)
        is_in_tree = self._tree != "/" and holder.startswith(self._tree + "/")
        is_made = path is not None or os.path.realpath(holder) in self._finder.linked
        if not is_made and is_in_tree and (is_bitcode or _is_clang_object(link_input.content)):
            member = f"({os.path.basename(link_input.path)})" if link_input.archive else ""
            self.hidden.append(os.path.relpath(holder, self._tree) + member)
        name = self._finder.names.get(path or "")
        return name if name and self._finder.lto_of(name) else None


def _is_clang_object(content: bytes) -> bool:
    is_relocatable = content.startswith(b"\x7fELF") and content[16:18] in (b"\1\0", b"\0\1")
    return is_relocatable and b"clang version" in content
