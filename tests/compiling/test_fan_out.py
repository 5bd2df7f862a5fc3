import functools
import os
import subprocess

import pytest

from compiler_opt import errors
from compiler_opt.compiling.workers import executors, fan_out


def fail(error):
    raise error


def run(*tasks):
    with fan_out.FanOut(executors.InlineExecutor(), "test", len(tasks)) as stage:
        return stage, dict(stage.run(enumerate(tasks), name=str))


def test_a_failure_costs_one_task_and_counts_against_the_allowed_share():
    crash = subprocess.CalledProcessError(1, "cc", stderr=b"what it printed")
    stage, results = run(int, functools.partial(fail, crash), float, str)
    assert (results, stage.finished) == ({0: 0, 2: 0.0, 3: ""}, 4)
    ((name, message),) = (failure.values() for failure in stage.failures)
    assert (name, message.splitlines()[-1]) == ("1", "what it printed")
    stage.check(0.25)
    with pytest.raises(errors.Error, match="1 of 4 modules failed"):
        stage.check(0.24)


def test_an_error_that_is_not_about_one_module_ends_the_run():
    with pytest.raises(errors.ToolchainError):
        run(functools.partial(fail, errors.ToolchainError("no clang")))


def test_only_a_few_tasks_are_made_ahead_of_their_results():
    keys = iter(range(100))
    stage = fan_out.FanOut(executors.InlineExecutor(), "test", 100)
    next(stage.run(((key, int) for key in keys), name=str))
    assert next(keys) == 2


def cores_in_and_after():
    with executors.on_all_cores():
        inside = os.sched_getaffinity(0)
    return inside, len(os.sched_getaffinity(0))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no worker keeps to a core")
def test_a_worker_that_keeps_to_one_core_can_borrow_the_others():
    cores = os.sched_getaffinity(0)
    with executors.LocalExecutor(len(cores)) as executor:
        assert executor.submit(cores_in_and_after).result() == (cores, 1)
