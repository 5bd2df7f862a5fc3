"""`compiler_opt.testing` passes what is sound, ours included, and names each fault."""

import importlib
import os
import random

import pytest

from compiler_opt import testing
from compiler_opt.problems import catalogue
from compiler_opt.rl.inlining_runner import InliningRunner
from tests import helpers, own_parts


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return testing.fake_corpus(tmp_path_factory.mktemp("inlining"), 3)


@pytest.fixture(scope="module")
def ranges(tmp_path_factory):
    return testing.fake_corpus(tmp_path_factory.mktemp("ranges"), 1, asks_about="registers")


def test_our_runner_conforms(data, project):
    testing.check_runner(InliningRunner, data)
    testing.check_runner(InliningRunner, project.corpus)


@pytest.mark.parametrize("name", ["eviction", "priority"])
def test_our_problems_conform(name, ranges, compiler, tmp_path):
    testing.check_problem(catalogue.named(name), ranges)
    testing.check_problem(catalogue.named(name), helpers.crowded_corpus(tmp_path, compiler))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("file_paths, tf_policy_path), 0.5", "file_paths, ''), 0.5", "are not the policy's"),
        ("decider.trace(), cost", "decider.trace(), 5", "the decisions change nothing"),
        ("decider.trace(), cost", "decider.trace(), 5 + bool(tf_policy_path)", "change nothing"),
        ("decider.trace(), cost", "decider.trace(), cost + reward_only", "with reward_only"),
        ("decider.trace(),", "decider.trace() | {'x': [1]},", "x has 1 steps of 8"),
        ("decider.trace(),", "dict([*decider.trace().items()][:2]),", "lacks the logits"),
        ("decider.trace(),", "{'count': [1]},", "no list users"),
        ('{"count": users}', '{f"n{users}": 1}', "the same features"),
        ("problem =", "__init__ = lambda self, **_: None; problem =", "super"),
    ],
)
def test_a_runners_fault_is_named(data, own_code, old, new, fault):
    own_code(own_parts.CHOOSER, "sound")
    testing.check_runner(importlib.import_module("sound").Chooser, data)
    own_code(own_parts.CHOOSER.replace(old, new))
    with pytest.raises(AssertionError, match=fault):
        testing.check_runner(importlib.import_module("mine").Chooser, data)


class Noisy:
    def __init__(self):
        self._random = random.Random(0)

    def __call__(self, path):
        return os.path.getsize(path) + self._random.random()


@pytest.mark.parametrize(
    ("cost", "fault"),
    [
        (len, "two copies"),
        (Noisy, "give a tolerance"),
        (os.path.isfile, "every module costs 1"),
        (os.path.islink, "every module costs 0"),
        (os.path.basename, "must be a finite number"),
        (lambda path: 1, "cannot be sent to the workers"),
    ],
)
def test_a_costs_fault_is_named(data, cost, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_cost(cost, data)


def test_a_noisy_cost_passes_within_its_tolerance(data):
    testing.check_cost(Noisy, data, tolerance=0.01)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("float(action)", "float(action + 1)", "must undo `advice`"),
        ("priority.PROBLEM.options(base, is_learned)", "[]", "cannot take urgency decisions"),
        ("def default_advisor", "def other", "needs `default_advisor`"),
        ('"urgency"', '"priority"', "cannot have the name"),
    ],
)
def test_a_problems_fault_is_named(ranges, own_code, old, new, fault):
    own_code(own_parts.URGENCY, "sound")
    testing.check_problem(importlib.import_module("sound").Urgency, ranges)
    own_code(own_parts.URGENCY.replace(old, new))
    with pytest.raises(AssertionError, match=fault):
        testing.check_problem(importlib.import_module("mine").Urgency, ranges)
