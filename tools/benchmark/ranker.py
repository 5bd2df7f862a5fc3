"""Trains the networks that rank `tune`'s trials."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import json
import math
import pathlib
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.kinds import LlvmOption
from compiler_opt.compiling.setting import Setting
from compiler_opt.compiling.workers import executors
from compiler_opt.llvm import llvm_options
from compiler_opt.policies import loading
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import credit, flips, link_program, ranking, settings, starts
from compiler_opt.shrink.search.candidate_features import CandidateFeatures, Description
from compiler_opt.shrink.search.climb import TrialError
from compiler_opt.shrink.search.moves.packed_flips import PackedFlips
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.tools import setup
from tools.benchmark import bench, projects, shipped

Lesson = tuple[str, Description, float]  # Its kind, the trial, and the bytes it saved.
_MODULES_PER_BUILD = 8
# For a module and for a link: compiles of flips, and options tried.
_EFFORT = {False: (7, 3), True: (8, 6)}
# A rare windfall would otherwise decide the fit.
_MOST_BYTES = {ranking.FLIPS: 150, ranking.OPTIONS: 2000}
# Larger networks did no better on projects that were left out of the fit.
_HIDDEN = {ranking.FLIPS: (32,), ranking.OPTIONS: ()}
_WEIGHT_DECAY = {ranking.FLIPS: 1e-2, ranking.OPTIONS: 1e-3}


class _Recorder(PackedFlips):
    """Keeps each measured flip. Flips that were credited together share the gain."""

    def __init__(self, climb: UnitClimb) -> None:
        super().__init__(climb)
        self.lessons: list[Lesson] = []

    def learn(
        self,
        effects: Sequence[credit.Effect[flips.Flip]],
        violations: Sequence[screen.Violation],
        winners: dict[Setting, int],
        before: CompiledModule,
    ) -> None:
        features = CandidateFeatures(self._climb, winners, before)
        for effect in effects:
            gain = effect.gain / features.binaries / max(len(effect.flips), 1)
            self.lessons += [(ranking.FLIPS, features.describe(f), gain) for f in effect.flips]
        super().learn(effects, violations, winners, before)


def _lessons(job: Job, seed: int) -> list[Lesson]:
    """Searches in a random order, so that no earlier ranking shapes the data."""
    compiles, options = _EFFORT[bool(job.traits)]
    if job.under_policy and job.under_policy.policy_path and job.state.code.calls:
        job = dataclasses.replace(job, state=starts.from_policy(job, 3))
    climb = UnitClimb(job, compiles, seed, settings.Tune(ranked=False))
    climb.run([recorder := _Recorder(climb)])
    features = CandidateFeatures(climb, climb.settings, climb.measurement)
    for name in random.Random(seed).sample(job.llvm_options, options):
        with contextlib.suppress(TrialError):
            trying = flips.applied([option := flips.Flip(LlvmOption(name))], climb.settings)
            code = climb.measure(trying)
            gain = 0 if climb.violations(trying, code) else climb.cost - climb.objective(code)
            lesson = ranking.OPTIONS, features.describe(option), gain / features.binaries
            recorder.lessons.append(lesson)
    return recorder.lessons


def _measure(checkout: projects.Checkout, executor: executors.Executor) -> list[Lesson]:
    workspace, generator = setup.open_corpus(str(checkout.corpus)), random.Random(checkout.name)
    program = link_program.program_for(workspace, workspace.corpus.origin["binaries"])
    program.compile_plain(executor)
    program.install_guards(Guards(), (), screen.Known())
    program.llvm_options = llvm_options.supported(workspace.compiler)
    names = sorted(filter(program.counts, program.targets))
    policies = ["", *[loading.resolve(loading.BUILTIN)] * 3] if program.takes_policy else [""]
    tasks = [
        executor.submit(
            _lessons, program.job(name, generator.choice(policies)), generator.getrandbits(32)
        )
        for name in generator.sample(names, min(len(names), _MODULES_PER_BUILD))
    ]
    return [lesson for task in tasks for lesson in task.result()]


def lessons(on: bench.Bench) -> dict[str, Any]:
    """Measures random flips and options on the builds that `builtin` trains on, for `ranker`."""
    with (
        executors.LocalExecutor(projects.WORKERS) as executor,
        concurrent.futures.ThreadPoolExecutor(projects.WORKERS) as pool,  # A link is one task.
    ):
        checkouts = shipped.training_builds(on)
        found = list(pool.map(lambda checkout: _measure(checkout, executor), checkouts))
    by_build = {str(c.root.relative_to(on.work)): f for c, f in zip(checkouts, found, strict=True)}
    (on.work / "unit_climb.json").write_text(json.dumps(by_build))
    return {kind: sum(lesson[0] == kind for f in found for lesson in f) for kind in _HIDDEN}


def fit(kind: str, found: Sequence[Lesson]) -> dict[str, Any]:
    """Poisson regression, whose best fit is the logarithm of the mean gain."""
    from compiler_opt.data.tf_import import tf

    descriptions, gains = zip(*((d, gain) for k, d, gain in found if k == kind), strict=True)
    names = sorted(set().union(*descriptions))
    rows, targets = ranking.rows(descriptions, names), np.clip(gains, 0, _MOST_BYTES[kind])
    mean, scale, typical = rows.mean(0), rows.std(0).clip(0.3), targets.mean()
    tf.keras.utils.set_random_seed(0)
    decay = tf.keras.regularizers.L2(_WEIGHT_DECAY[kind])
    model = tf.keras.Sequential(
        [tf.keras.layers.Dense(units, "relu", kernel_regularizer=decay) for units in _HIDDEN[kind]]
        + [
            tf.keras.layers.Dense(
                1, "exponential", kernel_initializer="zeros", kernel_regularizer=decay
            )
        ]
    )
    steps, batch = 1500, 256
    rate = tf.keras.optimizers.schedules.CosineDecay(5e-3, steps)
    model.compile(tf.keras.optimizers.Adam(rate, clipnorm=1), "poisson", steps_per_execution=100)
    data = tf.data.Dataset.from_tensor_slices(((rows - mean) / scale, targets / typical))
    model.fit(data.shuffle(len(rows)).repeat().batch(batch), steps_per_epoch=steps, verbose=0)
    layers = [[array.astype(float) for array in layer.get_weights()] for layer in model.layers]
    layers[0][0] /= scale[:, None]
    layers[0][1] -= mean @ layers[0][0]
    layers[-1][1] += math.log(typical)
    return {"inputs": names, "layers": [[a.round(4).tolist() for a in layer] for layer in layers]}


def ranker(on: bench.Bench) -> dict[str, Any]:
    """Fits the ranking to `lessons`, and writes it over the package's."""
    counts = on.figures("lessons")
    by_build = json.loads((on.work / "unit_climb.json").read_text())
    found = [lesson for build in by_build.values() for lesson in build]
    stored = {kind: fit(kind, found) for kind in _HIDDEN}
    provenance = {"command": "python -m tools.benchmark lessons ranker", "trials": counts}
    pathlib.Path(ranking.PATH).write_text(json.dumps({"provenance": provenance, **stored}) + "\n")
    return {"installed in": ranking.PATH}
