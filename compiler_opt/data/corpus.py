"""A corpus in MLGO's format: NAME.bc and NAME.cmd for each name in corpus_description.json."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, settings
from compiler_opt.data import links
from compiler_opt.llvm import cc1

DESCRIPTION = "corpus_description.json"
ORIGIN = "compiler_opt.json"
SUFFIXES = (".bc", ".cmd", ".thinlto.bc")  # Of a module's files.
FORMAT_VERSION = 2

# -cc1 flags that only the front end needs, or that would keep a compile from giving a plain
# object. Those in the first set take the next argument as their value.
_FRONT_END_WITH_VALUE = frozenset(
    """-x -include -include-pch -chain-include -imacros -ivfsoverlay -vfsoverlay -remap-file
    -working-directory -mlink-bitcode-file -mlink-builtin-bitcode""".split()
)
_FRONT_END = re.compile(
    r"|-(cc1|emit-llvm-bc|emit-llvm-uselists|Werror(=.*)?|fcolor-diagnostics|flto(=.*)?|flto-unit"
    r"|fthinlto-index=.*|R.*|fmodule-(file|map-file)=.*|working-directory=.*"
    r"|-warning-suppression-mappings=.*|fembed-offload-object=.*)",
    re.S,
)
_PROFILE = re.compile(r"-fprofile-instrument-use(-path)?=.*", re.S)
_IGNORE_LIST = re.compile(r"-fsanitize-(system-)?ignorelist=.*", re.S)


class Local(str):
    """The path of an input file, which a cluster's worker must be sent."""

    __slots__ = ()


@settings.group
class FlagEdits:
    """Changes to every module's -cc1 command.

    A name in `delete_flags` matches that flag alone, with `=value`, or with a separate value.
    `replace_flags` gives a flag a new value, in whichever of the two forms it has.
    """

    additional_flags: Sequence[str] = ()
    delete_flags: Sequence[str] = ()
    replace_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def apply(self, arguments: Sequence[str]) -> list[str]:
        result, index = [], 0
        while index < len(arguments):
            name, equals, _ = arguments[index].partition("=")
            following = arguments[index + 1 : index + 2]
            separate = not equals and bool(following) and not following[0].startswith("-")
            if name == "-mllvm" and following:
                if {following[0], following[0].partition("=")[0]}.isdisjoint(self.delete_flags):
                    result += [name, *following]
                separate = True
            elif name in self.replace_flags:
                value = self.replace_flags[name]
                result += [name, value] if separate else [f"{name}={value}" if equals else value]
            elif name not in self.delete_flags and arguments[index] not in self.delete_flags:
                result += arguments[index : index + 1 + separate]
            index += 1 + separate
        return result + list(self.additional_flags)

    def matched(self, arguments: Sequence[str]) -> frozenset[str]:
        """The names in `delete_flags` and `replace_flags` that a command has."""
        names = set()
        for previous, argument in itertools.pairwise(["", *arguments]):
            name = argument.partition("=")[0]
            names |= {argument, name}.intersection(self.delete_flags)
            if name in self.replace_flags and previous != "-mllvm":
                names.add(name)
        return frozenset(names - {"-mllvm"})

    def warnings(self, matched: Iterable[str]) -> list[str]:
        """A line for each name that no command had."""
        unmatched = {*self.delete_flags, *self.replace_flags}.difference(matched)
        return [
            f"FlagEdits.{'replace' if name in self.replace_flags else 'delete'}_flags has {name}, "
            "which matches no flag of any module. Give a whole -cc1 flag, as a .cmd file has it."
            for name in sorted(unmatched)
        ]


def read_command(path: str) -> list[str]:
    """The arguments in a .cmd file."""
    data = files.read_bytes(path)
    return [os.fsdecode(argument) for argument in data.removesuffix(b"\0").split(b"\0")]


def main_file_name(arguments: Sequence[str]) -> str:
    """The source's base name, if a -cc1 command gives it."""
    pairs = itertools.pairwise(arguments)
    return next((value for flag, value in pairs if flag == "-main-file-name"), "")


