"""Opens a policy, whoever wrote it."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import process
from compiler_opt.policies import interface, python_file, storage
from compiler_opt.policies.interface import (
    DESCRIPTION,
    OUTPUT_SPEC,
    SAVED_MODEL,
    TFLITE_MODEL,
    VOCABULARY,
    WEIGHTS,
)
from compiler_opt.problems import problem as problems
from compiler_opt.problems import support as supports

BUILTIN, BUILTIN_PRIORITY = "builtin", "builtin-priority"
# Where a training run, ours or MLGO's, keeps its policy.
_SUBDIRECTORIES = ("", "policy", "saved_policy")


class Directory(str):
    """The path of a policy's files, which a cluster's worker must be sent."""

    __slots__ = ()


class InMemory(str):
    """Stands for the path of a policy that has no files, within this process."""

    policy: interface.Policy


def resolve(path: str) -> Directory:
    """Returns the directory whose files `load` will read, or the file of a policy in Python."""
    directory = find(os.fspath(path))
    if os.path.isfile(directory):
        return Directory(directory)
    is_ready = not {DESCRIPTION, TFLITE_MODEL}.isdisjoint(os.listdir(directory))
    return Directory(directory if is_ready else _converted(directory))


def find(path: str) -> str:
    """Returns the directory that a policy was saved in, which may hold only a SavedModel."""
    if path in (BUILTIN, BUILTIN_PRIORITY):
        return os.path.join(os.path.dirname(os.path.abspath(__file__)), path)
    if path.endswith(".py") and os.path.isfile(path):
        return os.path.abspath(path)
    for name in _SUBDIRECTORIES:
        directory = os.path.realpath(os.path.join(path, name))
        present = os.listdir(directory) if os.path.isdir(directory) else []
        if not {DESCRIPTION, TFLITE_MODEL, SAVED_MODEL}.isdisjoint(present):
            return directory
    state = f"has no {DESCRIPTION}" if os.path.exists(path) else "does not exist"
    raise errors.PolicyError(
        f"{path} is not a policy: it {state}. Give ROOT_DIR/policy from a training run, a policy "
        f'trained by MLGO, a FILE.py, or "{BUILTIN}".'
    )


def file_paths(directory: str) -> list[str]:
    """The files that `load` reads."""
    if os.path.isfile(directory):
        return [directory]
    ours = os.path.exists(os.path.join(directory, DESCRIPTION))
    names = (DESCRIPTION, WEIGHTS) if ours else (TFLITE_MODEL, OUTPUT_SPEC)
    return [
        path
        for name in (*names, VOCABULARY)
        if os.path.exists(path := os.path.join(directory, name))
    ]


def digest(path: str) -> str:
    """Changes when the policy does."""
    return files.digest(*file_paths(resolve(path)))


def load(path: str, problem: problems.Problem | None = None) -> interface.Policy:
    """Opens a policy, or "builtin". It is kept in memory until its files change.

    A Python file that names no problem takes the decisions of `problem`, or else inlining's.
    """
    if isinstance(path, InMemory):
        return path.policy
    directory = resolve(path)
    statuses = map(os.stat, file_paths(directory))
    policy = _load(directory, tuple((status.st_ino, status.st_mtime_ns) for status in statuses))
    return policy.taking(problem) if isinstance(policy, python_file.PythonFile) else policy


@functools.lru_cache(maxsize=4)
def _load(directory: str, stamps: object) -> interface.Policy | python_file.PythonFile:
    if os.path.isfile(directory):
        return python_file.PythonFile(directory)
    if os.path.exists(os.path.join(directory, DESCRIPTION)):
        return storage.load(directory)
    from compiler_opt.policies import mlgo  # Its interpreter is slow to import.

    return mlgo.MlgoPolicy(directory)


def forget() -> None:
    """Drops the policies that are kept in memory."""
    _load.cache_clear()


def check_problem(policy: interface.Policy, problem: problems.Problem) -> None:
    """Raises unless a policy takes a problem's decisions."""
    if policy.problem.name != problem.name:
        raise errors.PolicyError(
            f"the policy takes {policy.problem.name} decisions, and this needs one for "
            f"{problem.name}."
        )
    if policy.problem.choices != problem.choices:
        raise errors.PolicyError(
            f"the policy chooses among {policy.problem.choices} actions, and {problem.name} now "
            f"has {problem.choices}. Train a new one."
        )


def check(
    policy: interface.Policy, support: supports.Support, *, has_more_features: bool = False
) -> None:
    """Raises unless a compiler gives all that the policy needs, or a runner may add the rest."""
    check_problem(policy, support.problem)
    support.require_channel()
    if any(spec.name == policy.problem.default_feature for spec in policy.features):
        support.require_default()
    if not has_more_features:
        interface.check_features(policy.features, support.features, support.compiler.name)


def _converted(directory: str) -> str:
    """Converts a SavedModel to TFLite, once, in a process that may import TensorFlow."""
    paths = [os.path.join(base, name) for base, _, names in os.walk(directory) for name in names]
    target = files.cache_dir("policies-2", files.digest(*sorted(paths)))
    if not os.path.isdir(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as staging:
            try:
                process.run(
                    [sys.executable, "-m", "compiler_opt.policies.tflite", directory, staging]
                )
            except process.ToolError as error:
                cause = "".join(error.stderr.strip().splitlines()[-1:])
                raise errors.PolicyError(
                    f"the SavedModel in {directory} cannot be converted to TFLite: {cause}"
                ) from None
            shutil.copytree(staging, staging + ".done")
            try:
                os.rename(staging + ".done", target)
            except OSError:  # Another process got there first.
                shutil.rmtree(staging + ".done")
    return target
