"""What a plan's flags may reach in one build: its sources and links, less what is to stay."""

from __future__ import annotations

import collections
import fnmatch
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import libraries, link_inputs
from compiler_opt.builds.build_run import Compile
from compiler_opt.llvm import gcc
from compiler_opt.shrink.flags import lto_limits
from compiler_opt.shrink.guards import guarded_build, sources
from compiler_opt.shrink.guards.repair import Fix, Repair
from compiler_opt.shrink.plan import build_flags, index, placement
from compiler_opt.shrink.plan import scope as scopes

# Where as many files have one level as another, the earlier here is taken for the build's own.
_LEVELS = ("-Oz", "-Os", "-O2", "-O1", "-O3")
_TARGET = re.compile(r"/(?:CMakeFiles/([^/]+)\.dir|([^/]+)\.p)/")
_DIRECTORIES_SEARCHED = 4


class BuildParts:
    """Flags are for the named binaries' links, and for the sources that go into those.

    `choices` has what the build asks for on purpose, as repairs, each with its reason. `gnu` has
    the links that keep GNU's linker, with what runs it.
    """

    def __init__(self, build: guarded_build.GuardedBuild, leave: Sequence[str]) -> None:
        shipped, self._leave = build.shipped, list(leave)
        self.has_headers = bool(shipped.run.headers)  # Precompiled ones.
        self._run, self.links, self.sources = shipped.run, shipped.links, build.sources
        self.named = [output for output in dict.fromkeys(build.named.values()) if output]
        self.units = {output: link_inputs.units_of(self.links, output) for output in self.links}
        self.outside_symbols = {
            output: shipped.side(output).image.externals
            for output in self.named
            if build.limits.enabled
        }
        self._firmwares = [o for o in self.outside_symbols if not shipped.side(o).image.is_hosted]
        self._by_clang = {os.path.basename(job.output or "") for job in self._run.driver_jobs}
        self.gnu = {output: kind for output in self.named if (kind := self._gnu_kind(output))}
        steps = [step for step in self._run.compiles if not step.source.endswith((".s", ".S"))]
        self.compiles = {step.key: step for step in steps if step.key in build.sources}
        self.has_clang = {bool(step.gcc) for step in self.compiles.values()} != {True}
        counts = collections.Counter(scopes.level(step.words) for step in self.compiles.values())
        self.level = max([*_LEVELS, *sorted(counts)], key=counts.__getitem__)
        if self._run.headers:
            users = (s for s in steps if any(word.startswith("-include") for word in s.words))
            self.compiles |= {step.key: step for step in (*self._run.headers, *users)}
        # Under our LTO, a library of the user's must still link without it.
        own_lto = {key for key, step in self.compiles.items() if step.lto}
        self._archived = libraries.archived(self._run) - own_lto
        self.choices = dict([*self._of_sources(), *self._of_links(), *self._left()])

    @property
    def has_lto(self) -> bool:
        """Whether no flag of ours could bring a file into LTO that is not in it as shipped."""
        is_linked_so = all(self.links[output].lto for output in self.named)
        return is_linked_so and all(step.lto for step in self.open_to("lto"))

    def _gcc_of(self, output: str) -> str:
        """The release of the gcc that runs a link, if gcc also compiles for it."""
        steps = (step for step in self._run.compiles if step.key in self.units[output])
        driver = self.links[output].link.gcc
        return gcc.release(driver) if driver and any(step.gcc for step in steps) else ""

    def _gnu_kind(self, output: str) -> str:
        """lld takes the place only of a linker that clang runs, and that reads no script."""
        each = self.links[output]
        if self._gcc_of(output):
            return scopes.GCC
        if each.link.is_lld:
            return ""
        if os.path.basename(output) in self._by_clang:
            return scopes.CLANG if each.script else ""
        return scopes.GCC if each.link.gcc else scopes.LD

    def _of_sources(self) -> Iterator[tuple[Repair, str]]:
        has_lto = 2 * sum(bool(step.lto) for step in self.compiles.values()) > len(self.compiles)
        processors = collections.Counter(source.processor for source in self.sources.values())
        loaded = (each for output in self.named for each in self.links[output].loaded)
        contents = {each.unit: each.content for each in loaded if each.unit in self.compiles}
        for key, step in self.compiles.items():
            source = self.sources.get(key) or sources.Source("")
            firmwares = [self.links[o] for o in self._firmwares if key in self.units[o]]
            if step.gcc and int(step.gcc.partition(".")[0]) < gcc.OLDEST:
                yield Repair(Fix.WITHOUT, key, scopes.ALL), f"gcc {step.gcc} is too old"
            elif (level := scopes.level(step.words)) != self.level:
                yield Repair(Fix.WITHOUT, key, "level"), f"it is built with {level}"
                yield Repair(Fix.WITHOUT, key, "lto"), f"it is built with {level}"
            elif step.lto:
                pass
            elif has_lto or "-fno-lto" in step.words:
                yield Repair(Fix.WITHOUT, key, "lto"), "it is built with -fno-lto"
            elif step.gcc and self.has_clang:
                yield Repair(Fix.WITHOUT, key, "lto"), "gcc cannot take part in clang's LTO"
            elif flag := lto_limits.forgotten_flag(step, source, firmwares):
                yield Repair(Fix.WITHOUT, key, "lto"), f"LTO would forget its {flag}"
            elif source.processor not in ([*dict(processors.most_common(1))][0], frozenset()):
                yield Repair(Fix.WITHOUT, key, "lto"), "it is built for another processor than most"
            for name, is_exposed in lto_limits.named_by_assembly(source, contents.get(key, b"")):
                for group in ("lto", "level") if is_exposed else ("lto",):
                    yield Repair(Fix.WITHOUT, key, group), f"its assembly names {name}"
            if "-mno-save-restore" in step.words:
                yield Repair(Fix.WITHOUT, key, "save-restore"), "it is built with -mno-save-restore"
            if {"-fno-function-sections", "-fno-data-sections"} & {*step.words}:
                yield Repair(Fix.WITHOUT, key, "sections"), "it asks for no sections of its own"

    def _of_links(self) -> Iterator[tuple[Repair, str]]:
        for output, each in self.links.items():
            name, words = os.path.basename(output), each.link.command
            for flag, refusal in (("gc-sections", "--no-gc-sections"), ("icf", "--icf=none")):
                if {refusal, refusal[1:]} & {*words}:
                    yield Repair(Fix.LINK_WITHOUT, name, flag), f"it is linked with {refusal}"
            takes_bitcode = each.link.is_lld or name in self._by_clang and not each.script
            if not self.has_clang:
                takes_bitcode = any(word.endswith(gcc.LTO_PLUGIN) for word in words)
                takes_bitcode &= not each.link.is_lld
            may_load_plugin = self.has_clang and output in self.named
            if not may_load_plugin and (each.link.is_partial or not takes_bitcode):
                for unit in self.units[output] & self.compiles.keys():
                    yield (
                        Repair(Fix.WITHOUT, unit, "lto"),
                        f"the link of {name} cannot take bitcode",
                    )

    def _left(self) -> Iterator[tuple[Repair, str]]:
        holders = collections.defaultdict(set)  # By unit, the names of its archives and binaries.
        for output, each in self.links.items():
            for unit in self.units[output]:
                holders[unit].add(os.path.basename(output))
            for member in filter(lambda member: member.name.endswith(")"), each.all):
                holders[member.unit].add(os.path.basename(member.name.rpartition("(")[0]))
        for pattern in self._leave:
            links = [os.path.basename(o) for o in self.links if _matches(pattern, _target_names(o))]
            steps = [
                step
                for step in self._run.compiles
                if _matches(pattern, _names(step, holders[step.key]))
            ]
            if not links and not steps:
                raise errors.Error(
                    f"--leave {pattern} matches no source and no target of this build. Correct it, "
                    "or take it out of `leave` in the plan's plan.json."
                )
            reason = f"--leave {pattern} names it"
            yield from ((Repair(Fix.LINK_WITHOUT, name, scopes.ALL), reason) for name in links)
            yield from ((Repair(Fix.WITHOUT, step.key, scopes.ALL), reason) for step in steps)

    def choices_against(self, flags: Iterable[str]) -> dict[Repair, str]:
        """Those that keep something from some flags, or from rules."""
        groups = {scopes.ALL, "level", *map(build_flags.group_of, flags)}
        return {choice: why for choice, why in self.choices.items() if choice.what in groups}

    def open_to(self, group: str) -> list[Compile]:
        """The compiles that may get the flags of a group."""
        return [
            step
            for key, step in self.compiles.items()
            if not {Repair(Fix.WITHOUT, key, group), Repair(Fix.WITHOUT, key, scopes.ALL)}
            & self.choices.keys()
        ]

    def links_open_to(self, group: str) -> list[link_inputs.LinkInputs]:
        """Likewise."""
        return [
            self.links[output]
            for output in self.named
            if all(
                Repair(Fix.LINK_WITHOUT, os.path.basename(output), each) not in self.choices
                for each in (group, scopes.ALL)
            )
        ]

    def left_sources(self) -> set[str]:
        """Those that are to get no rules."""
        free = {step.source for step in self.open_to("level")}
        return ({step.source for step in self._run.compiles} - free) | self._run.grouped

    def scope(
        self,
        repairs: Set[Repair],
        accepted: Iterable[str] = (),
        options: Mapping[str, tuple[str, ...]] = {},
    ) -> scopes.Scope:
        """For a plan, with the choices, some repairs, and gcc's options by compile or link."""
        named = collections.defaultdict(list)
        for repair in sorted({*repairs, *self.choices}):
            named[repair.kind, repair.target].append(repair.what)
        reached = {step.source for step in self.compiles.values()}
        # A source may be compiled for another binary too, which must be told apart.
        steps = [*self._run.compiles, *self._run.headers]
        root = os.path.commonpath([step.directory for step in steps])
        by_name = {_object_name(step, root): step for step in steps if step.source in reached}
        paths = {
            name: placement.Paths(step.source, os.path.join(root, name))
            for name, step in by_name.items()
        }
        places = placement.place(paths, []).modules if paths else {}
        rows = [
            scopes.Source(
                places[name].entry.object,
                places[name].entry.source,
                places[name].entry.is_loose,
                _configuration(step),
                tuple(named[Fix.WITHOUT, step.key]) if step.key in self.compiles else (scopes.ALL,),
                noinline=tuple(named[Fix.NOINLINE, step.key]),
                is_interposable=bool(named[Fix.INTERPOSABLE, step.key]),
                inline=tuple(named[Fix.INLINE, step.key]),
                hot=tuple(named[Fix.HOT, step.key]),
                held=tuple(named[Fix.HOLD, step.key]),
                is_fat=step.key in self._archived
                or (not step.gcc and any(step.key in self.units[o] for o in self.gnu)),
                gcc=step.gcc,
                has_lto=bool(step.gcc and step.lto),
                options=options.get(step.key, ()),
            )
            for name, step in by_name.items()
        ]
        kinds = Fix.LINK_WITHOUT, Fix.KEEP_SECTION, Fix.KEEP_SYMBOL, Fix.LINK_NOINLINE, Fix.WALL
        binaries = [
            scopes.Binary(name, *(tuple(named[kind, name]) for kind in kinds))._replace(
                linker=self.gnu.get(output, ""),
                takes_fat=output not in self.gnu and bool(self._archived & self.units[output]),
                gcc=self._gcc_of(output),
                options=options.get(output, ()),
            )
            for name, output in sorted(
                {os.path.basename(each): each for each in self.named}.items()
            )
        ]
        rows.sort(key=lambda row: (row.source, row.object))
        return scopes.Scope(rows, binaries, self._cmake(), self._leave, sorted(accepted))

    def beyond_cmake(self) -> list[str] | None:
        """The sources that are not of the binaries' CMake project. None if they have none."""
        tops = {_cmake_cache(self.links[output].link.directory) for output in self.named}
        steps = list(self.compiles.values())
        if "" in tops or not any("/CMakeFiles/" in step.output for step in steps):
            return None
        outside = (
            s
            for s in steps
            if "/CMakeFiles/" not in s.output or _cmake_cache(s.directory) not in tops
        )
        return sorted({os.path.basename(step.source) for step in outside})

    def _cmake(self) -> dict[str, str]:
        """As plan.cmake works them out."""
        steps = [step for step in self.compiles.values() if "/CMakeFiles/" in step.output]
        path = _cmake_cache(self.links[self.named[0]].link.directory) if self.named else ""
        if not (
            step := next((s for s in steps if path and _cmake_cache(s.directory) == path), None)
        ):
            return {"level": self.level}
        cache = dict(re.findall(r"^(\w+):\w+=(.*?)\r?$", files.read_text(path, errors.Error), re.M))
        chosen = re.search(r'CMAKE_INTDIR="(\w+)"', " ".join(step.words))
        kind = chosen[1] if chosen else cache.get("CMAKE_BUILD_TYPE", "")
        keys = [f"CMAKE_{n}_FLAGS{end}" for end in ("", f"_{kind.upper()}") for n in ("C", "CXX")]
        levels = re.findall(
            r" (-O[a-z0-9]*)", " ".join(["", *(cache.get(key, "") for key in keys)])
        )
        return {"type": kind, "level": "".join(levels[-1:])}


