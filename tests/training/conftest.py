import pytest

from compiler_opt.testing import fakes
from tests import helpers


@pytest.fixture(scope="session")
def fake_corpus(tmp_path_factory, fake_clang):
    # Of uneven lengths, down to one decision.
    modules = {f"m{index}": ("ok", fakes.calls(index, 1 + index % 11)) for index in range(43)}
    return fakes.write_corpus(tmp_path_factory.mktemp("corpus"), fake_clang, modules)


@pytest.fixture(scope="session")
def sampled(tmp_path_factory, fake_corpus):
    """A snapshot that both cloning and PPO can learn from."""
    root = tmp_path_factory.mktemp("sampled")
    policy = helpers.threshold_policy(root / "policy", 10)
    helpers.tool(
        "collect",
        data_path=fake_corpus,
        output_path=root / "snapshot",
        policy_path=policy,
        gin=["Collect.sample=True"],
    )
    return root / "snapshot"
