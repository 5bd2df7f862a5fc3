"""Runs the user's build so that its binaries can be read, and holds one run against another."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files, identity, progress, results
from compiler_opt.binary.bounds import Bounds
from compiler_opt.binary.image import CannotSeeError, Image
from compiler_opt.builds import build_run, interposer, link_inputs, source_watch, user_build
from compiler_opt.llvm import gcc, objects, toolchain
from compiler_opt.llvm.objects import archive
from compiler_opt.shrink.guards import (
    constructors,
    copies,
    handlers,
    hardening,
    meaning,
    placement,
    processor,
    roots,
    settings,
    sources,
    stack,
    start_up,
    turns,
)
from compiler_opt.shrink.guards.comparison import Comparison, Side, Violation
from compiler_opt.shrink.guards.repair import Repair
from compiler_opt.shrink.guards.source_calls import SourceProgram
from compiler_opt.shrink.guards.stack_budget import StackBudget
from compiler_opt.shrink.screen import kept_names, screen

CANNOT_SEE = "sight"
_AGAINST_MARKS = re.compile(r"--?orphan-handling(?!=place)|-frecord-(command-line|gcc-switches)")
Guard = Callable[[Comparison], Iterable[Violation]]
ALL: Sequence[Guard] = (
    placement.check,
    start_up.check,
    copies.check,
    roots.check,
    constructors.check,
    meaning.check,
    hardening.check,
    processor.check,
    handlers.check,
    stack.check,
    turns.check,
)


class PlanFacts(NamedTuple):
    """What the guards are told of a trial's plan."""

    repairs: Set[Repair] = frozenset()
    accepted: Set[str] = frozenset()  # Violations that the user has overruled, in words.
    changes_code: bool = True
    without_rules: Built | None = None  # The run that had all of the plan but its rules.


class Built:
    """One run of the build. Its links are by their outputs, and the last to write one counts."""

    def __init__(
        self, run: build_run.BuildRun, directory: str, compiles: Sequence[build_run.Compile]
    ) -> None:
        self.run, self._directory = run, directory
        self.is_whole = True  # Unless some of its compiles were spared.
        origins = link_inputs.Origins(compiles)
        self.links = {link.output: link_inputs.LinkInputs(link, origins) for link in run.links}
        self._sides: dict[str, Side] = {}

    def side(self, output: str) -> Side:
        """Raises CannotSeeError."""
        if output not in self._sides:
            self._sides[output] = Side(Image.of_link(self.links[output]))
        return self._sides[output]

    def digest(self, output: str) -> str:
        return files.digest(self.links[output].link.file("binary"))

    def link_of(self, binary: str) -> str | None:
        """The link that made a file, which the build may have copied or moved since."""
        if (real := os.path.realpath(binary)) in self.links:
            return real
        wanted = files.digest(binary)
        return next((output for output in self.links if self.digest(output) == wanted), None)

    @property
    def overflow(self) -> str:
        """What did not fit its memory, in words. Such a binary was linked only to be measured."""
        return ", and ".join(
            f"{os.path.basename(output)} is {f'{count:,} bytes ' if count else ''}"
            f"too large for {region}"
            for output, each in self.links.items()
            for region, count in each.link.overflow.items()
        )

    def discard(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)


