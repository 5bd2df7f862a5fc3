"""Loads the bitcode that -fembed-bitcode=all leaves in objects and static archives."""

from __future__ import annotations

import functools
import os

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds.extract.inventory import Candidate, Command, Inventory, Skipped
from compiler_opt.llvm import cc1, input_files, objects
from compiler_opt.llvm.objects import archive


def load(paths: list[str], root: str, clang: str | None, inventory: Inventory) -> None:
    seen: set[int] = set()

    def add(name: str, member: archive.Member, output: str | None) -> None:
        try:
            content = member.read()
            fingerprint = hash(_embedded_module(content, member.name))
            size = objects.text_size_of(content, member.name)
        except errors.Error as error:
            inventory.skipped.append(Skipped(name, str(error)))
            return
        if output or fingerprint not in seen:
            seen.add(fingerprint)
            write = functools.partial(_copy, member, clang)
            inventory.candidates.append(Candidate(name, write, None, output, lambda: size))

    # Objects come first, so that their copies in archives are the ones left out.
    for suffixes in ((".o", ".obj", ".lo"), (".a",)):
        for path in (path for path in paths if path.endswith(suffixes)):
            name = os.path.relpath(path, root)
            try:
                if archive.is_archive(path):
                    for member in archive.members(path):
                        add(f"{name}/{member.name}", member, None)
                else:
                    add(name, archive.Member(name, path), path)
            except errors.ObjectError as error:
                inventory.skipped.append(Skipped(path, str(error)))


def _embedded_module(content: bytes, name: str) -> tuple[bytes, bytes]:
    if content.startswith(input_files.BITCODE):
        raise errors.CorpusError("it is an -flto object; extract with --build_command and --binary")
    if not objects.is_object(content):
        raise errors.CorpusError("it is not an ELF or Mach-O object")
    module = objects.embedded_module(content, name)
    if not module or not module[0]:
        raise errors.CorpusError(
            "it has no embedded bitcode; build with -Xclang -fembed-bitcode=all"
        )
    return module


def _copy(member: archive.Member, clang: str | None, stem: str) -> Command:
    bitcode, command = _embedded_module(member.read(), member.name)
    files.write_atomically(stem + ".bc", bitcode)
    arguments = [os.fsdecode(argument) for argument in command.split(b"\0")]
    places = (
        cc1.value_of(arguments, f"-f{kind}-compilation-dir") for kind in ("coverage", "debug")
    )
    known = [place for place in places if place and os.path.isabs(place) and os.path.isdir(place)]
    return Command(clang, arguments, known[0] if known else os.path.dirname(member.path))
