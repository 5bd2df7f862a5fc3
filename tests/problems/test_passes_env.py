import os
import warnings

import gin
import gymnasium
import psutil
import pytest
from gymnasium.utils import env_checker

from compiler_opt import errors
from compiler_opt.llvm import living_module
from tests import helpers


def make(project, **more):
    flags = {"data_path": project.corpus, "clang_path": helpers.need("clang-22"), **more}
    return gymnasium.make("compiler_opt.rl.gym_env:Passes-v0", module_filter="main", **flags)


def test_gymnasiums_own_checks_pass(project):
    with make(project) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        env_checker.check_env(env.unwrapped)


def test_every_pass_runs_and_rewards_add_up_to_real_bytes(project):
    with make(project, max_steps=1000) as env:
        names, (_, start) = env.unwrapped.action_names, env.reset(seed=0)
        assert env.unwrapped.size_after(names.index("own-pipeline")) == start["default_size"]
        steps = [env.step(names.index(name)) for name in ["sroa", *names[2:], "stop"]]
        assert len(names) > 50 and not any(step[3] for step in steps) and steps[-1][2]
        saved = start["policy_size"] - steps[-1][4]["policy_size"]
        assert 0 < steps[0][1] and "alloca" not in env.unwrapped.ir.partition("@main")[0]
        assert sum(step[1] for step in steps) == pytest.approx(saved / start["default_size"])
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)


def test_a_pass_that_crashes_or_hangs_ends_only_its_episode(project, tmp_path):
    faults = 'case "$*" in *=sroa*) kill -SEGV $$;; *=gvn*) sleep 417;; esac'
    (opt := tmp_path / "opt").write_text(f'#!/bin/sh\n{faults}\nexec {helpers.need("opt-22")} "$@"')
    opt.chmod(0o755)
    with make(project, opt_path=opt, step_seconds=2) as env:
        for name in ("sroa", "gvn"):
            _, start = env.reset(seed=0)
            _, *ending, info = env.step(env.unwrapped.action_names.index(name))
            assert ending == [0, False, True] and info.pop("error") and info == start
        helpers.wait_for(lambda: not helpers.processes_naming("sleep 417"))
        env.reset()
        assert env.step(env.unwrapped.action_names.index("mem2reg"))[1] > 0


def test_a_cost_of_the_users_is_rewarded_and_spill_cost_refused(project):
    with make(project, cost=lambda path: 1e6 + os.path.getsize(path)) as env:
        assert env.reset(seed=0)[1]["default_size"] > 1e6
    try:
        gin.parse_config("Collect.reward = 'spill_cost'")
        with pytest.raises(errors.Error, match="cannot use"):
            make(project)
    finally:
        gin.clear_config()


def servers():
    children = psutil.Process().children(recursive=True)
    return [c for c in children if c.name() != "sh" and "pass_server.py" in " ".join(c.cmdline())]


def test_counting_ir_in_one_process_sees_what_opt_does(project):
    with make(project) as slow, make(project, cost="ir-instructions") as fast:
        names, features = fast.unwrapped.action_names, fast.unwrapped.feature_names
        slow.reset(seed=0)
        _, start = fast.reset(seed=0)
        assert fast.unwrapped.size_after(names.index("own-pipeline")) == start["default_size"]
        assert fast.unwrapped.size_after(names.index("sroa")) < start["policy_size"]
        for name in ("dce", "sroa", "inline", "own-pipeline", "lower-switch"):
            (expected, *_), (seen, *_) = (e.step(names.index(name)) for e in (slow, fast))
            counted = features.index("size")
            assert seen[:counted].tolist() == expected[:counted].tolist()
            assert seen[counted] == seen[features.index("instructions")]
        assert not any(fast.step(action)[3] for action in range(2, len(names)))
    assert not servers()


def test_a_living_module_outlives_a_crash(project):
    with make(project, cost="ir-instructions") as env:
        names, _ = env.unwrapped.action_names, env.reset(seed=0)
        env.step(names.index("sroa"))
        before = env.unwrapped.ir
        servers()[0].kill()
        *_, is_cut, info = env.step(names.index("gvn"))
        assert is_cut and "signal 9" in info["error"]
        assert env.unwrapped.ir.partition("\ntarget")[2] == before.partition("\ntarget")[2] != ""


def test_a_cost_that_cannot_be_had_is_refused(project, monkeypatch):
    with pytest.raises(errors.Error, match="must be a function or 'ir-instructions'"):
        make(project, cost="instructions")
    monkeypatch.setattr(living_module, "library_names", lambda clang: ["libLLVM.so.0"])
    with pytest.raises(errors.ToolchainError, match="none of: libLLVM.so.0"):
        make(project, cost="ir-instructions")
