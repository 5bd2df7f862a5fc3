"""What tells one linked program from another, whether or not it has been stripped."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import objects


class ProgramImage(NamedTuple):
    text_size: int
    code_size: int
    digest: str  # Of its code and constants.


def read(path: str) -> ProgramImage:
    """Raises ObjectError unless the file is ELF."""
    data = files.read_bytes(path)
    if not data.startswith(b"\x7fELF"):
        raise errors.ObjectError(
            "only ELF links are, and this is another format. If the build converts the linker's "
            "output, give that output as --binary."
        )
    text_size, stored = objects.text_size_of(data, path), objects.code_and_constants(data, path)
    digest = hashlib.sha256(b"".join(content for content, _ in stored)).hexdigest()
    return ProgramImage(text_size, sum(len(code) for code, is_code in stored if is_code), digest)
