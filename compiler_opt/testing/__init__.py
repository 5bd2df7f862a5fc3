"""Test your own runner, cost or problem as we test ours.

    from compiler_opt import testing

    def test_my_cost(tmp_path):
        testing.check_cost(MyCost, testing.fake_corpus(tmp_path))

Each check compiles a few modules of a corpus in this process, and raises AssertionError with what
is wrong. The corpus may be a real one, or the fake compiler's, which needs no clang.
"""

from compiler_opt.testing.conformance import check_cost, check_problem, check_runner
from compiler_opt.testing.fakes import fake_corpus

__all__ = ["check_cost", "check_problem", "check_runner", "fake_corpus"]
