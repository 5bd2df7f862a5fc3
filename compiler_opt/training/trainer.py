"""The training loop: run an algorithm's rounds, judge them, keep the best, checkpoint, export."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

from compiler_opt import errors, progress, results
from compiler_opt.data import trace as traces
from compiler_opt.execution import executors
from compiler_opt.policies import loading, network, storage
from compiler_opt.problems import problem as problems
from compiler_opt.rl import workspace
from compiler_opt.rl.settings import Collect
from compiler_opt.rl.workspace import Workspace
from compiler_opt.training import (
    catalogue,
    dataset,
    distillation,
    export,
    importance,
    learner,
    run_directory,
    strategy,
)
from compiler_opt.training import validation as validating
from compiler_opt.training.algorithms import interface
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position
from compiler_opt.training.settings import RunSettings


def train(
    placement: strategy.Placement,
    root_dir: str,
    settings: RunSettings,
    *,
    snapshot_path: str | None = None,
    workspaces: Sequence[Workspace] = (),
    executor: executors.Executor | None = None,
    policy_path: str | None = None,
    seconds: float | None = None,
    seed: int = 0,
    validation: Sequence[Workspace] = (),
) -> results.TrainingLog:
    """Trains from a snapshot or on corpora, into ROOT_DIR/policy, or resumes doing so."""
    deadline = time.monotonic() + (seconds or math.inf)
    contents = dataset.Contents.of(snapshot_path, settings.snapshot) if snapshot_path else None
    problem = _problem(contents, settings, policy_path) if contents else workspaces[0].problem
    name = settings.train.agent or _default_agent(contents, problem)
    given = loading.resolve(policy_path) if policy_path else ""
    if given and not isinstance(loading.load(given), network.Network) and snapshot_path:
        raise errors.TrainingError(
            "an MLGO policy's weights do not fit our network, so it is cloned instead. "
            f"Give --data_path, or a snapshot from: collect --policy_path={policy_path}"
        )
    described = {
        "agent": name,
        "problem": problem.name,
        "reward": settings.of(Collect).reward,
        "counts": _counts(workspaces, validation),
        "data": [snapshot_path] if snapshot_path else [w.corpus.path for w in workspaces],
        "compilers": sorted({w.compiler.version for w in workspaces}),
        "warm_start": policy_path,
        "seed": seed,
        "replicas": placement.num_replicas,
    }
    directory = run_directory.RunDirectory(root_dir, placement.is_chief)
    with contextlib.closing(directory):
        context = Context(
            placement,
            settings,
            problem,
            contents.features if contents else workspaces[0].support.true_features,
            seed=seed,
            directory=directory,
            deadline=deadline,
            snapshot_path=snapshot_path or "",
            workspaces=workspaces,
            executor=executor or executors.InlineExecutor(),
            given_policy_path=given,
            validation=validation,
        )
        context.on_chief(lambda: directory.open(settings.as_gin))
        position = Position(name, contents.identity if contents else None)
        run = _Run(catalogue.load_all()[name](context), position, described)
        run.start()
        try:
            run.loop()
        except KeyboardInterrupt:
            if placement.spans_processes or run.position.best_round is None:
                raise
            run.finish()
            raise
        return run.finish()


def _problem(
    contents: dataset.Contents, settings: RunSettings, policy_path: str | None
) -> problems.Problem:
    """A snapshot's, if the settings and the policy to start from agree with it."""
    how, found = settings.of(Collect), contents.problem.name
    how = dataclasses.replace(how, problem=how.problem or found, runner=None)
    problem = workspace.chosen_problem(how, policy_path)
    if problem.name != found:
        raise errors.TrainingError(
            f"the snapshot holds {found} decisions, and Collect.problem is {problem.name!r}. "
            "Leave that setting, or its config, out."
        )
    if workspace.describe_vocabulary(problem).get("vocabulary_sha256") != contents.vocabulary:
        raise errors.TrainingError(
            "the snapshot and the run differ in their IR2Vec vocabulary. Set "
            "Collect.ir2vec_vocabulary as it was for `collect`."
        )
    return problem


def _counts(workspaces: Sequence[Workspace], validation: Sequence[Workspace]) -> str:
    """The kind of text by which rounds are judged."""
    if validation:
        is_linked = all(map(validating.is_linked, validation))
    else:
        is_linked = bool(workspaces) and all(w.is_linked for w in workspaces)
    return "linked" if is_linked else "object"


def _default_agent(contents: dataset.Contents | None, problem: problems.Problem) -> str:
    if contents:
        return "imitation" if traces.HISTORY in contents.others else "bc"
    return "imitation" if problem.default_feature else "es"


