"""The parts of a build whose options are chosen together, and how each is compiled and weighed."""

from __future__ import annotations

import abc
import collections
import concurrent.futures
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt.base import files, graphs
from compiler_opt.binary import linked
from compiler_opt.binary.atoms import Atom, base_name
from compiler_opt.binary.image import Image
from compiler_opt.builds import front_end, gcc_commands
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import objects, process
from compiler_opt.llvm.objects import elf_file, parts
from compiler_opt.shrink.guards.guarded_build import Built
from compiler_opt.shrink.plan import gcc_options

_CALL_GRAPH = "-fcallgraph-info=su"
_NODE = re.compile(r'^node: \{ title: "(?:[^"]*:)?\*?([^"]*)" label: .*\\n(\d+) bytes', re.M)
_EDGE = re.compile(r'^edge: \{ \w+: "(?:[^"]*:)?\*?([^"]*)" \w+: "(?:[^"]*:)?\*?([^"]*)"', re.M)
_PREPROCESSED = {"-xc": "-xcpp-output", "-xc++": "-xc++-cpp-output"}
# An image that does not fit its memory must still be weighed.
_LENIENT = "-Wl,--noinhibit-exec,--allow-multiple-definition"


class Shape(NamedTuple):
    """What the guards may notice of a function. Its callees are known by their base names."""

    frame: int
    calls: Mapping[str, int] = {}  # How many it has of each.

    def moved(self, other: Shape) -> set[str]:
        """The callees of which the two have other numbers of calls."""
        return {name for name, _ in self.calls.items() ^ other.calls.items()}


class Weight(NamedTuple):
    """A unit's linked bytes under some options. `sizes` and `shapes` are by function."""

    total: int
    zeroed: int  # Its variables' bytes in RAM.
    sizes: Mapping[str, int]
    shapes: Mapping[str, Shape]
    outside: Set[str] = frozenset()  # What it takes from other files.
    lacking: Set[str] = frozenset()  # Those of them that the binary does not have.


class Unit(abc.ABC):
    """Some compiles, with the plan's build flags. `keys` name the commands that get options."""

    def __init__(self, steps: Sequence[Compile], scratch: str, workers: int = 1) -> None:
        self.steps, self.keys, self._workers = steps, [step.key for step in steps], workers
        self._place = tempfile.mkdtemp(dir=scratch)
        self.barred = set[str]()  # The options that it may not get.

    @property
    def name(self) -> str:
        return os.path.basename(self.steps[0].source)

    def options_by_key(self, words: Sequence[str]) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(self.keys, tuple(words))

    @abc.abstractmethod
    def weigh(self, words: Sequence[str], seconds: float) -> Weight:
        """Raises process.ToolError, also if one tool runs for longer than `seconds`."""

    def keep(self, words: Sequence[str]) -> None:  # noqa: B027
        """Says which options later trials will start from."""

    def _compile(self, words: Sequence[str], seconds: float, slot: str = "a") -> list[str]:
        """Returns the objects, which replace those of that slot. A source is preprocessed once."""

        def compile_one(number: int) -> str:
            step, limits = self.steps[number], process.Limits(seconds, None)
            os.makedirs(place := f"{self._place}/{number}/{slot}", exist_ok=True)
            driver, language, _, *flags = front_end.writing_nothing(step.words)
            if not os.path.exists(text := f"{self._place}/{number}/text"):
                is_raw = language in _PREPROCESSED
                source = front_end.run(step, ("-E",)) if is_raw else files.read_bytes(step.source)
                files.write_atomically(text, source)
            output = os.path.join(place, os.path.basename(step.output))
            command = [driver, _PREPROCESSED.get(language, language), text, *flags, *words]
            process.run([*command, "-w", "-c", "-o", output], limits, step.directory)
            return output

        if self._workers == 1:
            return list(map(compile_one, range(len(self.steps))))
        with concurrent.futures.ThreadPoolExecutor(self._workers) as pool:
            return list(pool.map(compile_one, range(len(self.steps))))


def _shapes(pattern: str) -> dict[str, Shape]:
    """From the call graphs that gcc has written to the files of a glob."""
    text = "".join(os.fsdecode(files.read_bytes(path)) for path in glob.glob(pattern))
    calls = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for caller, callee in _EDGE.findall(text):
        calls[caller][base_name(callee)] += 1
    return {name: Shape(int(frame), calls[name]) for name, frame in _NODE.findall(text)}


