import os
import shutil
import subprocess

import pytest

from tests import helpers


class Moved(helpers.Project):
    """The tuned project, checked out somewhere else."""

    OBJECT = "a_util.cc.o"

    def launch(self, *extra, words=None, front=(), run={}, **env):  # noqa: B006
        env = {"plan": self.root / "plan", **env}
        env = {**os.environ, **{f"COMPILER_OPT_{k.upper()}": str(v) for k, v in env.items()}}
        words = [helpers.LAUNCHER, *front, *(words or self.compile(self.OBJECT)), *extra]
        return subprocess.run(
            words, cwd=self.build_dir, env=env, capture_output=True, text=True, timeout=60, **run
        )

    def output(self):
        return (self.build_dir / self.OBJECT).read_bytes()

    def plain(self, *extra):
        assert self.launch(*extra, plan="").returncode == 0
        return self.output()

    @property
    def rules(self):
        return self.root / "plan/rules/a/util.cc.csv"


@pytest.fixture(scope="session")
def tuned(project, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "plan"
    helpers.tool("tune", data_path=project.corpus, output_path=path, max_compiles_per_module=8)
    return path


@pytest.fixture
def moved(tmp_path, compiler, tuned):
    shutil.copytree(tuned, tmp_path / "moved here/plan")
    return Moved(tmp_path / "moved here", compiler)
