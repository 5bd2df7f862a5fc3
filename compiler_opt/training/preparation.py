"""Works out what a run learns and by which algorithm, and refuses settings that do not agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from compiler_opt import errors
from compiler_opt.base import user_code
from compiler_opt.compiling.workspace import describe_vocabulary
from compiler_opt.problems import problem as problems
from compiler_opt.rl import exploration, own_runner, workspace
from compiler_opt.rl.settings import Collect
from compiler_opt.training import catalogue, host
from compiler_opt.training import validation as validating
from compiler_opt.training.algorithms import interface
from compiler_opt.training.contents import Contents, records
from compiler_opt.training.context import Context
from compiler_opt.training.settings import RunSettings


def problem_of(
    contents: Contents, settings: RunSettings, policy_path: str | None
) -> problems.Problem:
    """The snapshots', if the settings and the policy to start from agree with it."""
    how, held = settings.of(Collect), contents.problem
    how = dataclasses.replace(how, problem=how.problem or held)
    problem = workspace.chosen_problem(how, policy_path)
    if (problem.name, problem.choices) != (held.name, held.choices):
        raise errors.TrainingError(
            f"the snapshot holds {held.name} decisions, and Collect.problem is {problem.name!r}. "
            "Leave that setting, or its config, out."
        )
    if describe_vocabulary(problem).get("vocabulary_sha256") != contents.vocabulary:
        raise errors.TrainingError(
            "the snapshot and the run differ in their IR2Vec vocabulary. Set "
            "Collect.ir2vec_vocabulary as it was for `collect`."
        )
    return problem


def check_rewards(contents: Contents, settings: RunSettings) -> None:
    """Stored rewards must all count the same thing, and the thing that the settings name."""
    how = settings.of(Collect)
    chosen = {"runner": how.runner, "cost": how.cost}
    wanted = {key: user_code.name_of(value) for key, value in chosen.items() if value}
    for path, measure in contents.measures.items():
        for key, name in wanted.items():
            is_factory = key == "runner" and not isinstance(how.runner, type)
            if key not in measure or not (is_factory or measure[key] == name):
                raise errors.TrainingError(
                    f"Collect.{key} is {name}, and the rewards in {path} were measured without "
                    "it. Collect again with that setting, or give --data_path."
                )
        other, its_measure = next(iter(contents.measures.items()))
        if measure != its_measure:
            raise errors.TrainingError(
                f"the rewards in {other} and in {path} come from different runners or costs. Leave "
                "one --snapshot_path out."
            )


@host.on_host()
def warn_of_nothing_to_learn(contents: Contents, settings: RunSettings) -> None:
    """If the snapshots never explored, or have only rewards of 0."""
    if contents.has_flips:
        return
    watch = exploration.Watch(contents.problem)
    for path in contents.paths:
        watch.see(records(path, settings.snapshot, (0, 1)).as_numpy_iterator())
    watch.finish()


def counts(
    workspaces: Sequence[workspace.LearningWorkspace],
    validation: Sequence[workspace.LearningWorkspace],
) -> str:
    """The kind of text by which rounds are judged."""
    if validation:
        is_linked = all(map(validating.is_linked, validation))
    else:
        is_linked = bool(workspaces) and all(w.is_linked for w in workspaces)
    return "linked" if is_linked else "object"


def algorithm_for(
    settings: RunSettings,
    contents: Contents | None,
    workspaces: Sequence[workspace.LearningWorkspace],
) -> tuple[str, Callable[[Context], interface.Algorithm]]:
    """Its name in a checkpoint, and its class."""
    agent = settings.train.agent
    if callable(agent):
        return user_code.name_of(agent), lambda context: _own_algorithm(agent, context)
    if agent:
        name = agent
    elif contents:
        name = "imitation" if contents.has_flips else "credit" if contents.has_explored else "bc"
    elif workspaces[0].problem.is_per_function:
        name = "es"
    else:
        can_flip = workspaces[0].problem.default_feature and not workspaces[0].own_measure
        name = "imitation" if can_flip else "credit"
    return name, catalogue.load_all()[name]


def _own_algorithm(maker: Callable[..., object], context: Context) -> interface.Algorithm:
    algorithm = own_runner.build("Train.agent", maker, context)
    if not isinstance(algorithm, interface.Algorithm):
        raise errors.TrainingError(
            f"Train.agent gave a {type(algorithm).__name__}. It must extend Algorithm."
        )
    return algorithm
