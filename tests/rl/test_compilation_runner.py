import pytest

from compiler_opt.data.tf_import import tf
from compiler_opt.rl import compilation_runner
from tests import helpers

PATHS = ("dir/module.bc", "dir/module.cmd")


class Runner(compilation_runner.CompilationRunner):
    def __init__(self, default=1000, steps=2):
        super().__init__("clang", "llvm-size", moving_average_decay_rate=0.8)
        self.calls, self._default, self._steps = [], default, steps

    def _compile_fn(self, file_paths, tf_policy_path, reward_only):
        self.calls.append((tf_policy_path, reward_only))
        example = tf.train.SequenceExample()
        lists = example.feature_lists.feature_list
        for step in range(self._steps):
            lists["cost"].feature.add().int64_list.value.append(step)
        for _ in range(5):
            lists["reward"].feature.add().float_list.value.append(99)
        return example, 900 if tf_policy_path else self._default


def rewards(serialized):
    return helpers.column(tf.train.SequenceExample.FromString(serialized), "reward")


def test_reward_uses_the_average_from_before_the_update():
    runner = Runner()
    first, *sizes = runner.collect_data(PATHS, "policy", None, None)
    assert rewards(first) == pytest.approx([0.1, 0.1])
    assert sizes == pytest.approx([1000, 980, 900])
    second, *sizes = runner.collect_data(PATHS, "policy", 1000, 980)
    assert rewards(second) == pytest.approx([0.0816, 0.0816], abs=1e-4)
    assert sizes == pytest.approx([1000, 964, 900])
    assert runner.calls == [("", True), ("policy", False), ("policy", False)]


@pytest.mark.parametrize("known", [None, 1000])
def test_with_no_policy_one_compile_gives_the_heuristics_trace(known):
    runner = Runner()
    example = tf.train.SequenceExample.FromString(runner.collect_data(PATHS, "", known, known)[0])
    assert runner.calls == [("", False)]
    assert helpers.column(example, "cost") == [0, 1]
    assert example.context.feature["module_name"].bytes_list.value == [b"module"]
    assert example.context.feature["default_size"].int64_list.value == [1000]


@pytest.mark.parametrize("runner", [Runner(default=0), Runner(steps=0)])
def test_an_empty_module_or_one_without_decisions_has_nothing_to_learn(runner):
    assert runner.collect_data(PATHS, "policy", None, None) == (b"", 0, 0, 0)