def encode_command(arguments: Iterable[str]) -> bytes:
    """As a .cmd file holds it."""
    return b"".join(os.fsencode(argument) + b"\0" for argument in arguments)


def backend_arguments(arguments: Sequence[str], *, has_files: bool = False) -> list[str]:
    """Keeps what a -cc1 command needs to turn bitcode into an object, and nothing that writes.

    Without `has_files`, as in MLGO's corpora, a profile is taken to be on another machine.
    """
    kept = cc1.without_coverage_notes(cc1.without_outputs(arguments))
    kept = cc1.without(kept, _FRONT_END_WITH_VALUE, _FRONT_END, cc1.POLICY_OPTIONS)
    if not has_files:
        kept = cc1.without(kept, alone=_PROFILE)
    # Only this sanitizer reads its lists after the front end.
    if not has_files or "dataflow" not in (cc1.value_of(kept, "-fsanitize") or ""):
        kept = cc1.without(kept, alone=_IGNORE_LIST)
    return kept if "-emit-obj" in kept else [*kept, "-emit-obj"]


def input_arguments(file_paths: Sequence[str]) -> list[str]:
    """The arguments that name a module's bitcode, and its ThinLTO index if it has one."""
    arguments = ["-x", "ir", os.path.abspath(file_paths[0])]
    if len(file_paths) > 2:
        index = f"-fthinlto-index={os.path.abspath(file_paths[2])}"
        return [index, "-mllvm", "-thinlto-assume-merged", *arguments]
    return arguments


class Module(NamedTuple):
    """One unit of compilation in a corpus: where its files are."""

    name: str
    directory: str
    has_thinlto: bool = False
    has_command: bool = True

    @property
    def stem(self) -> str:
        return os.path.join(self.directory, self.name)

    @property
    def file_paths(self) -> tuple[str, ...]:
        """(bitcode, command), and the ThinLTO index if there is one."""
        return tuple(Local(self.stem + suffix) for suffix in SUFFIXES[: 2 + self.has_thinlto])

    def size(self) -> int:
        """The bitcode's size, which stands in for the time to compile it."""
        try:
            return os.path.getsize(self.stem + ".bc")
        except OSError:
            return 0

    def digest(self) -> str:
        """Changes with the module's content or command."""
        return files.digest(*filter(os.path.isfile, self.file_paths))


@dataclasses.dataclass(frozen=True)
class Corpus:
    """An opened corpus, perhaps narrowed to some of its modules."""

    path: str
    modules: tuple[Module, ...]
    command_override: tuple[str, ...] | None
    origin: Mapping[str, Any]  # What `extract` knew; empty for MLGO's corpora.
    links: tuple[links.StoredLink, ...] = ()  # Those of its binaries that do LTO.

    def largest_first(self) -> list[Module]:
        return sorted(self.modules, key=lambda module: (-module.size(), module.name))

    def source_of(self, module: Module) -> str:
        """The module's source file, as far as it is known."""
        if source := self.origin.get("sources", {}).get(module.name):
            return str(source)
        arguments = read_command(module.file_paths[1]) if module.has_command else []
        return main_file_name(arguments) or os.path.basename(module.name).removesuffix(".o")

    def unmatched_edits(self, edits: FlagEdits) -> list[str]:
        """A warning for each edit that changes no module, unless `extract` has already made it."""
        matched = {
            *self.origin.get("edited_flags", ()),
            *edits.matched(self.command_override or ()),
        }
        for module in self.modules:
            if not edits.warnings(matched):
                break
            if module.has_command and os.path.isfile(module.file_paths[1]):
                matched |= edits.matched(read_command(module.file_paths[1]))
        return edits.warnings(matched)

    def output_of(self, module: Module) -> str | None:
        """The absolute path of the object that the build makes of the module, if it is known."""
        output = self.origin.get("outputs", {}).get(module.name)
        return str(output) if output else None


