"""Searches a whole corpus: spends the budget in rounds, on the modules with most to gain."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from compiler_opt import errors, progress
from compiler_opt.data import corpus as corpora
from compiler_opt.rl import executors, failures, inlining_runner
from compiler_opt.tuning import flips, link_model, module_search, plan, settings

_MAX_MODULES_PER_ROUND = 256
_GRACE_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Budget:
    compiles_per_module: int | None = None
    seconds: float | None = None


@dataclasses.dataclass
class Target:
    """A module being tuned. Twins, such as one source built for two programs, share its result."""

    twins: list[corpora.Module]
    plain: flips.Build
    state: module_search.State
    failed: bool = False

    @property
    def module(self) -> corpora.Module:
        return self.twins[0]

    @property
    def answers(self) -> plan.Answers | None:
        return None if self.state.build.pieces == self.plain.pieces else self.state.build.answers


def _survey(runner: inlining_runner.InliningRunner, file_paths: Sequence[str]) -> Any:
    started = time.monotonic()
    build = flips.compile_plainly(runner, file_paths)
    return module_search.State(build, compiles=1, seconds_per_compile=time.monotonic() - started)


class Search:
    """Rounds are applied in a fixed order, so the result does not depend on the workers."""

    def __init__(
        self,
        corpus: corpora.Corpus,
        runner: inlining_runner.InliningRunner,
        executor: executors.Executor,
        budget: Budget,
        *,
        policy_path: str = "",
        seed: int = 0,
        on_trace: Callable[[bytes], None] | None = None,
    ) -> None:
        self.corpus, self.runner, self._executor = corpus, runner, executor
        self._budget, self._policy_path, self._seed = budget, policy_path, seed
        self._on_trace = on_trace
        self._options = settings.Tune()
        self._started = time.monotonic()
        self._deadline = self._started + (budget.seconds or math.inf)
        self._tried_deals: set[str] = set()
        self.interrupted = False
        self.failures = failures.Failures(len(corpus.modules))
        self.targets: dict[str, Target] = {}
        self.curve: list[dict[str, float]] = []

    def survey(
        self,
        binaries: Sequence[str],
        earlier: Mapping[str, tuple[flips.Build, module_search.State]] | None = None,
    ) -> None:
        """Compiles every module plainly, to learn what the binaries are made of.

        `earlier` has the plain build and the state of the modules that an earlier run searched.
        """
        earlier = earlier or {}
        modules = [module for module in self.corpus.largest_first() if module.name not in earlier]
        tasks = ((m, functools.partial(_survey, self.runner, m.file_paths)) for m in modules)
        states = {}
        with progress.Progress("baseline", len(modules), "modules") as bar:
            for module, state in executors.fan_out(self._executor, tasks, lambda: self._deadline):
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
        for module in self.corpus.modules:
            if module.name in earlier:
                states[module] = module_search.State(earlier[module.name][0])
        if not states:
            raise errors.Error("no module could be compiled.")
        known: dict[object, Target] = {}
        for module, state in sorted(states.items(), key=lambda item: item[0]):
            sizes = frozenset((name, piece.size) for name, piece in state.build.pieces.items())
            key = (self.corpus.source_of(module), sizes) if binaries else module
            known.setdefault(key, Target([], state.build, state)).twins.append(module)
        self.targets = {target.module.name: target for target in known.values()}
        self.model = link_model.Model(
            binaries, {n: t.plain.pieces for n, t in self.targets.items()}
        )
        self.default_size, self._first_size = self.model.true_size, self.model.size
        self.adopt({name: earlier[name][1] for name in self.targets if name in earlier})
        self._note_progress()

    def resume(self, curve: list[dict[str, float]], default_size: int | None) -> None:
        self.curve, self.default_size = curve, default_size or self.default_size
        self._started -= curve[-1]["seconds"]

    def forget_gains(self) -> None:
        for name, target in self.targets.items():
            self.follow(name, module_search.State(target.plain, compiles=target.state.compiles))

    @property
    def saved(self) -> int:
        return self._first_size - self.model.size

    @property
    def compiles(self) -> int:
        return sum(target.state.compiles for target in self.targets.values())

    def rounds(self) -> Iterator[None]:
        """Searches, pausing after each round."""
        limit = self._budget.compiles_per_module
        linked = sum(map(self.model.counts, self.targets))
        self._bar = progress.Progress("tune", limit and limit * linked, "compiles", self.compiles)
        with self._bar:
            while time.monotonic() < self._deadline and (chosen := self._choose()):
                before = self.compiles
                jobs = {target.module.name: self._job(target) for target in chosen}
                for name, state in self._run(jobs).items():
                    self.adopt({name: state})
                self._make_deals()
                self._note_progress()
                yield
                if self.compiles == before:
                    break

    def exploration(
        self, name: str, policy_path: str, compiles: int, seed: int
    ) -> module_search.Job | None:
        """A job that measures random flips of a policy's decisions, if the module is linked."""
        if name not in self.targets or not self.model.counts(name):
            return None
        return dataclasses.replace(
            self._job(self.targets[name]),
            explores=True,
            keep_flips=True,
            policy_path=policy_path,
            compiles=compiles,
            seed=seed,
        )

    def follow(self, name: str, state: module_search.State) -> None:
        """Takes a module's new state, better or not."""
        self.model.replace(name, state.build.pieces)
        self.targets[name].state = state

    def _note_progress(self) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        self.curve.append({"compiles": self.compiles, "seconds": seconds, "saved": self.saved})

    def _compiles_left(self, target: Target) -> float:
        return (self._budget.compiles_per_module or math.inf) - target.state.compiles

    def _choose(self) -> list[Target]:
        def rate(target: Target) -> float:
            # Bitcode bytes stand in for seconds, which would differ from run to run.
            promise = target.state.promise if target.state.started else math.inf
            return promise / (target.module.size() + 20_000)

        active = [
            target
            for name, target in self.targets.items()
            if self.model.counts(name) and not target.failed and rate(target) > 0
            if self._compiles_left(target) >= 1 + target.state.started
        ]
        active.sort(key=rate, reverse=True)
        count = _MAX_MODULES_PER_ROUND
        if self._budget.seconds is not None and active and active[0].state.started:
            count = min(count, max(len(active) // 2, 4 * self._executor.num_workers))
        return sorted(active[:count], key=lambda target: -target.module.size())

    def _job(self, target: Target, forced: flips.Rules | None = None) -> module_search.Job:
        callees = {call.callee for calls in target.state.build.calls.values() for call in calls}
        left, usual = self._compiles_left(target), self._options.compiles_per_round
        left -= left > 2 and bool(target.state.offers)  # One is kept for deals.
        return module_search.Job(
            self.runner,
            target.module.file_paths,
            self.model.scale(target.module.name, callees),
            target.state,
            self._options,
            self._policy_path,
            self._seed,
            compiles=int(left if left < usual * 1.5 else usual),
            ends_at=time.time() + self._deadline - time.monotonic(),
            keep_flips=self._on_trace is not None,
            forced=forced,
        )

    def _run(self, jobs: dict[str, module_search.Job]) -> dict[str, module_search.State]:
        """Returns, in the jobs' order, the results that came before the search had to stop."""
        states = {}
        # A compile that is under way when the time is up holds its whole round's gains.
        slowest = max(job.state.seconds_per_compile for job in jobs.values())
        end = self._deadline + _GRACE_SECONDS + 4 * slowest
        try:
            for name, result in executors.fan_out(self._executor, jobs.items(), lambda: end):
                if isinstance(result, executors.Failure):
                    self.failures.add(name, result)
                    self.targets[name].failed = True
                    continue
                states[name], traces = result
                if self._on_trace is not None:
                    for trace in traces:
                        self._on_trace(trace)
                saved = self.saved + sum(s.gain for s in states.values())
                compiles = states[name].compiles - jobs[name].state.compiles
                self._bar.advance(compiles, f"{saved:,} bytes saved")
        except KeyboardInterrupt:
            self.interrupted, self._deadline = True, -math.inf
        return {name: states[name] for name in jobs if name in states}

    def adopt(self, states: dict[str, module_search.State]) -> None:
        """Takes the modules' new results, unless together they make the whole larger."""
        size = self.model.size
        for name, state in states.items():
            self.model.replace(name, state.build.pieces)
        is_worse = self.model.size > size
        for name, state in states.items():
            target = self.targets[name]
            if is_worse:
                old = target.state
                self.model.replace(name, old.build.pieces)
                state = dataclasses.replace(
                    old, compiles=state.compiles, trials=state.trials, offers=state.offers
                )
                if not old.started:  # So the policy is no place to start from.
                    state.follows_policy = False
            target.state = state

    def _make_deals(self) -> None:
        """Drops the shared functions that go only if every module stops calling them."""
        forced: dict[str, dict[str, int]] = {}
        offered = {callee for target in self.targets.values() for callee in target.state.offers}
        for callee in sorted(offered - self._tried_deals):
            users = [self.targets[name] for name in sorted(self.model.users(callee))]
            price = sum(user.state.offers.get(callee, math.inf) for user in users)
            if users and price < self.model.cost(callee) and all(map(self._can_compile, users)):
                self._tried_deals.add(callee)
                for user in users:
                    forced.setdefault(user.module.name, {})[callee] = 1
        if forced and time.monotonic() < self._deadline:
            jobs = {name: self._job(self.targets[name], rules) for name, rules in forced.items()}
            self.adopt(self._run(jobs))

    def _can_compile(self, target: Target) -> bool:
        return not target.failed and self._compiles_left(target) >= 1