class _Run:
    def __init__(
        self, algorithm: interface.Algorithm, position: Position, described: dict[str, Any]
    ) -> None:
        self._algorithm, self._context, self._described = algorithm, algorithm.context, described
        self._directory, self.position = algorithm.context.directory, position
        self._clock = time.monotonic()

    def start(self) -> None:
        algorithm, directory, context = self._algorithm, self._directory, self._context
        checkpoint = directory.load()
        context.on_chief(lambda: None)  # All have looked before the chief writes one.
        if checkpoint is None:
            start, incumbent = algorithm.begin(self.position)
            context.on_chief(lambda: storage.save(start, directory.start_path))
            algorithm.set_up(start)
            if incumbent is not None:
                score, figures = algorithm.judge(incumbent)
                self._keep(incumbent, score)
                self._record(figures)
            return
        stored, state = checkpoint
        if (stored.algorithm, stored.snapshot) != (self.position.algorithm, self.position.snapshot):
            raise errors.TrainingError(
                f"{directory.root} holds a run of another agent or on another snapshot. "
                + directory.advice_to_move_on
            )
        start, problem = storage.load(directory.start_path), context.problem
        if (start.problem.name, start.problem.vocabulary) != (problem.name, problem.vocabulary):
            raise errors.TrainingError(
                f"{directory.root} holds a run for {start.problem.name}, and this one has another "
                "problem or vocabulary. Give the same settings, or another --root_dir."
            )
        self.position = stored
        progress.say(f"Resuming after round {stored.round}.")
        algorithm.set_up(start)
        algorithm.learner.restore(state)
        directory.publish(self._best())

    def loop(self) -> None:
        algorithm, position, context = self._algorithm, self.position, self._context
        how = context.settings.train
        is_open_ended = algorithm.gathers_data and math.isfinite(context.deadline)
        total = how.rounds or (None if is_open_ended else algorithm.default_rounds)
        is_last = position.round >= (total or math.inf)
        with progress.Progress("train", total, "rounds", position.round) as bar:
            while not is_last:
                started, first_step = time.monotonic(), position.step
                figures = algorithm.run_round(position)
                position.round += 1
                seconds = time.monotonic() - started
                if isinstance(algorithm.learner, learner.GradientLearner):
                    decisions = (position.step - first_step) * how.batch_size
                    figures["decisions_per_second"] = decisions / seconds
                # Imitation's rounds are long, but stop collecting when the time is up.
                is_late = context.seconds_left() < min(seconds, 10) / 2
                is_last = bool(context.placement.from_chief(position.round == total or is_late))
                if is_last or position.round % algorithm.rounds_per_evaluation == 0:
                    candidate = algorithm.policy
                    score, judged = algorithm.judge(candidate)
                    figures |= judged
                    score = -position.round if score is None else score
                    if position.best_score is None or score < position.best_score:
                        self._keep(candidate, score)
                self._record(figures)
                bar.advance(note=self._headline())

    def _keep(self, best: network.Network, score: float | None) -> None:
        position, directory = self.position, self._directory
        position.best_round, position.best_score = position.round, score
        provenance = {**self._described, "round": position.round, "compiles": position.compiles}
        best = dataclasses.replace(best, provenance=provenance)
        self._context.on_chief(lambda: storage.save(best, directory.earlier_path(position.round)))
        directory.publish(best)

    def _record(self, figures: interface.Figures) -> None:
        position, now = self.position, time.monotonic()
        position.seconds, self._clock = position.seconds + now - self._clock, now
        place = {
            "round": position.round,
            "compiles": position.compiles,
            "seconds": position.seconds,
        }
        position.curve.append({**place, **{name: float(v) for name, v in figures.items()}})
        if position.best_round is not None:
            self._directory.save(position, self._algorithm.learner.state)
        self._directory.log(position.step, figures, self._log({}))

    def _best(self) -> network.Network:
        return storage.load(self._directory.earlier_path(self.position.best_round or 0))

    def _headline(self) -> str:
        position = self.position
        figures = next((p for p in position.curve if p["round"] == position.best_round), {})
        is_spills = self._described["reward"] == "spill_cost"
        what = "spill cost" if is_spills else f"{self._described['counts']} text"
        if (growth := -figures.get("held_out_saving", 0)) > 0:
            return f"the best adds {growth:.2%} to held-out {what}, so needs more training"
        if "held_out_saving" in figures:
            return f"the best saves {figures['held_out_saving']:.2%} of held-out {what}"
        if "held_out_agreement" in figures:
            return f"the best agrees on {figures['held_out_agreement']:.2%} of held-out decisions"
        return "the last is kept, since stored traces cannot judge it"

    def _log(self, feature_importance: dict[str, float]) -> results.TrainingLog:
        failures = self._context.corpora.failures if self._context.workspaces else {}
        return {
            "format_version": results.FORMAT_VERSION,
            "kind": "training",
            "settings": self._described,
            "rounds": self.position.round,
            "best_round": self.position.best_round,
            "headline": self._headline(),
            "curve": self.position.curve,
            "failures": [{"name": name, "message": text} for name, text in failures.items()],
            "importance": feature_importance,
        }

    def finish(self) -> results.TrainingLog:
        """Exports the best policy for LLVM's builds, distilled if it needs other inputs."""
        best, context = self._best(), self._context
        data = self._algorithm.training_data(
            dataclasses.replace(self.position, sizes={}, averages={})
        )
        log = self._log(importance.of_features(best, data))
        embedded = best if best.is_embeddable else distillation.distil(context, best, data)
        write = functools.partial(export.write_for, best, embedded)
        context.on_chief(lambda: self._directory.publish(best, write))
        self._directory.log(self.position.step, {}, log)
        return log
