"""A build's LTO link, kept in a corpus so that it can be run again with other modules."""

from __future__ import annotations

import dataclasses
import os
import re
import types
from collections.abc import Collection, Mapping
from typing import Any

from compiler_opt import errors
from compiler_opt.base import files, identity, records
from compiler_opt.data import carried
from compiler_opt.llvm import lld, toolchain

DIRECTORY_PREFIX = "link-"
DIRECTORY = re.compile(DIRECTORY_PREFIX + "[0-9a-f]{32}")
STAND_IN = "--defsym=compiler_opt_stand_in=0"
_NOTHING: Mapping[str, str] = types.MappingProxyType({})


class Directory(str):
    """The path of a link's inputs, named for their content. A cluster's worker must be sent it."""

    __slots__ = ()


class LinkerPath(str):
    """The path of an lld. A cluster's worker uses its own of the same version."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class StoredLink:
    """One link that does LTO. It runs in `directory`, and reads nothing outside it."""

    binary: str  # The absolute path that the program had.
    directory: str
    linker: str
    lto: str  # "full" or "thin".
    # The input file, from `directory`, of each module that a prelink compile can make again.
    modules: Mapping[str, str] = dataclasses.field(hash=False)
    options: tuple[lld.Option, ...] = dataclasses.field(repr=False)

    @property
    def is_stand_in(self) -> bool:
        """For another linker's LTO, which takes no rules of its own."""
        return any(STAND_IN.partition("=")[2] in option[-1] for option in self.options)

    def arguments(self, replace: Mapping[str, str] = _NOTHING) -> list[str]:
        """lld's arguments, less `-o`. They write no other file, and strip nothing.

        `replace` gives, for some of `modules`, the path of an object to link in its place.
        """
        # Relative, since under --chroot lld looks for an absolute path inside the directory.
        start = os.path.realpath(self.directory)
        paths: dict[lld.Option, lld.Option] = {
            (self.modules[name],): (os.path.relpath(os.path.realpath(path), start),)
            for name, path in replace.items()
        }
        options = lld.without_outputs(self.options)
        return [word for option in options for word in paths.get(option, option)]

    def command(self, replace: Mapping[str, str] = _NOTHING) -> list[str]:
        """The linker and its `arguments`."""
        if not toolchain.which(self.linker):
            raise errors.ToolchainError(
                f"{self.linker}, which linked {self.binary}, is not installed. "
                "Install it, or extract the corpus again."
            )
        if not os.path.isdir(self.directory):
            raise errors.CorpusError(
                f"{self.directory} is missing. Copy the whole corpus, or extract it again."
            )
        return [*lld.command(str(self.linker)), *self.arguments(replace)]

    def digest(self) -> str:
        """Changes with any input or argument."""
        return identity.fingerprint(content_digest(self.directory), self.arguments())


def content_digest(directory: str) -> str:
    """Hashes the name and the content of each file in a directory."""
    contents = carried.contents(directory)
    return identity.fingerprint({name: files.digest(path) for name, path in contents.items()})


def encode(link: StoredLink) -> dict[str, Any]:
    """The link as the corpus's sidecar stores it."""
    return {**dataclasses.asdict(link), "directory": os.path.basename(link.directory)}


def decode(stored: object, sidecar: str, names: Collection[str]) -> tuple[StoredLink, ...]:
    """The links that a sidecar stores, with only the modules in `names`."""
    damaged = errors.CorpusError(f'"links" in {sidecar} is damaged. Extract the corpus again.')
    links, native = records.convert(stored, list[StoredLink], "", lambda _: damaged), files.native
    for link in links:
        is_sound = link.lto in ("full", "thin") and all(map(files.is_inside, link.modules.values()))
        if not (is_sound and DIRECTORY.fullmatch(link.directory) and all(link.options)):
            raise damaged
    return tuple(
        StoredLink(
            native(link.binary),
            Directory(os.path.join(os.path.dirname(sidecar), link.directory)),
            LinkerPath(native(link.linker)),
            link.lto,
            {native(n): native(p) for n, p in link.modules.items() if native(n) in names},
            tuple(tuple(map(native, option)) for option in link.options),
        )
        for link in links
    )
