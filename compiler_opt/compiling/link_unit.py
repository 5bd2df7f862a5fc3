"""A trial under LTO: a whole link, with settings before it and in it."""

from __future__ import annotations

import dataclasses
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler_opt.base import files
from compiler_opt.compiling import (
    compiled,
    marks,
    module_compiler,
    module_unit,
    outlined,
    rules,
    setting,
)
from compiler_opt.compiling.setting import Scope, Setting, Settings
from compiler_opt.data import links
from compiler_opt.llvm import link_output, lld, llvm_options, objects, process, remarks
from compiler_opt.llvm.objects import padding, versions
from compiler_opt.llvm.objects.parts import SymbolTable

_VARIANTS_KEPT = 3
_OF_A_PLAN = (
    llvm_options.MARK,
    "-forceattrs-csv-path=",
    "-inline-cost-full",
    "passes=forceattrs,",
    f"/{marks.SCRIPTS}{marks.RULES}-",
)
_HAS_ENDING = re.compile(r"passes=forceattrs,\w+<O\d>,")


class _Prelinked(NamedTuple):
    bitcode: bytes
    code: compiled.CompiledModule


# In each worker, by link and module: the plain object, and those of the latest rules.
_prelinked: dict[tuple[str, str], dict[frozenset[tuple[Setting, int]], _Prelinked]] = {}


def passes_for(link: links.StoredLink) -> str:
    """The link's own pipeline, with the pass that reads rules in front."""
    return f"forceattrs,{lld.own_passes(link.lto, link.arguments())}"


def without_plan(link: links.StoredLink) -> links.StoredLink:
    """Takes out the flags that a plan added, if the link was recorded under one."""
    options = tuple(filter(lambda option: not _is_a_plans(" ".join(option)), link.options))
    if any(word.endswith((":noinline", ":noprofile")) for option in options for word in option):
        options += ((f"--lto-newpm-passes={passes_for(link)}",),)  # A repair needs them.
    words = link.arguments()
    has_plan = any(llvm_options.MARK in word or _HAS_ENDING.search(word) for word in words)
    return dataclasses.replace(link, options=options) if has_plan else link


def _is_a_plans(option: str) -> bool:
    return any(sign in option for sign in _OF_A_PLAN) or option.endswith(
        tuple(llvm_options.REASONS)
    )