class GuardedBuild:
    """`scratch` must last as long as this. `shipped` is the run that `start` makes."""

    def __init__(
        self, user: user_build.UserBuild, scratch: str, limits: settings.Guards, keep: Sequence[str]
    ) -> None:
        self.user, self.limits, self.keep = user, limits, keep
        self._scratch, self._numbers = scratch, itertools.count()
        self._interposing = interposer.environment(scratch)
        self.seconds, self.wants_marks = 0.0, True
        self.status: Callable[[], str] = str  # For the end of a line of progress.
        self._compiles: Sequence[build_run.Compile] = ()
        files.write_atomically(started := os.path.join(scratch, "started"), b"")
        self._watching = functools.partial(source_watch.SourceWatch, started=started)
        self._watch = self._watching([], [])

    def start(self, variables: Mapping[str, str] | None = None) -> Built:
        """Builds with no plan. Raises BuildError."""
        self.shipped = self.build(None, "as shipped", variables)
        self._compiles = [step for step in self.shipped.run.compiles if not step.is_temporary]
        readable = filter(objects.is_elf, filter(os.path.isfile, self.user.binaries))
        self.named = {path: self.shipped.link_of(path) for path in readable}
        return self.shipped

    def read_shipped(self) -> None:
        """Follows `start`, before any other build. Raises unless the named binaries can be read."""
        for path, output in self.named.items():
            if path in self.shipped.run.untouched:
                raise errors.Error(
                    f"--build_command left {path} as it was. It must recompile everything, as with "
                    "--clean-first or make -B."
                )
            try:
                if output is None:
                    raise CannotSeeError(
                        "no linker was seen to make it. Name the linker's own output. Away from "
                        "glibc, or if the build clears LD_PRELOAD, link with -fuse-ld=lld"
                    )
                if self.limits.enabled:
                    self.shipped.side(output)
            except CannotSeeError as error:
                if self.limits.enabled:
                    raise errors.Error(f"{path} cannot be guarded, since {error}.") from None
        if self.limits.enabled and self.limits.max_stack:
            sides = map(self.shipped.side, filter(None, self.named.values()))
            roots = (root.name for side in sides for root in side.graph.roots)
            StackBudget(self.limits.max_stack).require_matches(roots)
        self.sources = self._read_sources()
        self._program = SourceProgram(self.sources)
        run = self.shipped.run
        paths = [path for source in self.sources.values() for path in source.paths]
        paths += [path for link in run.links for path in link.inputs]
        places = {
            p for step in run.compiles for p in (step.directory, os.path.dirname(step.source))
        }
        self._watch = self._watching(paths, {os.getcwd(), *places})

    @property
    def takes_marks(self) -> bool:
        """Whether a section more in each object leaves the build as it is."""
        words = [word for each in self.shipped.links.values() for word in each.link.command]
        words += [word for step in self.shipped.run.compiles for word in step.words]
        return self.wants_marks and not any(map(_AGAINST_MARKS.match, words))

    def environment(self, plan_path: str | None) -> dict[str, str]:
        """What makes the build use a plan."""
        plan = os.path.abspath(plan_path) if plan_path else ""
        return {**self._interposing, **self.user.environment, "COMPILER_OPT_PLAN": plan}

    def build(
        self, plan_path: str | None, what: str, variables: Mapping[str, str] | None = None
    ) -> Built:
        """Raises BuildError."""
        progress.say(f"Building {what}{self.status()}")
        user, started = self.user, time.monotonic()
        environment = {**self.environment(plan_path), **(variables or {})}
        directory = os.path.join(self._scratch, f"build{next(self._numbers)}")
        try:
            run = build_run.run(
                user.command, user.binaries, directory, environment, seconds=user.seconds
            )
        finally:
            self._watch.check()
        self.seconds = time.monotonic() - started
        return Built(run, directory, [*self._compiles, *run.compiles])

    def _read_sources(self) -> dict[str, sources.Source]:
        """Of the compiles that feed the named binaries, and so may get a plan's flags."""
        links = self.shipped.links
        units = {
            u for name in self.named.values() if name for u in link_inputs.units_of(links, name)
        }
        steps = {step.key: step for step in self.shipped.run.compiles if step.key in units}
        return sources.read(list(steps.values()))

    def fingerprint(self) -> str:
        """Changes with anything that a verdict on a trial depends on, other than its flags."""
        links = []
        for output, each in sorted(self.shipped.links.items()):
            words = [
                link_inputs.stable_name(w) if w.endswith(".o") else w for w in each.link.command
            ]
            # Another linker or other flags may take members that this link did not.
            others = [path for path in each.link.inputs.values() if archive.is_archive(path)]
            members = (m.read() for path in others for m in archive.members(path))
            contents = [*members, *(loaded.content for loaded in each.loaded)]
            links += [
                [word for word in words if "-plugin-opt=-fresolution" not in word],
                sorted(each.script_texts.items()),
                # gcc's objects for LTO have random names in them, and their sources stand for them.
                sorted(zlib.crc32(each) for each in contents if gcc.LTO_SECTION not in each),
                [self.shipped.digest(output), toolchain.inspect(each.link.command[0]).identity],
            ]
        digests = sorted((key, source.digest) for key, source in self.sources.items())
        return identity.fingerprint(links, digests, dataclasses.asdict(self.limits), [*self.keep])

    def known(self, built: Built | None) -> screen.Known:
        """What a search for rules needs to know of a run's binaries. Raises CannotSeeError."""
        placed, replaceable, recursive = set[str](), set[str](), set[str]()
        for output in filter(None, self.named.values()) if self.limits.enabled else ():
            side = (built or self.shipped).side(output)
            placed |= {name for a in placement.placed(side) if a.is_code for name in a.names}
            fragile = [f.atom for f in (*copies.movable(side), *handlers.found_in(side)) if f.atom]
            placed |= {name for atom in (*fragile, *hardening.wipes(side)) for name in atom.names}
            replaceable |= {atom.name for atom in meaning.interposable(side.image)}
            replaceable |= side.image.wrapped
            recursive |= turns.recursive_names(side.graph, side.source_calls(self._program))
        return screen.Known(placed, replaceable, recursive)

    def depths(self, trial: Built) -> list[results.StackDepth]:
        """For each named program whose frames can be read."""
        rows: list[results.StackDepth] = []
        for output in filter(None, self.named.values()):
            with contextlib.suppress(CannotSeeError):
                sides = [built.side(output) for built in (self.shipped, trial)]
                starts = [(side, side.start) for side in sides if side.start]
                direct = [stack.direct(side.graph, start) for side, start in starts]
                if len(starts) == len(sides) and any(direct):
                    bounds = (Bounds(side.image, side.graph).of(start) for side, start in starts)
                    most = [bound.most for bound in bounds]
                    name, root = os.path.basename(output), starts[0][1].name
                    rows.append(results.StackDepth(name, root, direct, most))
        return rows

    def violations(self, trial: Built, facts: PlanFacts) -> list[Violation]:
        """In every binary that differs from the shipped one."""
        broken = []
        for path in (path for path, link in self.named.items() if link is None):
            detail = "cannot be guarded, since no linker was seen to make it"
            broken.append(Violation(CANNOT_SEE, os.path.basename(path), detail, binary=path))
        for output in self.shipped.links:
            try:
                more = list(self._compare(output, trial, facts))
            except CannotSeeError as error:
                detail = f"cannot be guarded, since {error}"
                more = [Violation(CANNOT_SEE, os.path.basename(output), detail)]
            broken += [violation._replace(binary=output) for violation in more]
        broken = [v for v in broken if {str(v), v.detail}.isdisjoint(facts.accepted)]
        accept = self.limits.accept
        broken = [
            v for v in broken if v.guard == screen.KEEP or not kept_names.matches(v.name, accept)
        ]
        return broken if self.limits.enabled else [v for v in broken if v.guard == screen.KEEP]

    def _compare(self, output: str, trial: Built, facts: PlanFacts) -> Iterator[Violation]:
        if self.shipped.links[output].link.is_partial:
            return  # It is judged as part of the binary that it goes into.
        if output not in trial.links:
            if not self.sources.keys().isdisjoint(link_inputs.units_of(self.shipped.links, output)):
                raise CannotSeeError("the build did not link it this time")
            return

        def pair(before: Built, is_for_rules: bool) -> Comparison:
            return Comparison(
                before.side(output),
                trial.side(output),
                self.limits,
                self.keep,
                self.sources,
                self._program,
                facts.repairs,
                has_same_code=not facts.changes_code,
                is_for_rules=is_for_rules,
                shipped=self.shipped.side(output),
            )

        if self.shipped.digest(output) != trial.digest(output):
            comparison = pair(self.shipped, False)
            for guard in ALL if self.limits.enabled else [hardening.kept]:
                yield from guard(comparison)
        before = facts.without_rules
        if before and output in before.links and before.digest(output) != trial.digest(output):
            comparison = pair(before, True)
            yield from (*stack.check(comparison), *turns.check(comparison))
