"""What users rely on stays. released/1/surface.json lists it, as the first release had it."""

import ast
import dataclasses
import functools
import importlib
import inspect
import json
import pathlib
import re

import gin
import pytest

from compiler_opt import errors
from compiler_opt.base import settings
from compiler_opt.testing import fakes
from compiler_opt.tools import config, main, setup
from compiler_opt.training import catalogue

ROOT = pathlib.Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/released/1/surface.json").read_text())


@pytest.fixture(autouse=True)
def _every_group():
    for module in config.SETTINGS_MODULES:
        importlib.import_module(f"compiler_opt.{module}")
    catalogue.load_all()


def resolve(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_public_function_takes_what_it_took(name):
    released = inspect.signature(eval(f"lambda {RELEASED['signatures'][name][1:-1]}: 0")).parameters
    current = inspect.signature(resolve(*name.split(":"))).parameters
    kept = [p.replace(annotation=p.empty) for p in current.values() if p.name in released]
    assert kept == list(released.values())
    for position, added in enumerate(current.values()):
        if added.name not in released:
            assert added.default is not added.empty
            assert added.kind is added.KEYWORD_ONLY or position >= len(released)


def test_the_manuals_public_names_exist():
    table = (ROOT / "docs/formats.md").read_text().partition("## Public Python API")[2]
    rows = dict(re.findall(r"^\| `(compiler_opt[\w.]+)` \| (.*)", table, re.M))
    for module, name in (key.split(":") for key in RELEASED["signatures"]):
        assert f"`{name.rpartition('.')[2]}`" in rows[module]
    for module, text in rows.items():
        assert resolve(module, re.search(r"`(\w+)`", text)[1])


@pytest.mark.parametrize(("name", "base"), RELEASED["errors"].items())
def test_an_error_is_caught_as_it_was(name, base):
    assert issubclass(getattr(errors, name), getattr(errors, base, Exception))


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_a_command_has_its_flags(name):
    assert name in main.COMMANDS
    flags = resolve(f"compiler_opt.tools.{name}", "COMMAND").flags
    assert set(RELEASED["flags"][name].split()) <= set(flags)
    assert all(flags[flag].default == [] for flag in RELEASED["repeatable"][name].split())


@pytest.mark.parametrize("qualified", RELEASED["settings"])
def test_a_setting_binds_by_its_plain_and_its_qualified_name(qualified):
    plain = qualified.rpartition(".")[2]
    (group,) = (group for group in settings.groups() if group.__name__ == plain)
    for selector in (plain, f"{group.__module__}.{plain}"):
        for field in RELEASED["settings"][qualified].split():
            gin.clear_config()
            default = getattr(group(), field)
            config.apply([], [f"{selector}.{field} = {default!r}"])
            assert gin.get_bindings(group) == {field: default}


def test_the_macros_choose_the_tools(tmp_path, fake_clang):
    data = fakes.write_corpus(tmp_path / "corpus", fake_clang, {"a": "ok"})
    tools = [str(fakes.script(tmp_path / name, "")) for name in RELEASED["macros"]]
    config.apply([], [f"{pathlib.Path(path).name} = {path!r}" for path in tools])
    workspace = setup.open_corpus(str(data))
    assert [workspace.compiler.path, workspace.launcher_path, workspace.llvm_size_path] == tools


@functools.cache
def sources():
    """The package's modules, parsed, by name."""
    found = {}
    for path in (ROOT / "compiler_opt").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        found[name] = ast.parse(path.read_text())
    return found


def test_each_variable_is_still_read():
    read = set()
    for tree in sources().values():
        strings = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "os.environ.get":
                name = node.args[0]
                name = name.value if isinstance(name, ast.NamedExpr) else name
                if isinstance(name, ast.Constant):
                    read.add(name.value)
                elif isinstance(name, ast.JoinedStr):  # A prefix, and names from a list.
                    read |= {f"{name.values[0].value}{suffix}".upper() for suffix in strings}
    assert set(RELEASED["variables"]) <= read


def manuals_defaults():
    for line in (ROOT / "docs/settings.md").read_text().splitlines():
        cells = line.split("|")
        if group := re.match(r"- \[`(\w+)`\]", line):
            for name, value in re.findall(r"`(\w+)=(.*?)`", line):
                yield f"{group[1]}.{name}", ast.literal_eval(value)
        if line.startswith("| `") and (names := re.findall(r"`(\w+\.\w+)`", cells[1])):
            text = re.sub(r"(\d+) MB", lambda size: str(int(size[1]) << 20), cells[2].strip())
            try:
                values = ast.literal_eval(f"[{text}]")
            except (ValueError, SyntaxError):
                values = [None]  # Words stand for a setting that is unset.
            yield from zip(names, values * len(names) if len(values) == 1 else values, strict=True)


def test_the_manual_has_every_setting_with_its_default():
    assert dict(manuals_defaults()) == {
        f"{group.__name__}.{name}": value
        for group in settings.groups()
        for name, value in dataclasses.asdict(group()).items()
    }


def test_the_shipped_defaults_are_the_defaults():
    config.apply(["configs/inlining.gin"], [])
    assert all(settings.configured(group) == group() for group in settings.groups())


def names_used_by(tree):
    """(module, name) for all that a module takes from others."""
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.module, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_each_name_that_another_package_uses_has_a_docstring():
    bare = {
        (module, node.name)
        for module, tree in sources().items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not ast.get_docstring(node)
    }
    missing = {
        f"{module}.{name}"
        for user, tree in sources().items()
        for module, name in bare.intersection(names_used_by(tree))
        if module.split(".")[:2] != user.split(".")[:2]
    }
    assert not missing, "\n".join(sorted(missing))
