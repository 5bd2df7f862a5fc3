"""File operations that never leave half a result and never touch the user's own files."""

from __future__ import annotations

import contextlib
import json
import os

from compiler_opt import errors

TYPE_CHECKING = False  # The launcher imports this module, and `typing` costs it 5 ms.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, BinaryIO


def cache_dir(*parts: str) -> str:
    """Returns a path in the user's cache, whose content can be deleted at any time."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("COMPILER_OPT_CACHE") or os.path.join(base, "compiler-opt")
    return os.path.join(root, *parts)


def read_bytes(path: str) -> bytes:
    """A file's whole content."""
    with open(path, "rb") as file:
        return file.read()


def is_stream(path: str) -> bool:
    """Whether a path leads to a pipe, a device or a file that is held open, as /dev/stdout does."""
    if not os.path.exists(path):
        return False
    while os.path.islink(path):
        directory = os.path.realpath(os.path.dirname(path))
        if directory.startswith("/proc/"):
            return True
        path = os.path.join(directory, os.readlink(path))
    return not os.path.isfile(path) or path.startswith("/dev/fd/")


@contextlib.contextmanager
def replacing(path: str, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` in one step, if the block succeeds.

    A symbolic link stays, and its target is replaced. A stream is written as the block goes. With
    `durable`, the result also survives a power cut.
    """
    if is_stream(path):
        with open(path, "ab") as stream:
            yield stream
        return
    path = os.path.realpath(path) if os.path.islink(path) else path
    directory = os.path.dirname(path) or "."
    os.makedirs(directory, exist_ok=True)
    temporary = os.path.join(directory, f".tmp-{os.urandom(8).hex()}")
    try:
        with open(temporary, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.filename in (None, temporary):
            error.filename, error.filename2 = path, None
        raise
    finally:
        if os.path.exists(temporary):
            os.unlink(temporary)
    if durable:
        sync(directory)


def write_atomically(path: str, data: bytes, *, durable: bool = False) -> None:
    """A reader sees the old content or the new, and never a part."""
    with replacing(path, durable=durable) as file:
        file.write(data)


def remove(directory: str, name: str) -> None:
    """Deletes a file under a directory, and the subdirectories that this leaves empty."""
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(directory, name))
        while name := os.path.dirname(name):
            os.rmdir(os.path.join(directory, name))


def sync(path: str) -> None:
    """Makes a file, or a directory's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: str, value: Any) -> None:
    """Writes indented JSON, atomically."""
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


def read_text(path: str, error: type[errors.Error]) -> str:
    """Reads text as editors save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    if not os.path.isfile(path):
        raise error(f"{path} {'is not a file' if os.path.exists(path) else 'does not exist'}.")
    try:
        data = read_bytes(path)
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
            return data.decode("utf-16")
    except (OSError, UnicodeError) as cause:
        raise error(f"cannot read {path}: {cause}") from None
    # Paths and defines need not be UTF-8, and must reach the compiler unchanged.
    return data.removeprefix(b"\xef\xbb\xbf").decode("utf-8", "surrogateescape")


def read_json(path: str, error: type[errors.Error]) -> Any:
    """Raises `error` for a file that is missing or is not JSON."""
    try:
        return json.loads(read_text(path, error))
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}. Repair it or make it again.") from None


def check_version(record: Any, newest: int, path: str, error: type[errors.Error]) -> None:
    """Refuses a record of ours that has no format version, or one from a later release."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int) or version < 1:
        raise error(f"{path} is damaged: it has no format_version that is a whole number.")
    if version > newest:
        raise error(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade compiler-opt."
        )


def is_inside(name: object) -> bool:
    """Whether `name` is a relative path that cannot leave the directory it is joined to."""
    return (
        isinstance(name, str)
        and name != ""
        and "\0" not in name
        and not name.startswith("/")
        and ".." not in name.split("/")
    )


def claim_directory(path: str, kind: str, is_ours: Callable[[str], bool]) -> None:
    """Makes an output directory. One that exists must be empty or hold an entry of ours."""
    if os.path.exists(path) and not os.path.isdir(path):
        raise errors.Error(f"{path} is a file, and a {kind} is a directory. Choose another path.")
    os.makedirs(path, exist_ok=True)
    entries = [name for name in os.listdir(path) if not name.startswith((".tmp-", ".DS_Store"))]
    if entries and not any(map(is_ours, entries)):
        raise errors.Error(
            f"{path} holds other files (such as {min(entries)}) and is not a {kind}. "
            "Choose a new or empty directory."
        )


def try_lock(directory: str) -> int | None:
    """Returns a descriptor that holds the directory's lock until it is closed."""
    import fcntl  # The launcher takes no lock.

    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def digest(*paths: str) -> str:
    """Returns the SHA-256 of the files' contents, one after another."""
    import hashlib

    result = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                result.update(chunk)
    return result.hexdigest()


def native(text: str) -> str:
    """JSON's text as the system's, so that a path or a flag is the same bytes in any locale."""
    try:
        if "\0" not in text:
            return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    except UnicodeError:
        pass
    raise errors.CorpusError(f"{text!a} holds a character that no path or command can")


def absolute(directory: str, path: str) -> str:
    """A path without `..`, which after a symbolic link leads to the parent of its target."""
    joined = os.path.join(directory, path)
    plain = os.path.normpath(joined)
    if ".." in path and os.path.realpath(plain) != os.path.realpath(joined):
        return os.path.realpath(joined)
    return plain


def is_same_file(first: str, second: str) -> bool:
    """False unless both exist."""
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
