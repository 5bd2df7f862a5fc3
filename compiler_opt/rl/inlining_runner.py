"""Compiles modules with stock clang, answering its inlining questions."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler_opt import errors, files
from compiler_opt.data import corpus
from compiler_opt.data import trace as traces
from compiler_opt.llvm import channel, command_line, objects, process, remarks, toolchain
from compiler_opt.rl import compilation_runner, network, policy


class Compilation(NamedTuple):
    object_path: str
    episode: channel.Episode
    names: list[tuple[str, str]]  # (caller, callee) of each decision, if they were asked for.


class InliningRunner(compilation_runner.CompilationRunner):
    """Rewards a compile by its object's size.

    With no `llvm_size_path`, sizes are read in process. With a `seed`, a policy's decisions are
    sampled, from a stream that depends only on the seed and the module; otherwise they are greedy.
    """

    def __init__(
        self,
        clang_path: str | None,
        llvm_size_path: str | None,
        launcher_path: str | None = None,
        moving_average_decay_rate: float = 1,
        *,
        seed: int | None = None,
        limits: process.Limits = process.DEFAULT_LIMITS,
        edits: corpus.FlagEdits | None = None,
        command_override: Sequence[str] | None = None,
    ) -> None:
        clang_path = clang_path or toolchain.find_compiler().path
        super().__init__(clang_path, llvm_size_path, launcher_path, moving_average_decay_rate)
        self._seed = seed
        self._limits = limits
        self._edits = edits or corpus.FlagEdits()
        self._command_override = command_override
        self._compiler: toolchain.Compiler | None = None

    def _compile_fn(
        self, file_paths: Sequence[str], tf_policy_path: str, reward_only: bool
    ) -> tuple[traces.Trace | None, int]:
        is_plain = reward_only and not tf_policy_path
        advisor = None if is_plain else self.advisor(file_paths, tf_policy_path)
        with self.compile(file_paths, advisor) as (object_path, episode, _):
            size = objects.text_size(object_path, self._llvm_size_path)
        if reward_only or not episode.decisions:
            return None, size
        trace = traces.from_episode(episode)
        if not self._inspect().has_heuristic:
            trace.pop(channel.HEURISTIC_FEATURE, None)
        if self._seed is not None and isinstance(advisor, network.NetworkAdvisor):
            trace[traces.LOGITS] = traces.logits(advisor.preferences)
            if advisor.network.uses_language:
                trace[traces.IS_C] = np.full(len(episode.decisions), self.is_c(file_paths))
        return trace, size

    def size(self, file_paths: Sequence[str], tf_policy_path: str = "") -> int:
        return self._compile_fn(file_paths, tf_policy_path, reward_only=True)[1]

    @contextlib.contextmanager
    def compile(
        self,
        file_paths: Sequence[str],
        advisor: channel.Advisor | None,
        *,
        with_names: bool = False,
        seconds: float | None = None,
    ) -> Iterator[Compilation]:
        """Compiles a module, plainly if there is no advisor. The object lasts for the block."""
        command = self.command(file_paths)
        limits = self._limits
        if seconds is not None:
            limits = limits._replace(seconds=min(seconds, limits.seconds or seconds))
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            output, base, record = (os.path.join(directory, name) for name in ("o", "channel", "r"))
            full = [*command, "-o", output, *(remarks.flags(record) if with_names else ())]
            episode = channel.Episode()
            try:
                if advisor is None:
                    process.run(full, limits)
                else:
                    full += channel.inliner_flags(base, advisor.growth_limit)
                    episode = channel.run(full, base, advisor, limits)
                if not os.path.exists(output):
                    raise process.ToolError(1, full, "", "the compiler wrote no object")
            except process.ToolError as error:
                # Without the channel, which would wait for ever if a user pasted the command.
                error.cmd = [*command, "-o", os.devnull]
                raise
            names = []
            if with_names and episode.decisions:
                names = remarks.name_decisions(files.read_bytes(record), episode)
            yield Compilation(output, episode, names)

    def command(self, file_paths: Sequence[str]) -> list[str]:
        """The command that compiles a module, less its output."""
        for path in file_paths:
            if not os.path.isfile(path) and not (path == file_paths[1] and self._command_override):
                raise errors.CorpusError(f"{path} is missing. Extract the corpus again.")
        arguments = list(self._command_override or corpus.read_command(file_paths[1]))
        # MLGO's overrides for ThinLTO corpora may be written for the driver.
        is_driver = bool(self._command_override) and "-c" in arguments and "-cc1" not in arguments
        clang = str(self._clang_path)
        if is_driver:
            command = [*toolchain.driver(clang), *self._edits.apply(arguments)]
        else:
            command = [clang, "-cc1", *self._edits.apply(corpus.backend_arguments(arguments))]
        if len(file_paths) > 2:
            command += [f"-fthinlto-index={file_paths[2]}", "-mllvm", "-thinlto-assume-merged"]
        launcher = [self._launcher_path] if self._launcher_path else []
        return [*launcher, *command, "-x", "ir", os.fspath(file_paths[0])]

    def is_c(self, file_paths: Sequence[str]) -> bool:
        has_command = os.path.isfile(file_paths[1])
        arguments = corpus.read_command(file_paths[1]) if has_command else ()
        return command_line.is_c(corpus.main_file_name(arguments))

    def advisor(self, file_paths: Sequence[str], policy_path: str) -> channel.Advisor:
        """What answers for a module: the policy, sampling if there is a seed, or the heuristic."""
        if not policy_path:
            self._inspect().require_heuristic()
            return channel.Heuristic()
        chosen, seed = policy.load(policy_path), self._seed
        policy.check(chosen, self._inspect())
        if seed is not None:
            stream = hashlib.sha256(f"{seed} {files.digest(file_paths[0])}".encode())
            seed = int(stream.hexdigest(), 16)
        return chosen.advisor(seed, is_c=self.is_c(file_paths))

    def _inspect(self) -> toolchain.Compiler:
        self._compiler = self._compiler or toolchain.inspect(str(self._clang_path))
        return self._compiler