class Linkage:
    """What some binaries take from each compile, and what they have from elsewhere."""

    def __init__(self, images: Sequence[Image]) -> None:
        self.roots = collections.defaultdict[str, dict[str, int]](dict)  # By unit, with sizes.
        self.sizes = collections.Counter[str]()  # Of each unit's code.
        self.uncollected = set[str]()  # The units that are linked whole.
        self.owners = collections.defaultdict[str, set[str]](set)  # By global symbol, the units.
        for image in images:
            users = collections.defaultdict[Atom | str, set[str]](set)
            for atom in image.atoms:
                for target in {*atom.sites.values()} - {atom}:
                    users[target].add(atom.unit)
            for atom in image.atoms:
                self.sizes[atom.unit] += atom.size * atom.is_code
                is_exported = not image.exports.keys().isdisjoint(atom.names)
                if users[atom] != {atom.unit} or atom.has_own_section or is_exported:
                    self.roots[atom.unit][atom.symbol or atom.source.name] = atom.size
                for name in atom.names if atom.is_global else ():
                    self.owners[name].add(atom.unit)
            for name in image.externals:
                self.owners[name].add("")
            if {"--gc-sections", "-gc-sections"}.isdisjoint(image.link.command):
                self.uncollected |= {atom.unit for atom in image.atoms}


class Files(Unit):
    """The sources of one command without LTO. Of each object, what the link would keep counts."""

    def __init__(self, steps: Sequence[Compile], linkage: Linkage, scratch: str) -> None:
        super().__init__(steps, scratch)
        self._linkage = linkage

    def weigh(self, words: Sequence[str], seconds: float) -> Weight:
        total = zeroed = 0
        sizes, outside = collections.Counter[str](), set[str]()
        paths = self._compile([*words, _CALL_GRAPH], seconds)
        shapes = _shapes(f"{glob.escape(self._place)}/*/a/*.ci")
        for key, pieces in zip(self.keys, map(objects.pieces, paths), strict=True):
            for name in self._kept(key, pieces):
                if piece := pieces.get(name):
                    size = piece.size + piece.link_overhead
                    total, zeroed = total + size, zeroed + piece.symbol_size * (not piece.size)
                    sizes[name.removeprefix(".rodata.").removesuffix(".cold")] += size
                else:
                    outside.add(name)
                    # An inline function that it no longer has will come from another file.
                    total += self._linkage.roots[key].get(name, 0)
        live = {name: shape for name, shape in shapes.items() if name in sizes}
        lacking = outside - self._linkage.owners.keys()
        return Weight(total, zeroed, {name: sizes[name] for name in live}, live, outside, lacking)

    def _kept(self, key: str, pieces: Mapping[str, parts.Piece]) -> set[str]:
        linkage = self._linkage

        def is_own(name: str) -> bool:
            is_weak = name in pieces and pieces[name].linkage == parts.WEAK
            return not is_weak or key in linkage.owners.get(name, [key])

        def references(name: str) -> Iterator[str]:
            return filter(is_own, pieces[name].references if name in pieces else ())

        is_whole = key in linkage.uncollected
        own = (name for name, piece in pieces.items() if is_whole or piece.retained)
        return graphs.reachable([*linkage.roots[key], *filter(is_own, own)], references)


