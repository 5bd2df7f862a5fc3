"""Unpacks a link into a directory where it can be run again, with each module a file of its own."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Iterator

from compiler_opt.base import files
from compiler_opt.builds import link_record
from compiler_opt.data import carried
from compiler_opt.llvm import lld
from compiler_opt.llvm.objects import archive

ROOT = "_root"  # Stands for the root of the build's file system.
_MEMBERS = "_members"
_PATH_FLAGS = frozenset(
    """L library-path T script default-script dynamic-list export-dynamic-symbol-list just-symbols
    version-script symbol-ordering-file call-graph-ordering-file remap-inputs-file sysroot
    lto-sample-profile""".split()
)
# These name a file that lld reads late or leaves to LLVM, and so does not pack.
_UNPACKED_FILE = re.compile(
    r"(--?(?:lto-cs-profile-file|load-pass-plugin|irpgo-profile|in-implib)[= ]"
    r"|(?:--?mllvm |-plugin-opt=)-[\w-]+=)(.+)",
    re.S,
)
# --start-lib may not be inside a group, and to lld a group matters only for that warning.
_GROUPS = frozenset(("start-group", "end-group", "warn-backrefs"))


# Given an object's or its archive's path in the build, names the module that the object is.
ModuleOf = Callable[[str, archive.Member], str | None]


class LinkDirectory:
    """Fills a directory from a record's pack.

    `options` work in that directory, and `modules` has the file there of each module.
    """

    def __init__(self, link: link_record.LinkRecord, directory: str, module_of: ModuleOf) -> None:
        self._link, self._directory, self._module_of = link, directory, module_of
        self.modules: dict[str, str] = {}
        self._expanded: dict[str, list[str] | None] = {}
        self._spare: set[str] = set()  # Files that are now used under another name.
        self._spellings = {
            _packed_name(os.path.join(link.directory, word)): word
            for word in link.command
            if files.is_inside(word) and not word.startswith(("-", ROOT, _MEMBERS))
        }
        packed = _unpack(link.file(link_record.PACK), os.path.join(directory, ROOT))
        options = list(self._relocated(lld.without_outputs(packed)))
        self._search = [value[0] for flag, *value in options if flag in ("-L", "--library-path")]
        self._search += self._more_search_paths()
        self.options = [*self._with_inputs(options), *(("-L", p) for p in self._search)]
        self.options = _without_repeated_search_paths(self.options)
        for path in self._spare:
            os.unlink(self._at(path))

    def _at(self, path: str) -> str:
        return os.path.join(self._directory, path)

    def _relocated(self, options: list[lld.Option]) -> Iterator[lld.Option]:
        rpaths = iter(_rpaths(self._link.command))
        for option in options:
            flag, value = option[0].lstrip("-"), option[-1]
            if not option[0].startswith("-"):
                yield (f"{ROOT}/{value}",)
            elif flag == "chroot":
                yield option[0], ROOT
            elif flag == "rpath":  # lld changes it like an input's path, but it is output.
                yield option[0], next(rpaths, value)
            elif flag in _PATH_FLAGS and self._was_rewritten(value):
                yield option[0], self._carry("/" + value)
            elif named := _UNPACKED_FILE.fullmatch(" ".join(option)):
                path = os.path.join(self._link.directory, named[2])
                if os.path.isfile(path):
                    value = value.removesuffix(named[2]) + self._carry(path)
                yield *option[:-1], value
            elif flag not in _GROUPS:
                yield option

    def _was_rewritten(self, value: str) -> bool:
        """lld gives a path from the root if it exists, and leaves any other as it is."""
        places = ("/" + value, self._at(f"{ROOT}/{value}"))
        return not value.startswith("/") and any(map(os.path.exists, places))

    def _carry(self, path: str) -> str:
        """The place of a path of the build's. A file that lld did not pack is copied there."""
        place = f"{ROOT}/{_packed_name(path)}"
        if os.path.isfile(path) and not os.path.exists(self._at(place)):
            files.write_atomically(self._at(place), files.read_bytes(path))
        return place

    def _more_search_paths(self) -> list[str]:
        """Where to find what a script names from the link's directory, or with SEARCH_DIR."""
        start = f"{ROOT}/{_packed_name(self._link.directory)}"
        # So that a path with .. can pass through it, even after a copy that drops empty ones.
        files.write_atomically(self._at(f"{start}/.keep"), b"")
        names = carried.contents(self._at(ROOT))
        libraries = (name for name in names if name.endswith((".a", ".so")))
        return [start, *dict.fromkeys(os.path.dirname(f"{ROOT}/{name}") for name in libraries)]

    def _with_inputs(self, options: list[lld.Option]) -> Iterator[lld.Option]:
        state, saved = {"whole": False, "static": False, "lib": False, "blob": False}, []
        for option in options:
            flag, path = option[0].lstrip("-"), None
            if not option[0].startswith("-"):
                path = option[0]
            elif flag in ("l", "library"):
                path = self._library(option[-1], state["static"])
            elif flag == "push-state":
                saved.append(dict(state))
            elif flag == "pop-state" and saved:
                state.update({**saved.pop(), "lib": state["lib"], "blob": state["blob"]})
            elif flag in ("format", "b"):
                state["blob"] = option[-1] == "binary"
            else:
                state.update(_STATES.get(flag, {}))
            if path is None or not os.path.isfile(self._at(path)):
                yield option
            elif state["blob"] or not archive.is_archive(self._at(path)):
                yield (self._plain_file(path, state["blob"]),) if option == (path,) else option
            elif (members := self._members(path)) is None:
                yield (self._as_spelled(path),) if option == (path,) else option
            else:
                is_lazy = not state["whole"] and not state["lib"]
                words = ["--start-lib", *members, "--end-lib"] if is_lazy else members
                yield from ((word,) for word in words)

    def _library(self, name: str, is_static: bool) -> str | None:
        suffixes = [".a"] if is_static else [".so", ".a"]
        names = [name[1:]] if name.startswith(":") else [f"lib{name}{end}" for end in suffixes]
        paths = (f"{place}/{name}" for place in self._search for name in names)
        return next((path for path in paths if os.path.isfile(self._at(path))), None)

    def _as_spelled(self, path: str) -> str:
        """Gives a file the name that the build did. Scripts match it, and outputs may hold it."""
        spelling = self._spellings.get(path.removeprefix(ROOT + "/"))
        if spelling is None:
            return path
        files.write_atomically(self._at(spelling), files.read_bytes(self._at(path)))
        if path.endswith((".o", ".obj")):
            self._spare.add(path)
        return spelling

    def _plain_file(self, path: str, is_blob: bool) -> str:
        name = (
            None
            if is_blob
            else self._module_of(_original(path), archive.Member(path, self._at(path)))
        )
        place = self._as_spelled(path)
        return self.modules.setdefault(name, place) if name else place

    def _members(self, path: str) -> list[str] | None:
        """Writes out an archive's members, unless it has no module and stands by itself."""
        if path in self._expanded:
            return self._expanded[path]
        members, is_thin = [], False
        for member in archive.members(self._at(path)):
            holder = _original(path)
            if member.path != self._at(path):
                is_thin = True
                holder = os.path.normpath(os.path.join(os.path.dirname(holder), member.name))
                member = member._replace(path=self._at(ROOT + holder))
                self._spare.add(ROOT + holder)
            members.append((member, self._module_of(holder, member)))
        self._expanded[path] = None
        if is_thin or any(module for _, module in members):
            places = []
            for number, (member, module) in enumerate(members):
                # To a script's patterns, a member is named ARCHIVE:MEMBER.
                label = f"{os.path.basename(path)}:{os.path.basename(member.name)}"[-200:]
                place = f"{_MEMBERS}/{len(self._expanded)}/{label}"
                if os.path.exists(self._at(place)):
                    place = f"{_MEMBERS}/{len(self._expanded)}/{number}/{label}"
                files.write_atomically(self._at(place), member.read())
                places.append(self.modules.setdefault(module, place) if module else place)
            self._expanded[path] = places
        return self._expanded[path]


