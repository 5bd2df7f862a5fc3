import pytest

from compiler_opt.testing import fakes
from tests import helpers


@pytest.fixture(scope="session")
def fake_ranges(tmp_path_factory, fake_clang):
    modules = {f"m{index}": ("registers", fakes.calls(index, 12)) for index in range(12)}
    return fakes.write_corpus(tmp_path_factory.mktemp("ranges"), fake_clang, modules)


@pytest.fixture(scope="session")
def crowded(tmp_path_factory, compiler):
    return helpers.crowded_corpus(tmp_path_factory.mktemp("crowded"), compiler)