class Links(Unit):
    """All the sources that take part in gcc's LTO, and the links that make their code.

    A pass is turned off at the link, so a trial of that compiles nothing.
    """

    def __init__(
        self,
        steps: Sequence[Compile],
        built: Built,
        outputs: Sequence[str],
        scratch: str,
        workers: int,
    ) -> None:
        super().__init__(steps, scratch, workers)
        self.keys += outputs
        self._outputs, self._compiled = outputs, dict[tuple[str, ...], list[str]]()
        self._kept: tuple[str, ...] = ()
        commands = {
            os.path.realpath(each.output or f"{each.directory}/a.out"): each
            for each in built.run.by_gcc
        }
        self._links = [
            (commands[o], [each.unit for each in built.links[o].loaded if each.unit in self.keys])
            for o in outputs
            if o in commands
        ]

    @property
    def name(self) -> str:
        return ", ".join(map(os.path.basename, self._outputs))

    def options_by_key(self, words: Sequence[str]) -> dict[str, tuple[str, ...]]:
        for_links = dict.fromkeys(self._outputs, tuple(words))
        return super().options_by_key(_for_compiles(words)) | for_links

    def weigh(self, words: Sequence[str], seconds: float) -> Weight:
        made = dict(zip(self.keys, self._objects(_for_compiles(words), seconds), strict=False))
        shutil.rmtree(place := f"{self._place}/linked", ignore_errors=True)
        os.mkdir(place)
        binaries = [f"{place}/{number}" for number in range(len(self._links))]
        for binary, (command, keys) in zip(binaries, self._links, strict=True):
            aside = ["-o", binary, f"-Wl,-Map={binary}.map,--dependency-file={binary}.d"]
            given = [*self._with(command, [made[key] for key in keys]), *words, _CALL_GRAPH]
            limits = process.Limits(seconds, None)
            process.run([command.driver, *given, "-w", _LENIENT, *aside], limits, command.directory)
        shapes, sizes, zeroed = _shapes(f"{glob.escape(place)}/*.ci"), collections.Counter[str](), 0
        for file in (elf_file.ElfFile(files.read_bytes(path)) for path in binaries):
            for symbol in file.symbols(elf_file.SYMTAB):
                sizes[symbol.name.removesuffix(".cold")] += symbol.size
                is_stored = symbol.section <= 0 or symbol.section >= len(file.headers)
                if not is_stored and file.headers[symbol.section].type == elf_file.NOBITS:
                    zeroed += symbol.size
        live = {name: shape for name, shape in shapes.items() if name in sizes}
        size = linked.footprint(binaries)
        return Weight(size.flashed - size.padding, zeroed, {n: sizes[n] for n in live}, live)

    def _objects(self, words: tuple[str, ...], seconds: float) -> list[str]:
        """Those for the options that are kept stay, and the last trial's take the other place."""
        if words not in self._compiled:
            self._compiled = {w: made for w, made in self._compiled.items() if w == self._kept}
            taken = {os.path.basename(os.path.dirname(m[0])) for m in self._compiled.values()}
            flags = [*words, "-flto", "-fno-fat-lto-objects"]
            self._compiled[words] = self._compile(flags, seconds, min({"a", "b"} - taken))
        return self._compiled[words]

    def keep(self, words: Sequence[str]) -> None:
        self._kept = _for_compiles(words)

    def _with(self, command: gcc_commands.Command, made: Sequence[str]) -> list[str]:
        """A link's words with other objects. Those of an archive then keep its members out."""
        replaced = {os.path.realpath(p) for step in self.steps for p in (step.source, step.output)}
        words = list[str]()
        for at, word in enumerate(command.words):
            words += made if at == min(command.inputs) else ()
            path = os.path.realpath(os.path.join(command.directory, word))
            words += () if at in command.inputs and path in replaced else [word]
        return [*words, f"-flto={self._workers}", "-g0"]


def _for_compiles(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(word for word in words if not gcc_options.is_rule(word))


def of(
    steps: Sequence[Compile], built: Built, named: Sequence[str], scratch: str, workers: int
) -> list[Unit]:
    """For some compiles of a run, the largest first. Raises CannotSeeError."""
    links = [built.links[output] for output in named]
    in_lto = {each.unit for link in links for each in link.loaded if each.is_bitcode}
    linkage = Linkage([built.side(output).image for output in named])
    commands = collections.defaultdict(list)
    for step in steps:
        if step.key not in in_lto and step.key in linkage.roots:
            is_shared = step.source in built.run.grouped
            commands[(step.directory, *step.words[3:]) if is_shared else step.key].append(step)
    found: list[Unit] = [Files(each, linkage, scratch) for each in commands.values()]
    found.sort(key=lambda unit: -sum(linkage.sizes[key] for key in unit.keys))
    if together := [step for step in steps if step.key in in_lto]:
        outputs = [link.link.output for link in links if link.lto]
        found.insert(0, Links(together, built, outputs, scratch, workers))
    return found