_STATES = {
    "whole-archive": {"whole": True},
    "no-whole-archive": {"whole": False},
    "Bstatic": {"static": True},
    "omagic": {"static": True},
    "nmagic": {"static": True},
    "Bdynamic": {"static": False},
    "start-lib": {"lib": True},
    "end-lib": {"lib": False},
}


def _packed_name(path: str) -> str:
    return os.path.normpath(path).lstrip("/")


def _original(path: str) -> str:
    return os.path.normpath(path.removeprefix(ROOT))


def _without_repeated_search_paths(options: list[lld.Option]) -> list[lld.Option]:
    first = {option: index for index, option in reversed(list(enumerate(options)))}
    return [o for index, o in enumerate(options) if o[0] != "-L" or first[o] == index]


def _rpaths(arguments: list[str]) -> Iterator[str]:
    for word, following in itertools.pairwise([*arguments, ""]):
        if word in ("-rpath", "--rpath", "-R"):
            yield following
        elif joined := re.fullmatch(r"(?:--?rpath=|-R)(.*)", word, re.S):
            yield joined[1]


def _unpack(tar_path: str, root: str) -> list[lld.Option]:
    """Returns a pack's options, and writes its inputs under `root` and nowhere else."""
    options = []
    with tarfile.open(tar_path) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            content = tar.extractfile(member) if member.isfile() else None
            if content and name == "response.txt":
                options = lld.packed_options(os.fsdecode(content.read()))
            elif content and files.is_inside(name) and name != "version.txt":
                with files.replacing(os.path.join(root, name)) as file:
                    shutil.copyfileobj(content, file)
    return options