def _cmake_cache(directory: str) -> str:
    """The nearest above a directory."""
    caches = (str(each / "CMakeCache.txt") for each in pathlib.Path(directory, "-").parents)
    return next(filter(os.path.isfile, caches), "")


def repairs_of(scope: scopes.Scope | None, compiles: Iterable[Compile]) -> set[Repair]:
    """Those that a stored plan makes in a build, with its choices."""
    if scope is None:
        return set()
    made = {Repair(Fix.LINK_WITHOUT, each.name, g) for each in scope.binaries for g in each.without}
    for step in compiles:
        source = index.look_up(scope.sources, step.source, step.output)
        made |= {
            Repair(Fix.WITHOUT, step.key, g) for g in (source.without if source else [scopes.ALL])
        }
        if source:
            made |= {Repair(Fix.NOINLINE, step.key, name) for name in source.noinline}
            made |= {Repair(Fix.INLINE, step.key, name) for name in source.inline}
            made |= {Repair(Fix.HOLD, step.key, name) for name in source.held}
            if source.is_interposable:
                made.add(Repair(Fix.INTERPOSABLE, step.key))
    return made


def _configuration(step: Compile) -> str:
    """Clang's record of a command ends with the target that it settled on."""
    targets = [at for at, word in enumerate(step.words) if word.startswith("--target=")]
    return scopes.configuration([w for at, w in enumerate(step.words) if at not in targets[-1:]])


