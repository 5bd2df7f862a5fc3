"""Gymnasium environments: Inlining-v0, Eviction-v0, Priority-v0, Passes-v0 and Custom-v0.

    env = gymnasium.make("compiler_opt.rl.gym_env:Inlining-v0", data_path="corpus")

But for Passes-v0, an episode is one compile of a module, and its last step has the reward.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from compiler_opt import errors
from compiler_opt.base import progress, settings
from compiler_opt.compiling.settings import Compile
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus as corpora
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.problems import catalogue, support
from compiler_opt.rl import compilation_runner, costs, feature_probe, paused_compile, workspace
from compiler_opt.rl.settings import Collect

_MODULE_FAILURES = (subprocess.SubprocessError, errors.ObjectError)
_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class CompilerEnv(gymnasium.Env):
    """An observation is what our own networks get, and an action is numbered as theirs are."""

    def __init__(
        self,
        data_path: str | os.PathLike[str],
        problem: Any = None,
        *,
        clang_path: str | None = None,
        module_filter: str | None = None,
        ir2vec_vocabulary: str | None = None,
        runner: Callable[..., Any] | None = None,
        cost: Callable[..., Any] | None = None,
    ) -> None:
        """`problem`, `runner` and `cost` are as `Collect`'s settings, and by default gin's."""
        corpus = corpora.load(os.fspath(data_path), module_filter)
        compiler = support.find_compiler(clang_path, corpus.origin.get("compiler"))
        given = {"problem": problem, "runner": runner, "cost": cost}
        given["ir2vec_vocabulary"] = ir2vec_vocabulary and os.fspath(ir2vec_vocabulary)
        how = dataclasses.replace(
            settings.configured(Collect), **{k: v for k, v in given.items() if v is not None}
        )
        if how.reward == costs.SPILL_COST:
            raise errors.Error(
                "an environment rewards a whole module, so it cannot use "
                "Collect.reward='spill_cost'. Unset that, or give a `cost`."
            )
        self._workspace = workspace.LearningWorkspace(
            corpus,
            compiler,
            compiling=settings.configured(Compile),
            collecting=how,
            edits=settings.configured(corpora.FlagEdits),
        ).with_problem()
        if self._workspace.own_runner is None:
            self._workspace.support.require_channel()
        self._problem, self._runner = self._workspace.problem, self._workspace.runner()
        features = tuple(feature_probe.features(self._workspace, executors.InlineExecutor()))
        self.feature_names = [spec.name for spec in features]
        self._inputs = network_inputs.Inputs(features, problem=self._problem)
        bound = 2 * float(network_inputs.squash(np.array(np.inf))) + 1
        self.observation_space = gymnasium.spaces.Box(-bound, bound, self._inputs.shape, np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._inputs.actions)
        self._mask = np.ones(self._inputs.actions, np.int8)
        self._useless: set[corpora.Module] = set()
        self._compile: paused_compile.PausedCompile | None = None
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, _close_in, os.getpid(), self._resources)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts on a random module that has decisions, or on `options["module"]`."""
        super().reset(seed=seed)
        modules, name = self._workspace.corpus.modules, (options or {}).get("module")
        # The same draws whatever is known to be useless, so that a seed always gives one module.
        for index in self.np_random.permutation(len(modules)):
            module = modules[index]
            if name in (None, module.name) and module not in self._useless:
                try:
                    if isinstance(asked := self._start(module), paused_compile.Asked):
                        return self._observe(asked)
                except _MODULE_FAILURES as error:
                    progress.say(f"failed {module.name}: {error}")
                self._useless.add(module)
        self.close()
        which = f"no module called {name} that" if name else "no module that"
        raise errors.CorpusError(
            f"the corpus has {which} compiles and has {self._problem.name} decisions."
        )

    def step(self, action: Any) -> _Step:
        """An action that the mask forbids gives way to the default one, and `info` says so."""
        if self._compile is None:
            raise gymnasium.error.ResetNeeded("no compile is under way. Call reset.")
        if not 0 <= (index := int(action)) < len(self._mask):
            raise ValueError(f"the action is {action}, and must be 0 to {len(self._mask) - 1}.")
        is_legal = bool(self._mask[index])
        advice = self._problem.advice(index) if is_legal else self._default_advice()
        try:
            event = self._compile.answer(advice)
            if isinstance(event, paused_compile.Asked):
                observation, info = self._observe(event)
                return observation, 0.0, False, False, info | {"illegal_action": not is_legal}
            default = self._default_cost()
        except _MODULE_FAILURES as error:
            return self._end(0.0, is_whole=False, error=str(error))
        except BaseException:
            self.close()  # The runner has ended, so another step would wait for ever.
            raise
        sizes = {"default_size": default, "policy_size": event, "illegal_action": not is_legal}
        return self._end(costs.saving(default, event) if default else 0.0, is_whole=True, **sizes)

    def action_masks(self) -> np.ndarray:
        """True for each action that is legal now. Maskable agents look for this name."""
        return self._mask.astype(bool)

    def close(self) -> None:
        """Ends any compile. The environment can be reset again."""
        self._compile = None
        self._resources.close()

    def _start(self, module: corpora.Module) -> paused_compile.Asked | float:
        self.close()
        self._module = module
        started = paused_compile.PausedCompile(self._runner, self._problem, module.file_paths)
        self._resources.callback(started.close)
        if isinstance(event := started.wait(), paused_compile.Asked):
            fields = [(spec.name, spec.dtype, (spec.size,)) for spec in event.header.features]
            self._compile, self._record = started, np.dtype(fields)
        return event

    def _observe(self, asked: paused_compile.Asked) -> tuple[np.ndarray, dict[str, Any]]:
        self._asked, question = asked, asked.question
        features: Any = np.frombuffer(question.observation, self._record)
        rows = self._inputs.rows(features)[0].astype(np.float32)
        if self._problem.mask_feature:
            self._mask = rows[:, -1].astype(np.int8)
        info = {"module": self._module.name, "function": question.context or ""}
        return rows, info | {"action_mask": self._mask.copy()}

    def _default_advice(self) -> Any:
        advisor = self._problem.default_advisor()
        advisor.start(self._asked.header, bytearray())
        return advisor.advise(self._asked.question)

    def _default_cost(self) -> float:
        key, paths = self._workspace.key(self._module), self._module.file_paths
        with self._workspace.default_costs() as known:
            if not (cost := known.get(key)):
                known.put(key, cost := compilation_runner.run(self._runner, paths, "", True)[1])
        return cost

    def _end(self, reward: float, *, is_whole: bool, **facts: Any) -> _Step:
        observation, info = self._observe(self._asked)
        self.close()
        return observation, reward, is_whole, not is_whole, info | facts


def _close_in(owner: int, resources: contextlib.ExitStack) -> None:
    if os.getpid() == owner:  # A vector environment's forked worker has a copy of every other.
        resources.close()


gymnasium.register("Passes-v0", "compiler_opt.rl.passes_env:PassesEnv")
gymnasium.register("Custom-v0", f"{__name__}:CompilerEnv")
for _found in catalogue.problems():
    gymnasium.register(
        f"{_found.name.capitalize()}-v0", f"{__name__}:CompilerEnv", kwargs={"problem": _found.name}
    )
