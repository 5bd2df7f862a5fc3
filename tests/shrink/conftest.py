import shutil

import pytest

from tests.shrink import projects


@pytest.fixture
def copied(shrunk, tmp_path):
    """The same with its plan, checked out elsewhere."""
    project = projects.MakeProject(tmp_path / "else where")
    shutil.copytree(shrunk.plan, project.plan, ignore=shutil.ignore_patterns(".search"))
    return project
