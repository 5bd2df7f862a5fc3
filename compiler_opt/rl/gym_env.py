"""Gymnasium environments: Inlining-v0, Eviction-v0, Priority-v0, and one for any other problem.

    env = gymnasium.make("compiler_opt.rl.gym_env:Inlining-v0", data_path="corpus")

An episode is one compile of a module, and its last step has the reward.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from typing import Any

import gymnasium
import numpy as np

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.llvm import process, session
from compiler_opt.policies import inputs as network_inputs
from compiler_opt.problems import catalogue, support
from compiler_opt.rl import settings, size_cache, workspace

_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class CompilerEnv(gymnasium.Env):
    """An observation is what our own networks get, and an action is numbered as theirs are."""

    def __init__(
        self,
        data_path: str | os.PathLike[str],
        problem: str,
        *,
        clang_path: str | None = None,
        module_filter: str | None = None,
        ir2vec_vocabulary: str | None = None,
    ) -> None:
        corpus = corpora.load(os.fspath(data_path), module_filter)
        compiler = support.find_compiler(clang_path, corpus.origin.get("compiler"))
        how = settings.Collect(
            problem=problem, ir2vec_vocabulary=ir2vec_vocabulary and os.fspath(ir2vec_vocabulary)
        )
        self._workspace = workspace.Workspace(corpus, compiler, collecting=how).with_problem()
        self._workspace.support.require_channel()
        self._problem, self._runner = self._workspace.problem, self._workspace.problem_runner()
        features = tuple(self._workspace.support.true_features)
        self.feature_names = [spec.name for spec in features]
        self._inputs = network_inputs.Inputs(features, problem=self._problem)
        bound = 2 * float(network_inputs.squash(np.array(np.inf))) + 1
        self.observation_space = gymnasium.spaces.Box(-bound, bound, self._inputs.shape, np.float32)
        actions = self._problem.logits(np.zeros((1, len(self._problem.score_weights)))).shape[1]
        self.action_space = gymnasium.spaces.Discrete(self._inputs.candidates or actions)
        self._mask = np.ones(self._inputs.candidates or actions, np.int8)
        self._useless: set[corpora.Module] = set()
        self._session: session.Session | None = None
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
                    if question := self._start(module):
                        return self._observe(question)
                except process.ToolError as error:
                    progress.say(f"failed {module.name}: {error}")
                self._useless.add(module)
        self.close()
        which = f"no module called {name} that" if name else "no module that"
        raise errors.CorpusError(
            f"the corpus has {which} compiles and has {self._problem.name} decisions."
        )

    def step(self, action: Any) -> _Step:
        """An action that the mask forbids gives way to the default one, and `info` says so."""
        if self._session is None:
            raise gymnasium.error.ResetNeeded("no compile is under way. Call reset.")
        if not 0 <= (index := int(action)) < len(self._mask):
            raise ValueError(f"the action is {action}, and must be 0 to {len(self._mask) - 1}.")
        is_legal = bool(self._mask[index])
        advice = self._problem.advice(index) if is_legal else self._default_advice()
        self._session.restart_clock()
        try:
            self._session.advise(advice)
            question = self._session.next_question()
        except process.ToolError as error:
            return self._end(0.0, is_whole=False, error=str(error))
        if question:
            observation, info = self._observe(question)
            return observation, 0.0, False, False, info | {"illegal_action": not is_legal}
        paths, default = self._module.file_paths, self._default_size()
        size = self._runner.text_size(self._output, paths, is_default=False)
        sizes = {"default_size": default, "policy_size": size, "illegal_action": not is_legal}
        return self._end(1 - size / default if default else 0.0, is_whole=True, **sizes)

    def action_masks(self) -> np.ndarray:
        """True for each action that is legal now. Maskable agents look for this name."""
        return self._mask.astype(bool)

    def close(self) -> None:
        """Ends any compile. The environment can be reset again."""
        self._session = None
        self._resources.close()

    def _start(self, module: corpora.Module) -> session.Question | None:
        self.close()
        # A TemporaryDirectory would go first at exit, from under the compile.
        directory = tempfile.mkdtemp(prefix="compiler-opt-")
        self._resources.callback(shutil.rmtree, directory)
        self._module, self._output, base = module, f"{directory}/o", f"{directory}/channel"
        command = [*self._runner.compiler.command(module.file_paths), "-o", self._output]
        command += self._problem.flags(base, is_learned=True)
        self._session = self._resources.enter_context(session.Session(command, [base]))
        question = self._session.next_question()
        self._header = self._session.episodes[0].header
        self._record = np.dtype([(s.name, s.dtype, (s.size,)) for s in self._header.features])
        return question

    def _observe(self, question: session.Question) -> tuple[np.ndarray, dict[str, Any]]:
        self._question = question
        features: Any = np.frombuffer(question.observation, self._record)
        rows = self._inputs.rows(features)[0].astype(np.float32)
        if self._problem.mask_feature:
            self._mask = rows[:, -1].astype(np.int8)
        info = {"module": self._module.name, "function": question.context or ""}
        return rows, info | {"action_mask": self._mask.copy()}

    def _default_advice(self) -> Any:
        advisor = self._problem.default_advisor()
        advisor.start(self._header, bytearray())
        return advisor.advise(self._question)

    def _default_size(self) -> int:
        key = self._workspace.key(self._module)
        with contextlib.closing(size_cache.SizeCache()) as sizes:
            if not (size := sizes.get(key)):
                sizes.put(key, size := self._runner.size(self._module.file_paths))
        return size

    def _end(self, reward: float, *, is_whole: bool, **facts: Any) -> _Step:
        observation, info = self._observe(self._question)
        self.close()
        return observation, reward, is_whole, not is_whole, info | facts


def _close_in(owner: int, resources: contextlib.ExitStack) -> None:
    if os.getpid() == owner:  # A vector environment's forked worker has a copy of every other.
        resources.close()


for _found in catalogue.problems():
    gymnasium.register(
        f"{_found.name.capitalize()}-v0", f"{__name__}:CompilerEnv", kwargs={"problem": _found.name}
    )