def _object_name(step: Compile, root: str) -> str:
    stem = os.path.splitext(os.path.relpath(step.source, step.directory))[0]
    output = os.path.join(step.directory, f"{stem}.o") if step.is_temporary else step.output
    return os.path.relpath(output, root)


def _target_names(path: str) -> list[str]:
    name = os.path.basename(path)
    return [name, name.partition(".")[0], name.partition(".")[0].removeprefix("lib")]


def _names(step: Compile, holders: Iterable[str]) -> list[str]:
    """Every ending of its source's path and of each directory above that, and its targets."""
    parts = step.source.split("/")
    inside = len(os.path.commonpath([step.source, os.getcwd()]).rstrip("/").split("/"))
    paths = [
        "/".join(parts[start:end])
        for end in range(min(inside + 1, len(parts)), len(parts) + 1)
        for start in range(end)
    ]
    targets = [name for pair in _TARGET.findall(step.output) for name in pair if name]
    return [*paths, *targets, *(name for holder in holders for name in _target_names(holder))]


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, os.path.normpath(pattern)) for name in names)


def describe_choices(choices: Mapping[Repair, str]) -> list[str]:
    """One line for each reason."""
    targets = collections.defaultdict(set)
    for repair, reason in choices.items():
        targets[reason].add(os.path.basename(repair.target))
    return [f"{', '.join(sorted(names))}: {reason}" for reason, names in targets.items()]
