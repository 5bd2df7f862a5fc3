"""The user's own modules that a setting names: their source, their gin bindings, their faults.

Both go into the identity of what is collected, and both travel with each task, so that a worker
runs exactly that code under exactly those bindings, whatever it has installed.
"""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gin

from compiler_opt import errors
from compiler_opt.base import files, identity

_NEVER_THE_USERS = {"", "__main__", "gin", "compiler_opt", *sys.stdlib_module_names}
_known_files: set[str] = set()


class Source(NamedTuple):
    """One module. A package with no __init__.py has no path."""

    path: str
    content: bytes
    is_package: bool


@dataclasses.dataclass(frozen=True)
class UserCode:
    """`roots` are the modules that define what gin names, and `sources` have their imports too."""

    roots: tuple[str, ...] = ()
    sources: Mapping[str, Source] = dataclasses.field(default_factory=dict)
    bindings: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # The settings that name the code, as gin's text.

    @property
    def fingerprint(self) -> str:
        """Empty if no setting names any code. It does not change when the files move."""
        digests = {name: hashlib.sha256(s.content).hexdigest() for name, s in self.sources.items()}
        parts = sorted(digests.items()), self.bindings, self.choices
        return identity.fingerprint(*parts) if self.choices else ""


class Named(NamedTuple):
    """A function that gin knows. Unlike gin's own wrapper, it can be sent to a worker."""

    selector: str

    def resolve(self) -> Any:
        return gin.get_configurable(self.selector)

    def __call__(self, *arguments: Any) -> Any:
        return self.resolve()(*arguments)


def name_of(value: object) -> str:
    """What a user calls their class, function or object."""
    if isinstance(value, Named):
        return value.selector.rpartition(".")[2]
    return str(getattr(value, "__name__", type(value).__name__))


def _reference(group: type, field: str) -> Any:
    """The `@name` that a setting is bound to, through any macros, or None."""
    value = gin.get_bindings(group, resolve_references=False).get(field)
    while isinstance(value, gin.config.ConfigurableReference) and repr(value).startswith("%"):
        value = gin.query_parameter(repr(value))
    return value if isinstance(value, gin.config.ConfigurableReference) else None


def portable(group: type, field: str, value: Any) -> Any:
    """A setting's value, with a function replaced by its name."""
    reference = _reference(group, field)
    if reference is None or reference.evaluate or isinstance(value, type):
        return value
    return Named(_selector(*reference.config_key))


def of(group: type, *fields: str) -> UserCode:
    """The code that some settings of a group name, as gin has them now."""
    chosen = {field: found for field in fields if (found := _reference(group, field))}
    # Only this table has each binding with its scope and its full name.
    table: dict[tuple[str, str], dict[str, Any]] = gin.config._CONFIG
    homes = {key: gin.get_configurable(key[1]).__module__ or "" for key in table}
    roots: set[str] = set()
    sources: dict[str, Source] = {}
    bound: set[tuple[str, str]] = set()
    pending = list(chosen.values())
    while pending:
        for reference in pending:
            roots.add(root := reference.configurable.wrapped.__module__ or "")
            _add_with_imports(root, root.partition(".")[0], sources)
        named = {reference.config_key for reference in pending}
        new = {key for key in table if key in named or homes[key] in sources} - bound
        bound |= new
        pending = list(gin.config.iterate_references([table[key] for key in new]))
    _known_files.update(source.path for source in sources.values())
    lines = (
        f"{_selector(*key)}.{name} = {_text(value)}"
        for key in bound
        for name, value in table[key].items()
    )
    return UserCode(
        tuple(sorted({*roots, *(homes[key] for key in bound)} & sources.keys())),
        sources,
        tuple(sorted(lines)),
        tuple(f"{field} = {_text(reference)}" for field, reference in chosen.items()),
    )


def _selector(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def _text(value: Any) -> str:
    """As gin reads it, with each reference under its full name."""
    if isinstance(value, gin.config.ConfigurableReference) and repr(value).startswith("@"):
        return f"@{_selector(*value.config_key)}{'()' if value.evaluate else ''}"
    if isinstance(value, dict):
        return "{" + "".join(f"{_text(k)}: {_text(v)}, " for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = "".join(f"{_text(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value).replace("inf", "1e999") if isinstance(value, float) else repr(value)


def _add_with_imports(name: str, own_package: str, sources: dict[str, Source]) -> None:
    """Libraries are left out, except for `own_package`, which the user may have installed."""
    top, parent = name.partition(".")[0], name.rpartition(".")[0]
    if name in sources or top in _NEVER_THE_USERS:
        return
    if parent:
        _add_with_imports(parent, own_package, sources)
        if name in sources or parent not in sources or not sources[parent].is_package:
            return
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    folders = spec.submodule_search_locations
    path = spec.origin or ""
    place = path or next(iter(folders or ()), "")
    if (path and not path.endswith(".py")) or (top != own_package and _is_installed(place)):
        return
    sources[name] = Source(path, files.read_bytes(path) if path else b"", folders is not None)
    for imported in _imports(sources[name].content, spec.parent or ""):
        _add_with_imports(imported, own_package, sources)


def _is_installed(path: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.startswith(os.path.join(library, "")) for library in libraries)


def _imports(content: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module that the source imports, inside functions too."""
    try:
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError):
        return  # Python reports it if the import is ever run.


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """In a worker, serves the user's modules from the source that came with the task."""

    def __init__(self) -> None:
        self.code, self.lock = UserCode(), threading.Lock()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.code.sources:
            return None
        origin = self.get_filename(name)
        folders = [os.path.dirname(origin)] if self.is_package(name) else None
        return importlib.util.spec_from_file_location(
            name, origin, loader=self, submodule_search_locations=folders
        )

    def is_package(self, name: str) -> bool:
        return self.code.sources[name].is_package

    def get_filename(self, name: str) -> str:
        return self.code.sources[name].path or f"/{name}/__init__.py"

    def get_data(self, path: str) -> bytes:
        return next((s.content for s in self.code.sources.values() if s.path == path), b"")


_IMPORTER = _Importer()


def install(code: UserCode) -> bool:
    """Gives a worker the modules and bindings, in place of another run's. False if it has them."""
    with _IMPORTER.lock:
        if code == _IMPORTER.code:
            return False
        if _IMPORTER not in sys.meta_path:
            sys.meta_path.insert(0, _IMPORTER)
        for name in (*_IMPORTER.code.sources, *code.sources):
            sys.modules.pop(name, None)
        _IMPORTER.code = code
        _known_files.update(source.path for source in code.sources.values())
        gin.config.enter_interactive_mode()  # So that a name can be registered again.
        gin.clear_config()
        try:
            for name in code.roots:
                importlib.import_module(name)
            gin.parse_config(list(code.bindings))
        except Exception as error:  # The user's module may raise anything.
            _IMPORTER.code = UserCode()
            raise errors.Error(
                f"a worker cannot load {', '.join(code.roots)}: {error}. Install the libraries "
                "that it imports on every machine."
            ) from None
        return True


def explain(error: Exception) -> errors.Error | None:
    """An exception that came through the user's code, as an error that names their line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in _known_files]
    if not frames or isinstance(error, errors.Error):
        return None
    cause = str(error).partition("\n  In call to configurable")[0]
    return errors.Error(
        f"{frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}: "
        f"{type(error).__name__}: {cause}\n"
        "It was raised at that line of your own code, or in a call from it."
    )