def name_filter(pattern: str | None) -> re.Pattern[str]:
    """Compiles a --module_filter."""
    try:
        return re.compile(pattern or "")
    except re.error as error:
        raise errors.CorpusError(
            f"--module_filter={pattern} is not a regular expression: {error}."
        ) from None


def load(path: str, module_filter: str | None = None) -> Corpus:
    """Opens a corpus. `module_filter` is a regular expression to find in modules' names."""
    path = os.path.abspath(path)
    description_path = os.path.join(path, DESCRIPTION)
    if not os.path.exists(description_path):
        raise errors.CorpusError(
            f"{path} is not a corpus: it has no {DESCRIPTION}. "
            "Make one with: compiler-opt extract --input BUILD --output_dir CORPUS"
        )
    names, has_thinlto, override = _read_description(description_path)
    pattern = name_filter(module_filter)
    modules = tuple(
        Module(name, path, has_thinlto, override is None)
        for name in dict.fromkeys(map(files.native, names))
        if pattern.search(name)
    )
    if not modules:
        cause = f"none matches --module_filter={module_filter}" if names else "its list is empty"
        raise errors.CorpusError(f"{description_path} gives no modules: {cause}.")
    origin, origin_path = {}, os.path.join(path, ORIGIN)
    if os.path.exists(origin_path):
        origin = files.read_json(origin_path, errors.CorpusError)
        files.check_version(origin, FORMAT_VERSION, origin_path, errors.CorpusError)
        _check_origin(origin, origin_path)
        for key in origin.keys() & {"sources", "outputs"}:
            origin[key] = {
                files.native(name): files.native(path) for name, path in origin[key].items()
            }
    kept = {module.name for module in modules}
    recorded = links.decode(origin.get("links", []), origin_path, kept)
    return Corpus(path, modules, override, origin, recorded)


def _check_origin(origin: Mapping[str, Any], path: str) -> None:
    kinds = {"sources": dict, "outputs": dict, "binaries": list, "edited_flags": list}
    for key, kind in {**kinds, "compiler": str}.items():
        value = origin.get(key, kind())
        texts = value.values() if isinstance(value, dict) else value
        if (key, value) != ("compiler", None) and not (
            isinstance(value, kind) and all(isinstance(text, str) for text in texts)
        ):
            raise errors.CorpusError(f'"{key}" in {path} is damaged. Extract the corpus again.')


def _read_description(path: str) -> tuple[list[str], bool, tuple[str, ...] | None]:
    description = files.read_json(path, errors.CorpusError)
    names = description.get("modules") if isinstance(description, dict) else None
    if not isinstance(names, list):
        raise errors.CorpusError(f'{path} must be an object with a list "modules".')
    for name in names:
        if not files.is_inside(name):
            raise errors.CorpusError(
                f"{path} names the module {name!r}. A name must be a path inside the corpus."
            )
    has_thinlto = description.get("has_thinlto", False)
    if not isinstance(has_thinlto, bool):
        raise errors.CorpusError(f'"has_thinlto" in {path} must be true or false.')
    override = description.get("global_command_override") or None
    if override is not None and (
        not isinstance(override, list)
        or not all(isinstance(argument, str) for argument in override)
        or override == ["<UNSPECIFIED>"]
    ):
        raise errors.CorpusError(
            f'"global_command_override" in {path} is {override!r}. Fill in the list of arguments '
            'that compile each module, such as ["-cc1", "-triple", "x86_64-linux-gnu", "-Oz"].'
        )
    return names, has_thinlto, tuple(override) if override else None


def write_description(
    path: str, names: Iterable[str], has_thinlto: bool, origin: Mapping[str, Any]
) -> None:
    """Makes the modules in a directory a corpus."""
    files.write_json(os.path.join(path, ORIGIN), {"format_version": FORMAT_VERSION, **origin})
    description = {"has_thinlto": has_thinlto, "modules": sorted(names)}
    files.write_json(os.path.join(path, DESCRIPTION), description)
