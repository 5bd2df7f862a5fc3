"""The training loop: run an algorithm's rounds, judge them, keep the best, checkpoint, export."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler_opt import errors
from compiler_opt.base import progress, results
from compiler_opt.compiling.workers import executors
from compiler_opt.policies import loading, network, storage
from compiler_opt.rl import collector, feature_probe
from compiler_opt.rl.settings import Collect
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.training import (
    distillation,
    export,
    held_out,
    importance,
    learner,
    preparation,
    run_directory,
    strategy,
)
from compiler_opt.training.algorithms import interface
from compiler_opt.training.contents import Contents
from compiler_opt.training.context import Context
from compiler_opt.training.position import Position, Purpose
from compiler_opt.training.settings import RunSettings


def train(
    placement: strategy.Placement,
    root_dir: str,
    settings: RunSettings,
    *,
    snapshot_path: str | Sequence[str] | None = None,
    workspaces: Sequence[LearningWorkspace] = (),
    executor: executors.Executor | None = None,
    policy_path: str | None = None,
    seconds: float | None = None,
    seed: int = 0,
    validation: Sequence[LearningWorkspace] = (),
) -> results.TrainingLog:
    """Trains from snapshots or on corpora, into ROOT_DIR/policy, or resumes doing so."""
    deadline = time.monotonic() + (seconds or math.inf)
    paths = [snapshot_path] if isinstance(snapshot_path, str) else list(snapshot_path or ())
    contents = Contents.of_all(paths, settings.snapshot) if paths else None
    executor = executor or executors.InlineExecutor()
    if contents:
        problem = preparation.problem_of(contents, settings, policy_path)
        features: Sequence[Any] = contents.features
        modules, measure = contents.modules, {}
    else:
        problem, measure = workspaces[0].problem, workspaces[0].own_measure
        features = feature_probe.features(workspaces[0], executor)
        modules = [
            (m.name, collector.content_digest(m)) for w in workspaces for m in w.corpus.modules
        ]
    name, make_algorithm = preparation.algorithm_for(settings, contents, workspaces)
    given = loading.resolve(policy_path) if policy_path else ""
    described = {
        "agent": name,
        "problem": problem.name,
        "reward": settings.of(Collect).reward,
        **measure,
        "counts": preparation.counts(workspaces, validation),
        "data": paths or [w.corpus.path for w in workspaces],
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
            features,
            seed=seed,
            directory=directory,
            deadline=deadline,
            snapshot_paths=contents.paths if contents else (),
            workspaces=workspaces,
            executor=executor,
            given_policy_path=given,
            validation=validation,
        )
        if given and contents and not context.warm_network():
            raise errors.TrainingError(
                f"the weights of {policy_path} are MLGO's or another network's, so it is cloned "
                "instead. Give --data_path, or a snapshot from: "
                f"collect --policy_path={policy_path}"
            )
        context.on_chief(lambda: directory.open(settings.as_gin))
        checkpoint = directory.load()
        context.on_chief(lambda: None)  # All have looked before the chief writes one.
        position = Position(Purpose(name, contents.identity if contents else None))
        position.measure = workspaces[0].code_fingerprint if measure else ""
        # A run that is under way keeps its split, or it would be judged on what it has learned.
        position.originals = checkpoint[0].originals if checkpoint else held_out.originals(modules)
        algorithm = make_algorithm(dataclasses.replace(context, originals=position.originals))
        if contents and algorithm.uses_rewards:
            preparation.check_rewards(contents, settings)
            preparation.warn_of_nothing_to_learn(contents, settings)
        run = _Run(algorithm, position, described)
        run.start(checkpoint)
        try:
            run.loop()
        except KeyboardInterrupt:
            if placement.spans_processes or run.position.best_round is None:
                raise
            run.finish()
            raise
        return run.finish()


class _Run:
    def __init__(
        self, algorithm: interface.Algorithm, position: Position, described: dict[str, Any]
    ) -> None:
        self._algorithm, self._context, self._described = algorithm, algorithm.context, described
        self._directory, self.position = algorithm.context.directory, position
        self._clock = time.monotonic()

    def start(self, checkpoint: tuple[Position, list[np.ndarray]] | None) -> None:
        algorithm, directory, context = self._algorithm, self._directory, self._context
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
        if stored.purpose != self.position.purpose:
            raise errors.TrainingError(
                f"{directory.root} holds a run of another agent or on another snapshot. "
                + directory.advice_to_move_on
            )
        start, problem = storage.load(directory.start_path), context.problem
        if start.problem.signature != problem.signature:
            raise errors.TrainingError(
                f"{directory.root} holds a run for {start.problem.name}, and this one has another "
                "problem or vocabulary. Give the same settings, or another --root_dir."
            )
        if not context.has_design(start):
            raise errors.TrainingError(
                f"{directory.root} holds a run of another network than Train.network. "
                + directory.advice_to_move_on
            )
        measure, self.position = self.position.measure, stored
        progress.say(f"Resuming after round {stored.round}.")
        algorithm.set_up(start)
        algorithm.learner.restore(state)
        if stored.measure != measure:
            self._judge_best_again(measure)
        directory.publish(self._best())

    def _judge_best_again(self, measure: str) -> None:
        """Its score is by another cost, which no later round's could be compared with."""
        progress.say("The runner or the cost has changed, so the best round is judged again.")
        position = self.position
        score, figures = self._algorithm.judge(self._best())
        position.measure = measure
        position.best_score = position.best_score if score is None else score
        for point in position.curve:
            if point["round"] == position.best_round:
                point |= figures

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
        if names := [self._described[key] for key in ("runner", "cost") if key in self._described]:
            what = f"cost by {' and '.join(names)}"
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
