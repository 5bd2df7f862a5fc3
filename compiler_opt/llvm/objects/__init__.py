"""Reads object files and binaries: ELF and Mach-O in full, WebAssembly for its size.

Tuning reads an object after every compile. pyelftools takes longer over one with a section
per function than clang takes to make it, so these readers unpack only what is needed.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import process
from compiler_opt.llvm.objects import elf, macho, wasm
from compiler_opt.llvm.objects.parts import Piece, Section, SymbolTable

_READERS = {b"\x7fELF": elf.Elf, b"\xcf\xfa\xed\xfe": macho.MachO, b"\xce\xfa\xed\xfe": macho.MachO}


def is_object(data: bytes) -> bool:
    """Whether a file starts as one of the formats that are read here."""
    return data[:4] in _READERS or data[:4] == wasm.MAGIC


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns what a reader raises for a damaged file into an ObjectError."""
    try:
        yield
    except (struct.error, IndexError, KeyError, ValueError):
        raise errors.ObjectError(f"{name} is cut short or damaged. Build it again.") from None


def _open(data: bytes, name: str) -> elf.Elf | macho.MachO:
    if data[:4] not in _READERS:
        raise errors.ObjectError(f"{name} is not an ELF or Mach-O file, which this needs.")
    return _READERS[data[:4]](data)  # type: ignore[return-value]


def text_size(path: str, llvm_size_path: str | None = None) -> int:
    """The first column of llvm-size, from that tool if it is given and else read here."""
    if llvm_size_path:
        tool = process.run([llvm_size_path, path])
        try:
            return int(tool.stdout.splitlines()[1].split()[0])
        except (IndexError, ValueError):
            raise tool.failure(f"printed no size: {bytes(tool.stdout[:200])!r}", 1) from None
    return text_size_of(files.read_bytes(path), path)


def text_size_of(data: bytes, name: str) -> int:
    """`text_size` for an object that is in memory."""
    with parsing(name):
        return wasm.text_size(data) if data[:4] == wasm.MAGIC else _open(data, name).text_size()


def embedded_module(data: bytes, name: str) -> tuple[bytes, bytes] | None:
    """The bitcode and the command that -fembed-bitcode=all left in an object."""
    with parsing(name):
        return _open(data, name).embedded_module()


def code_and_constants(data: bytes, name: str) -> list[tuple[bytes, bool]]:
    """Each of ELF's text sections, and whether it is code. No note, which may hash the file."""
    with parsing(name):
        return elf.Elf(data).code_and_constants()


def is_elf(path: str) -> bool:
    """Whether the next two can read a file."""
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _open_elf(path: str) -> elf.Elf:
    if not is_elf(path):
        raise errors.ObjectError(
            f"{path} is not an ELF file. Give the linker's own output, not a script, an archive or "
            "an image that was made from it."
        )
    return elf.Elf(files.read_bytes(path))


def sections(path: str) -> list[Section]:
    """What an ELF file stores for loading."""
    with parsing(path):
        return _open_elf(path).sections()


def data_size(path: str) -> int:
    """The bytes of an ELF file's initialised data, which are stored beside its text."""
    return sum(section.size for section in sections(path) if not section.is_text)


def has_pieces(path: str) -> bool:
    """Whether `pieces` can read a file's format."""
    with open(path, "rb") as file:
        return file.read(4) in _READERS


def pieces(path: str) -> dict[str, Piece]:
    """Splits an object into what a linker keeps or drops, by name."""
    with parsing(path):
        return _open(files.read_bytes(path), path).pieces()


def all_pieces(path: str) -> dict[str, Piece]:
    """`pieces`, and one more for the bytes that they share, so that they add up to the object."""
    by_name = pieces(path)
    rest = text_size(path) - sum(piece.size for piece in by_name.values())
    return {**by_name, ".shared": Piece(rest, "local", ())}


def symbol_table(path: str) -> SymbolTable:
    """Of a linked binary."""
    with parsing(path):
        return _open(files.read_bytes(path), path).symbol_table()
