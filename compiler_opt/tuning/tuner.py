"""Runs a search into a plan's directory, and checks the plan with the user's own build."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from compiler_opt import errors, files, progress
from compiler_opt.data.snapshot import options, writer
from compiler_opt.llvm import objects, process
from compiler_opt.rl import collector, environment, executors
from compiler_opt.tuning import checkpoint, plan, result, search, settings, survey


def tune(
    env: environment.Environment,
    executor: executors.Executor,
    output_path: str,
    budget: search.Budget,
    *,
    binaries: Sequence[str] = (),
    policy_path: str | None = None,
    seed: int = 0,
    build_command: str | None = None,
    snapshot_path: str | None = None,
) -> dict[str, Any]:
    """Writes a plan, which is whole and usable after every round. Returns its result."""
    env.compiler.require_heuristic()
    if build_command and not binaries:
        raise errors.Error("--build_command needs --binary, the program whose size to measure.")
    if env.corpus.origin.get("lto") or env.corpus.modules[0].has_thinlto:
        progress.say(
            "warning: this build inlines at the link (-flto), where no plan can be applied."
        )
    policy_path = policy_path or _default_policy(env)
    directory = policy_path and env.checked_policy(policy_path)
    binaries = [os.path.abspath(path) for path in binaries]
    described = {
        **env.describe(),
        "binaries": binaries,
        "policy": policy_path or "heuristic",
        "seed": seed,
        "max_compiles_per_module": budget.compiles_per_module,
        "time_budget_seconds": budget.seconds,
    }
    with _claimed(output_path), _flip_writer(env, snapshot_path) as flips:
        if build_command:
            _rebuild(build_command, binaries, None)
        for path in binaries:
            objects.image(path).require_symbols(path)
        started = time.monotonic()
        saved = checkpoint.Checkpoint(output_path, env, binaries, policy_path)
        earlier = saved.load()
        surveyed = survey.Survey(env, executor, binaries, earlier.plain, budget.deadline(started))
        surveyed.adopt({n: state for n, state in earlier.states.items() if n in surveyed.targets})
        found = search.Search(
            surveyed,
            executor,
            budget,
            started,
            policy_path=directory,
            seed=seed,
            on_trace=flips.add if flips else None,
        )
        if whole := earlier.whole:
            # By now the binary may have been rebuilt with the plan.
            found.resume(whole["curve"], None if build_command else whole["default_size"])
            progress.say(f"Resuming after {surveyed.compiles} compiles.")

        def write() -> dict[str, Any]:
            saved.save(found)
            return _write(found, output_path, env.compiler.version, described)

        for _ in found.rounds():
            write()
        outcome = write()
        if build_command and not found.interrupted:
            outcome = _verify(found, outcome, output_path, build_command, binaries)
    return outcome


def _default_policy(env: environment.Environment) -> str:
    default = settings.Tune().default_policy
    try:
        return default and env.checked_policy(default) and default
    except errors.PolicyError as error:
        progress.say(f"warning: tuning without the {default} policy: {error}")
        return ""


@contextlib.contextmanager
def _claimed(path: str) -> Iterator[None]:
    files.claim_directory(path, "plan", {plan.DESCRIPTION, checkpoint.DIRECTORY}.__contains__)
    if (lock := files.try_lock(path)) is None:
        raise errors.Error(f"another tune is writing {path}. Wait for it, or choose another path.")
    try:
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def _flip_writer(env: environment.Environment, path: str | None) -> Iterator[writer.Writer | None]:
    if not path:
        yield None
        return
    chosen = options.Snapshot()
    with writer.Writer(chosen.writer_path(path), os.urandom(16).hex(), chosen) as run:
        yield run
        # A finished search that is run again measures nothing, and must not erase what it did.
        if run.elements:
            run.commit({"made_by": "tune", **env.describe(), "features": collector.features(env)})


def _write(
    found: search.Search, path: str, compiler: str, described: dict[str, Any]
) -> dict[str, Any]:
    entries = (
        plan.Entry(twin.name, found.survey.corpus.source_of(twin), target.answers)
        for target in found.survey.targets.values()
        for twin in target.twins
    )
    plan.write(path, compiler, entries)
    outcome = result.describe(found, described)
    files.write_json(os.path.join(path, plan.RESULT), outcome)
    return outcome


def _rebuild(command: str, binaries: Sequence[str], plan_path: str | None) -> int:
    progress.say(f"Building {'with' if plan_path else 'without'} the plan: {command}")
    variables = [
        "COMPILER_OPT_POLICY=",
        f"COMPILER_OPT_PLAN={os.path.abspath(plan_path) if plan_path else ''}",
    ]
    limits = process.Limits(settings.Tune().build_deadline_seconds, None)
    # Through a file, since a server that the build starts would hold a pipe open.
    with tempfile.NamedTemporaryFile(prefix="compiler-opt-") as log:
        script = f"exec >{shlex.quote(log.name)} 2>&1\n{command}"
        try:
            process.run(["env", *variables, "/bin/sh", "-c", script], limits)
        except process.ToolError as error:
            output = log.read()[-4000:].decode(errors="replace")
            raise errors.Error(
                f"--build_command {error.reason.partition(' ')[2]}:\n{output}"
            ) from None
    return sum(objects.text_size(path) for path in binaries)


def _verify(
    found: search.Search, outcome: dict[str, Any], path: str, command: str, binaries: Sequence[str]
) -> dict[str, Any]:
    """Measures the plan, and empties one that makes the binaries larger."""
    before = files.digest(*binaries)
    size = _rebuild(command, binaries, path)
    if found.survey.saved and files.digest(*binaries) == before:
        raise errors.Error(
            f"the plan is in {path}, but --build_command gave the same binary with it as without. "
            "It must recompile everything (--clean-first), with compiler-opt-cc as its launcher."
        )
    if size > found.default_size:
        progress.say(
            f"warning: the plan added {size - found.default_size} bytes, so it was emptied."
        )
        found.survey.forget_gains()
        outcome = _write(found, path, outcome["settings"]["compiler"], outcome["settings"])
        size = _rebuild(command, binaries, path)
    outcome |= {"measured": True, "policy_size": size}
    files.write_json(os.path.join(path, plan.RESULT), outcome)
    return outcome