@dataclasses.dataclass(frozen=True)
class LinkUnit:
    """A stored link, run under settings. `modules` has the files of those that may get rules."""

    link: links.StoredLink
    compiler: module_compiler.ModuleCompiler
    modules: Mapping[str, Sequence[str]]
    passes: str = ""  # Empty if the link itself cannot take rules.
    plain_data_size: int = 0
    plain_text_size: int = 0
    has_ruled_inputs: bool = False  # Then every module is compiled again, even with no rules.
    # For each module: the functions whose rules before the link it gets, those whose attributes it
    # gets, and what a plain compile of it decides.
    callees: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    defined: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    plain_parts: Mapping[str, compiled.CompiledModule] = dataclasses.field(default_factory=dict)

    def measure(self, settings: Settings, seconds: float | None = None) -> compiled.CompiledModule:
        return self.run(settings, seconds)[0]

    def linked_modules(self) -> set[str]:
        """The link's modules, less the members of archives that it does not take."""
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            command = [*self.link.command(), "--trace", "--lto-O0", "--plugin-opt=emit-llvm"]
            command += ["-o", f"{directory}/binary"]
            done = process.run(command, self.compiler.limits, self.link.directory)
        taken = set(os.fsdecode(bytes(done.stdout)).split("\n"))
        return {name for name, path in self.link.modules.items() if path in taken}

    def plain_part(self, name: str) -> compiled.CompiledModule:
        """What a module's compile decides with no rules."""
        return self._prelink(name, {}).code

    def live_callees(self, plain: compiled.CompiledModule) -> dict[str, frozenset[str]]:
        """What each module calls from code that reaches the binary. No other need be recompiled."""
        live = compiled.hosts(plain)
        return {
            name: frozenset(
                call.callee
                for caller, calls in self.plain_parts[name].calls.items()
                if caller in live
                for call in calls
            )
            for name in self.modules
        }

    def run(
        self, settings: Settings, seconds: float | None = None, *, spelled_out: bool = False
    ) -> tuple[compiled.CompiledModule, SymbolTable, int]:
        """The code that the link made, the binary, and the bytes of its initialised data.

        `spelled_out` names the passes, as rules in the link do, even if there are none.
        """
        limits = self.compiler.limits._replace(seconds=seconds and seconds + 60)
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            replaced, parts, has_before = dict[str, str](), [], False
            for name in self.modules:
                own = self.for_module(name, settings)
                has_before |= any(key.function for key in own)
                if own or self.has_ruled_inputs:
                    bitcode, code = self._prelink(name, own)
                    replaced[name] = os.path.join(directory, f"{len(replaced)}.bc")
                    files.write_atomically(replaced[name], bitcode)
                parts.append(code if own else self.plain_parts[name])
            in_link = setting.in_scope(settings, Scope.UNIT)
            path, content, chosen = module_unit.write_settings(directory, in_link)
            flags = rules.link_flags(path, content, chosen, self.passes, has_before)
            flags += [f"--lto-newpm-passes={self.passes}"] if spelled_out else []
            flags += [*link_output.flags(directory), "-o", f"{directory}/binary"]
            started = time.monotonic()
            process.run([*self.link.command(replaced), *flags], limits, self.link.directory)
            took = time.monotonic() - started
            code = dataclasses.replace(_read(directory, parts, not settings), seconds=took)
            if self.link.is_stand_in:
                _move_before_link(code)
            image, data_size = objects.symbol_table(flags[-1]), objects.data_size(flags[-1])
            fill, code.versions = padding.of(flags[-1]), versions.of_imports(flags[-1])
        growth = max(data_size - self.plain_data_size, 0) - fill
        growth += max(image.text_size - self.plain_text_size, 0) if fill and settings else 0
        code.linked = compiled.LinkedSize(image.text_size, image.text_size + growth)
        return code, image, data_size

    def for_module(self, name: str, settings: Settings) -> dict[Setting, int]:
        """The settings that a module's own compile gets, before the link."""
        callees, defined = self.callees.get(name, ()), self.defined.get(name, ())
        if self.link.is_stand_in:  # A rule reaches the link on its function's definition.
            callees = frozenset((*callees, *defined))
        own = {
            key: value
            for key, value in settings.items()
            if key.llvm_option or key.function in (defined if key.changes else callees)
        }
        return setting.in_scope(own, Scope.BEFORE_LINK)

    def _prelink(self, name: str, settings: Settings) -> _Prelinked:
        variants = _prelinked.setdefault((self.link.directory, name), {})
        if (variant := variants.pop(key := frozenset(settings.items()), None)) is None:
            with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
                command = self.compiler.prelink_command(self.modules[name], self.link.lto)
                command += [*remarks.flags(f"{directory}/records"), "-o", f"{directory}/o"]
                command += rules.flags(*module_unit.write_settings(directory, settings))
                process.run(command, self.compiler.limits)
                records = link_output.records(directory)
                code = compiled.from_records({}, records, is_plain=not settings)
                _move_before_link(code)
                variant = _Prelinked(files.read_bytes(f"{directory}/o"), code)
        variants[key] = variant
        for old in [*filter(None, variants)][:-_VARIANTS_KEPT]:
            del variants[old]
        return variant


def _move_before_link(code: compiled.CompiledModule) -> None:
    for calls in code.calls.values():
        calls[:] = (call._replace(scope=Scope.BEFORE_LINK) for call in calls)


def _read(
    directory: str, before: Sequence[compiled.CompiledModule], is_plain: bool
) -> compiled.CompiledModule:
    """All the link's objects and records as one module, with the calls decided before it."""
    pieces, records = link_output.pieces(directory), link_output.records(directory)
    code = compiled.from_records(outlined.shared_out(pieces), records, is_plain=is_plain)
    seen = set()  # Each module has its own copy of an inline function.
    for part in before:
        for caller, calls in part.calls.items():
            if (key := (caller, *calls)) not in seen:
                seen.add(key)
                code.calls.setdefault(caller, []).extend(calls)
        for caller, callees in part.callees.items() if is_plain else ():
            code.callees[caller] = list(dict.fromkeys([*code.callees.get(caller, ()), *callees]))
    return code
