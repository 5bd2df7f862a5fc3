"""Static archives, in the GNU, BSD and thin layouts."""

from __future__ import annotations

import os
from collections.abc import Iterator

from compiler_opt import errors, files

MAGICS = (b"!<arch>\n", b"!<thin>\n")
_HEADER_BYTES = 60


def members(data: bytes, path: str) -> Iterator[tuple[str, bytes]]:
    """Yields each member's name and content."""
    thin, position, long_names = data.startswith(MAGICS[1]), 8, b""
    while position < len(data):
        header = data[position : position + _HEADER_BYTES]
        if not header.endswith(b"`\n") or not header[48:58].strip().isdigit():
            raise errors.ObjectError(f"{path} is cut short or damaged. Build it again.")
        name, size = header[:16].rstrip(), int(header[48:58])
        is_table = name in (b"/", b"//", b"/SYM64/")
        stored = size if is_table or not thin else 0
        content = data[position + _HEADER_BYTES : position + _HEADER_BYTES + stored]
        position += _HEADER_BYTES + stored + stored % 2
        if name == b"//":
            long_names = content
        if is_table:
            continue
        if name.startswith(b"#1/") and name[3:].isdigit():
            length = int(name[3:])
            name, content = content[:length].rstrip(b"\0"), content[length:]
        elif name.startswith(b"/") and name[1:].isdigit():
            name = long_names[int(name[1:]) :].partition(b"/\n")[0]
        member = os.fsdecode(name.removesuffix(b"/"))
        if thin:
            content = files.read_bytes(os.path.join(os.path.dirname(path), member))
        if not member.startswith("__.SYMDEF"):
            yield member, content
