import pytest

from tests.builds import trees


@pytest.fixture
def tree(tmp_path, compiler):
    return trees.Tree(tmp_path, compiler)
