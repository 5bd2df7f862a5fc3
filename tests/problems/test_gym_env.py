import gc
import warnings

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils import env_checker

from compiler_opt import errors
from compiler_opt.testing import fakes
from tests import helpers

NAMES = ("Inlining", "Eviction", "Priority")


def make(name, data, **more):
    return gymnasium.make(f"compiler_opt.rl.gym_env:{name}-v0", data_path=data, **more)


def compilers():
    found = psutil.Process().children(recursive=True)
    return [p for p in found if helpers.is_running(p) and "channel-base" in " ".join(p.cmdline())]


@pytest.mark.parametrize("name", NAMES)
def test_gymnasiums_own_checks_pass_on_real_clang(name, project, crowded):
    with make(name, project.corpus if name == "Inlining" else crowded) as env:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            env_checker.check_env(env.unwrapped)


def test_the_last_step_has_the_share_of_bytes_saved(tmp_path, fake_clang):
    modules = {"idle": ("ok", []), "broken": "crash", "m": ("ok", [(20, 1), (0, 3), (70, 3)])}
    with make("Inlining", fakes.write_corpus(tmp_path, fake_clang, modules)) as env:
        observation, _ = env.reset(options={"module": "m"})
        assert observation == pytest.approx(np.arcsinh([20, 1, 0]))
        steps = [env.step(action) for action in (1, 1, 0)]
        assert [step[1:3] for step in steps] == [(0, False), (0, False), (1 - 970 / 990, True)]
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)
        with pytest.raises(errors.CorpusError, match="no module called idle"):
            env.reset(options={"module": "idle"})
        env.reset(options={"module": "broken"})
        *_, is_terminated, is_truncated, info = env.step(0)
        assert (is_terminated, is_truncated, "error" in info) == (False, True, True)


def test_a_seed_chooses_the_modules(fake_ranges):
    with make("Priority", fake_ranges) as env:
        first, again, other = (
            [env.reset(seed=given)[1]["module"] for given in (seed, None, None)]
            for seed in (1, 1, 2)
        )
    assert first == again != other


def test_a_forbidden_action_gives_way_to_the_default(fake_ranges):
    with make("Eviction", fake_ranges) as env:
        info, is_over = env.reset(seed=0)[1], False
        assert np.flatnonzero(info["action_mask"]).tolist() == [0, 5]
        assert np.flatnonzero(env.unwrapped.action_masks()).tolist() == [0, 5]
        while not is_over:
            _, reward, is_over, _, info = env.step(20)
            assert info["illegal_action"]
    assert (reward, info["policy_size"]) == (0, info["default_size"])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_environments_run_episodes_and_leave_no_compiler(fake_ranges, mode):
    options = {"vector_kwargs": {"context": "spawn"}} if mode == "async" else {}
    name = "compiler_opt.rl.gym_env:Eviction-v0"
    envs = gymnasium.make_vec(name, 2, mode, data_path=fake_ranges, **options)
    info, ended = envs.reset(seed=0)[1], 0
    for _ in range(27):
        _, _, is_over, _, info = envs.step(np.array([5, 6]))
        ended += is_over.sum()
    assert (ended, info["action_mask"].shape) == (4, (2, 33))
    running = compilers()
    envs.close()
    assert running
    helpers.wait_for(lambda: not any(map(helpers.is_running, running)), 5)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_no_clang_outlives_an_environment(crowded, how):
    env = make("Priority", crowded)
    env.reset()
    assert (running := compilers())
    if how == "close":
        env.close()
    else:
        del env
        gc.collect()
    helpers.wait_for(lambda: not any(map(helpers.is_running, running)), 5)
