"""The files that went into a link, and which of the build's compiles made each."""

from __future__ import annotations

import collections
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from compiler_opt.base import files, graphs
from compiler_opt.builds import link_record, linker_script
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import gcc, input_files, link_map, lto_plugin
from compiler_opt.llvm.objects import archive, elf_file

_TEMPORARY = re.compile(r"(.*)-[0-9a-f]{6}\.o", re.S)
_GCC_TEMPORARY = re.compile(r"cc\w{6}\.o")


class Input:
    """An object, or a member of an archive.

    `file` is its path, or its archive's. `unit` is the key of the compile that made it, or else its
    name. That of an object that LTO made is empty. `takes` are the sections that the link would
    read for LTO, in an object that has them.
    """

    def __init__(
        self, file: str, member: archive.Member, unit: str | None, takes: Sequence[bytes] = ()
    ) -> None:
        self.file, self._member, self._takes = file, member, takes
        self.base_name = os.path.basename(member.name)
        self.name = file if member.name == file else f"{file}({self.base_name})"
        self.is_compiled = unit is not None  # By this build.
        self.unit = self.name if unit is None else unit

    @functools.cached_property
    def content(self) -> bytes:
        return self._member.read()

    @functools.cached_property
    def is_bitcode(self) -> bool:
        """Whether the link took it for LTO. A fat object has both bitcode and code."""
        is_wrapped = any(section in self.content for section in self._takes)
        return is_wrapped or self.content.startswith(input_files.BITCODE)


class Origins:
    """Tells which compile made an object. Ask right after the build, while its objects are there.

    In both methods, `path` is the object's or its archive's, and `is_fresh` says whether this run
    of the build wrote that file.
    """

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._compiles = {step.output: step for step in compiles}.values()
        self._by_name = collections.defaultdict(list)
        for step in self._compiles:
            self._by_name[stable_name(step.output)].append(step)

    @functools.cached_property
    def _by_digest(self) -> dict[str, list[Compile]]:
        by_digest = collections.defaultdict(list)
        for step in (step for step in self._compiles if os.path.isfile(step.output)):
            by_digest[files.digest(step.output)].append(step)
        return by_digest

    def compile_of(self, path: str, member: archive.Member, is_fresh: bool) -> Compile | None:
        """The compile whose object has these very bytes, or had until the build deleted it."""
        named = self._by_name.get(stable_name(member.name), [])
        if not named and not is_fresh:
            return None
        equal = self._by_digest.get(hashlib.sha256(member.read()).hexdigest(), [])
        deleted = [step for step in named if not os.path.isfile(step.output)]
        if same := _written_to(path, [*equal, *deleted]):
            return same
        if not equal:
            is_archived = is_fresh and member.offset and len(deleted) == 1
            return deleted[0] if is_archived else None
        # Two targets may compile a source alike. A library's is near it, and named for it.
        target = os.path.basename(path).removeprefix("lib").partition(".")[0]

        def likeness(step: Compile) -> tuple[bool, int, bool]:
            shared = os.path.commonpath([step.output, path])
            return step in named, len(shared), f"{target}." in step.output

        return max(equal, key=likeness)

    def unit(self, path: str, member: archive.Member, is_fresh: bool) -> str | None:
        """The key of the object's compile, even if the build changed the object on its way."""
        named = self._by_name.get(stable_name(member.name), [])
        if not named and _GCC_TEMPORARY.fullmatch(os.path.basename(member.name)):
            named = self._by_name.get(_named_for_source(member.read()), [])
        step = _written_to(path, named) or self.compile_of(path, member, is_fresh)
        if step is None and is_fresh and named:
            step = named[0]
        return step.key if step else None


def _written_to(path: str, steps: list[Compile]) -> Compile | None:
    return next((s for s in steps if os.path.realpath(s.output) == os.path.realpath(path)), None)


def _named_for_source(content: bytes) -> str:
    """The name of a temporary object of gcc's says nothing, but one of its symbols does."""
    symbols = elf_file.ElfFile(content).symbols(elf_file.SYMTAB)
    source = next((symbol.name for symbol in symbols if symbol.type == elf_file.FILE), "")
    return f"{os.path.splitext(os.path.basename(source))[0]}-.o"


