"""A corpus's modules as they stand, and the size that they add up to."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Mapping, Sequence

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.rl import environment, executors, failures, inlining_runner
from compiler_opt.tuning import flips, link_model, plan, trials


@dataclasses.dataclass
class Target:
    """A module being tuned. Twins, such as one source built for two programs, share its result."""

    twins: list[corpora.Module]
    plain: flips.Build
    state: trials.State
    failed: bool = False

    @property
    def module(self) -> corpora.Module:
        return self.twins[0]

    @property
    def answers(self) -> plan.Answers | None:
        return None if self.state.build.pieces == self.plain.pieces else self.state.build.answers


def _plain_state(runner: inlining_runner.InliningRunner, file_paths: Sequence[str]) -> trials.State:
    started = time.monotonic()
    build = flips.compile_plainly(runner, file_paths)
    return trials.State(build, compiles=1, seconds_per_compile=time.monotonic() - started)


class Survey:
    """Compiles every module plainly, to learn what the binaries are made of.

    `known` has the plain builds that an earlier run made.
    """

    def __init__(
        self,
        env: environment.Environment,
        executor: executors.Executor,
        binaries: Sequence[str],
        known: Mapping[str, flips.Build] | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.corpus, self._runner = env.corpus, env.inlining_runner()
        self.failures = failures.Failures(len(self.corpus.modules))
        states = self._compile(executor, known or {}, deadline)
        distinct: dict[object, Target] = {}
        for module, state in sorted(states.items(), key=lambda item: item[0]):
            sizes = frozenset((name, piece.size) for name, piece in state.build.pieces.items())
            key = (self.corpus.source_of(module), sizes) if binaries else module
            distinct.setdefault(key, Target([], state.build, state)).twins.append(module)
        self.targets = {target.module.name: target for target in distinct.values()}
        plain = {name: target.plain.pieces for name, target in self.targets.items()}
        self.model = link_model.Model(binaries, plain)
        self._plain_size = self.model.size

    def _compile(
        self, executor: executors.Executor, known: Mapping[str, flips.Build], deadline: float
    ) -> dict[corpora.Module, trials.State]:
        modules = self.corpus.largest_first()
        states = {m: trials.State(known[m.name]) for m in modules if m.name in known}
        tasks = {
            module: functools.partial(_plain_state, self._runner, module.file_paths)
            for module in modules
            if module not in states
        }
        with progress.Progress("baseline", len(tasks), "modules") as bar:
            for module, state in executors.fan_out(executor, tasks.items(), lambda: deadline):
                if isinstance(state, executors.Failure):
                    self.failures.add(module.name, state)
                else:
                    states[module] = state
                bar.advance()
        self.failures.check()
        if len(states) + len(self.failures.records) < len(modules):
            raise errors.Error(
                f"only {len(states)} of {len(modules)} modules were compiled once within the time "
                "budget. Give a longer --time_budget, or choose modules with --module_filter."
            )
        if not states:
            raise errors.Error("no module could be compiled.")
        return states

    @property
    def saved(self) -> int:
        return self._plain_size - self.model.size

    @property
    def compiles(self) -> int:
        return sum(target.state.compiles for target in self.targets.values())

    def counts(self, name: str) -> bool:
        """Whether a module is a target that reaches a binary."""
        return name in self.targets and self.model.counts(name)

    def subject(self, name: str, policy_path: str) -> trials.Subject:
        target = self.targets[name]
        callees = {call.callee for calls in target.state.build.calls.values() for call in calls}
        scale = self.model.scale(name, callees)
        return trials.Subject(
            self._runner, target.module.file_paths, scale, target.state, policy_path
        )

    def follow(self, name: str, state: trials.State) -> None:
        """Takes a module's new state, better or not."""
        self.model.replace(name, state.build.pieces)
        self.targets[name].state = state

    def adopt(self, states: Mapping[str, trials.State]) -> None:
        """Takes the modules' new states, unless together they make the whole larger."""
        size, before = self.model.size, {name: self.targets[name].state for name in states}
        for name, state in states.items():
            self.follow(name, state)
        if self.model.size > size:
            for name, state in states.items():
                kept = dataclasses.replace(
                    before[name], compiles=state.compiles, trials=state.trials, offers=state.offers
                )
                self.follow(name, kept)

    def adopt_best(self, states: Mapping[str, trials.State]) -> None:
        """Takes the policy's states for those modules where that makes the whole smallest.

        It starts from all of them, since a shared function goes only when every module drops it.
        """
        size, fallbacks = self.model.size, {}
        for name, state in states.items():
            fallbacks[name] = dataclasses.replace(
                self.targets[name].state, compiles=state.compiles, follows_policy=False
            )
            self.follow(name, state)
        for name, state in states.items():
            with_policy = self.model.size
            self.follow(name, fallbacks[name])
            if self.model.size >= with_policy:
                self.follow(name, state)
        if self.model.size > size:
            for name, state in fallbacks.items():
                self.follow(name, state)

    def forget_gains(self) -> None:
        for name, target in self.targets.items():
            self.follow(name, trials.State(target.plain, compiles=target.state.compiles))
