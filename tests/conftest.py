import gc
import importlib
import os
import shutil
import signal
import sys
import textwrap

import gin
import hypothesis
import pytest

from compiler_opt.problems import support
from compiler_opt.testing import fakes
from tests import helpers
from tests.shrink import projects

gc.set_threshold(50_000)  # As the commands do.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
# A shell ignores it in background jobs, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("COMPILER_OPT_")]:
        if name != helpers.NEED_ALL_TOOLS:
            del os.environ[name]
    os.environ["COMPILER_OPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _fresh_gin():
    yield
    gin.clear_config()


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """Writes a module of the user's, and returns the gin that imports it, in any process."""
    root, names = tmp_path / "own", []
    root.mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setenv("PYTHONPATH", str(root))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write(text, name="mine"):
        (root / f"{name}.py").write_text(textwrap.dedent(text))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        names.append(name)
        return f"import {name}"

    with gin.config.interactive_mode():  # A test may write a module again.
        yield write
    for name in names:
        sys.modules.pop(name, None)
    registry = gin.config._REGISTRY  # Gin has no way to forget a name.
    for selector in [s for s, _ in registry.items() if s.partition(".")[0] in names]:
        registry.pop(selector)


@pytest.fixture(scope="session")
def fake_clang(tmp_path_factory):
    return str(fakes.install(tmp_path_factory.mktemp("fake")))


@pytest.fixture(scope="session")
def compiler(_private_environment):
    """The user's clang if it can do everything, else the bundled one."""
    return support.find_compiler()


@pytest.fixture(scope="session")
def project(tmp_path_factory, compiler):
    """A small C++ program, built and extracted. Tests must not change it."""
    built = helpers.Project(tmp_path_factory.mktemp("project"), compiler)
    built.build()
    built.extract()
    return built


@pytest.fixture(scope="session")
def shrunk(tmp_path_factory):
    """A project at -O2 with the system's linker, after `shrink`. Tests must not change it."""
    project = projects.MakeProject(tmp_path_factory.mktemp("shrunk"))
    project.test_command = project.same_status()
    shutil.copy(project.binary, project.root / "shipped")
    done = project.shrink("--allow=lto", test_command=project.test_command, gin=[])
    project.printed, project.progress = done.stdout, done.stderr
    return project


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """That of a Dask scheduler on loopback, with two workers."""
    from tests import dask_cluster

    with dask_cluster.start(tmp_path_factory.mktemp("cluster"), [{}, {}]) as (found, _):
        yield found