def stable_name(path: str) -> str:
    """A file's base name, less the random part that a driver gives a temporary object."""
    name = os.path.basename(path)
    if _GCC_TEMPORARY.fullmatch(name):
        return "-.o"
    return f"{match[1]}-.o" if (match := _TEMPORARY.fullmatch(name)) else name


class LinkInputs:
    """The objects, archives and scripts that a recorded link read.

    `all` has archives' members whether or not the link took them, and `lto` what LTO made.
    """

    def __init__(self, link: link_record.LinkRecord, origins: Origins) -> None:
        self.link, self._origins = link, origins
        self.map = os.fsdecode(files.read_bytes(link.file("map")))
        readers = {
            lto_plugin.FAT_SECTION: (lto_plugin.NAME, "--fat-lto-objects"),
            gcc.LTO_SECTION: (gcc.LTO_PLUGIN,) if link.lto_objects else (),
        }
        self._takes = [
            section
            for section, ends in readers.items()
            if any(w.endswith(ends) for w in link.command)
        ]
        self.lto = [Input("", archive.Member("", path), "") for path in link.lto_objects]
        self._by_name: dict[tuple[str, str], list[Input]] = collections.defaultdict(list)
        self._objects: list[Input] = []
        self.script_texts: dict[str, str] = {}
        made = {os.path.realpath(path) for path in link.lto_objects}
        for path, stored in link.inputs.items():
            if path not in made:
                self._add(path, stored)
        self.all = [each for group in self._by_name.values() for each in group]
        is_laid_out = any(map(linker_script.lays_out, self.script_texts.values()))
        self.script = linker_script.Script(self.script_texts.values()) if is_laid_out else None

    def _add(self, path: str, stored: str) -> None:
        start = archive.Member("", stored, 0, 64).read()
        if archive.is_archive(stored):
            for member in archive.members(stored):
                is_thin, name = member.path != stored, os.path.basename(member.name)
                place = os.path.realpath(member.path) if is_thin else path
                unit = self._origins.unit(place, member, is_thin or stored != path)
                each = Input(path, member, unit, self._takes)
                self._by_name[path, name].append(each)
                if is_thin:
                    self._by_name[place, ""] = [each]
        elif start.startswith((b"\x7fELF", *input_files.BITCODE)):
            is_shared = start.startswith(b"\x7fELF") and 3 in start[16:18]
            if not is_shared and (path, "") not in self._by_name:
                member = archive.Member(path, stored)
                unit = self._origins.unit(path, member, stored != path)
                self._objects.append(Input(path, member, unit, self._takes))
                self._by_name[path, ""].append(self._objects[-1])
        elif b"\0" not in start:
            text = os.fsdecode(files.read_bytes(stored))
            if not text.startswith("/* compiler-opt"):
                self.script_texts[path] = text

    def named(self, name: str) -> list[Input]:
        """What a map may mean by a name. An archive can hold several members of one name."""
        path, _, member = name.removesuffix(")").rpartition("(")
        for key in ((name, ""), (path, os.path.basename(member))):
            real = os.path.realpath(os.path.join(self.link.directory, key[0]))
            if known := self._by_name.get((real, key[1])):
                return known
        is_made = ".lto." in name or name.endswith(gcc.LTO_OUTPUT)
        return self.lto if is_made or name.startswith(self.link.file("code")) else []

    @functools.cached_property
    def loaded(self) -> list[Input]:
        """What the link took, though it may have discarded it afterwards."""
        members = (each for name in self._extracted() for each in self.named(name))
        return list(dict.fromkeys([*self._objects, *members]))

    def _extracted(self) -> Iterator[str]:
        yield from link_map.extracted_members(self.map)
        if os.path.exists(path := self.link.file("extracted")):
            rows = os.fsdecode(files.read_bytes(path)).split("\n")[1:]
            yield from (row.split("\t")[1] for row in rows if "\t" in row)
        if "--whole-archive" in self.link.command:
            yield from {row.file for row in link_map.input_sections(self.map)}


def units_of(links: Mapping[str, LinkInputs], name: str) -> set[str]:
    """The units that a link has among its inputs, through any partial links too."""
    partial = {each.link.output: each for each in links.values() if each.link.is_partial}
    return graphs.reachable(
        (each.unit for each in links[name].all),
        lambda unit: (each.unit for each in partial[unit].all) if unit in partial else (),
    )
