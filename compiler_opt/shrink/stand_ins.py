"""Lets lld stand in for a GNU linker's LTO while rules are searched for.

It gets the same bitcode, and keeps the same symbols of it. So it makes the same code, and can say
why. The plan is then built, guarded and measured with the user's own linker.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping

from compiler_opt import errors
from compiler_opt.builds import build_run, link_inputs, link_record, link_recorder
from compiler_opt.data import links
from compiler_opt.llvm import gcc, lto_plugin, toolchain
from compiler_opt.llvm.objects import elf_file
from compiler_opt.shrink.guards import guarded_build

_LENIENT = ("--unresolved-symbols=ignore-all", "--allow-multiple-definition", "--entry=0")


def for_corpus(
    built: guarded_build.Built, named: Mapping[str, str | None], scratch: str
) -> tuple[build_run.BuildRun, list[str]]:
    """The run that the tree holds, and its binaries, with lld's in place of each such link."""
    recorded, binaries = built.run.links, []
    for path, output in named.items():
        link = built.links.get(output or "")
        if link and link.lto and not link.link.is_lld and not _is_by_gcc(link):
            path = os.path.join(tempfile.mkdtemp(dir=scratch), os.path.basename(link.link.output))
            command = [_lld(built.run), *_arguments(link), "-o", path]
            records = os.path.dirname(link.link.place)  # These know which inputs the build made.
            link_recorder.Recorder(command, link.link.directory, records).link_aside()
            recorded = link_record.read_all(records)
            shutil.copyfile(recorded[-1].file("binary"), path)
        binaries.append(path)
    return built.run._replace(links=recorded), binaries


def _is_by_gcc(link: link_inputs.LinkInputs) -> bool:
    return any(gcc.LTO_SECTION in each.content for each in link.loaded if each.is_bitcode)


def _lld(run: build_run.BuildRun) -> str:
    clang = toolchain.inspect(run.of_clang().compiles[0].words[0])
    if not (lld := toolchain.companion(clang.path, "ld.lld")):
        raise errors.ToolchainError(
            f"a search under LTO needs lld beside clang. Debian has it in lld-{clang.release[0]}."
        )
    return lld


def _arguments(link: link_inputs.LinkInputs) -> list[str]:
    command = link.link.command
    plugin = next((at for at, word in enumerate(command) if lto_plugin.NAME in word), len(command))
    words = [w for w in command[plugin:] if w.startswith("-plugin-opt=") and "obj-path=" not in w]
    words += [word for word in command if word in ("-pie", "-shared", "--gc-sections")]
    for each in link.lto:
        symbols = elf_file.ElfFile(each.content).symbols(elf_file.SYMTAB)
        words += [f"--undefined={s.name}" for s in symbols if s.binding and s.section]
    for path in dict.fromkeys(each.file for each in link.all if each.is_bitcode):
        words.append(path if os.path.isfile(path) else link.link.inputs[path])
    return [*_LENIENT, links.STAND_IN, "--fat-lto-objects", *words]
