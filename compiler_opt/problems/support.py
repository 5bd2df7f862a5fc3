"""Learns by trying what a compiler can be asked, since vendors number versions their own way."""

from __future__ import annotations

import collections
import os
import zlib

from compiler_opt import errors
from compiler_opt.llvm import process, protocol, session, toolchain
from compiler_opt.problems import inlining

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from compiler_opt.problems import problem as problems


class Support(
    collections.namedtuple("Support", "compiler problem has_channel has_default features")
):
    """What a compiler was seen to do for a problem.

    `has_default` says that it reports its own decisions truthfully. `features` are TensorSpecs.
    """

    def require_channel(self) -> None:
        if not self.problem.has_channel:
            raise errors.Error(
                f"no compiler asks about {self.problem.name}: a runner takes that decision. Set "
                "Collect.runner to its class, with collect, evaluate or train."
            )
        if self.problem.vocabulary and not any("embedding" in f.name for f in self.features):
            raise errors.ToolchainError(
                f"{self.compiler.name} gives no IR2Vec embeddings with this vocabulary. They need "
                "clang 22 or newer, and a vocabulary for its release."
            )
        if not self.has_channel:
            raise errors.ToolchainError(
                f"{self.compiler.name} cannot take {self.problem.name} decisions from a policy.\n"
                + toolchain.INSTALL_ADVICE
            )

    def require_default(self) -> None:
        self.require_channel()
        if self.problem.default_feature and not self.has_default:
            raise errors.ToolchainError(
                f"{self.compiler.name} does not report its own {self.problem.name} decisions "
                f"({self.problem.default_feature} is always 0, as in clang 19 and 20), and this "
                f"needs them.\n{toolchain.INSTALL_ADVICE}"
            )

    @property
    def true_features(self) -> list[protocol.TensorSpec]:
        """The features that go into a trace: all but a default that is always 0."""
        default = self.problem.default_feature
        return [spec for spec in self.features if self.has_default or spec.name != default]


def of(compiler: toolchain.Compiler, problem: problems.Problem = inlining.INLINING) -> Support:
    """Tries a compiler on a problem, once until its file changes."""
    probed: dict[str, Any] = {"has_channel": False, "has_default": False, "features": []}
    if compiler.release and problem.has_channel:
        probed |= toolchain.remembered(
            compiler.path, _topic(problem), lambda: _probe(compiler.path, problem)
        )
    features = tuple(map(protocol.TensorSpec.from_json, probed["features"]))
    return Support(compiler, problem, probed["has_channel"], probed["has_default"], features)


def _topic(problem: problems.Problem) -> str:
    """What a probe's result is kept under. The user's problem may ask otherwise tomorrow."""
    varying = problem.vocabulary
    if not type(problem).__module__.startswith(f"{__package__}."):
        import tempfile

        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            options = str(problem.options(f"{directory}/channel", False)).replace(directory, "")
        varying += f"{options} {problem.default_feature} {problem.probe_module}".encode()
    return f"{problem.name}-{zlib.crc32(varying):08x}" if varying else problem.name


def _probe(path: str, problem: problems.Problem) -> dict[str, Any]:
    import tempfile  # The launcher seldom gets here.

    with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
        source, base = os.path.join(directory, "probe.ll"), os.path.join(directory, "channel")
        with open(source, "w") as file:
            file.write(problem.probe_module)
        command = [*toolchain.driver(path), "-Oz", "-S", source, "-o", base + ".s"]
        try:
            with session.Session(command + problem.flags(base), [base], process.Limits(30)) as run:
                run.answer_all(problem.default_advisor())
        except process.ToolError:
            return {"has_channel": False}
    (episode,) = run.episodes
    return {
        "has_channel": bool(episode.decisions),
        "has_default": bool(problem.default_feature) and any(episode.decisions),
        "features": [spec.to_json() for spec in episode.header.features],
    }


def find_compiler(
    chosen: str | None = None, extracted_with: str | None = None
) -> toolchain.Compiler:
    """The chosen compiler, else the corpus's, else the ablest installed, else the bundled one."""
    if chosen:
        return toolchain.inspect(chosen)
    if extracted_with and toolchain.which(extracted_with):
        return toolchain.inspect(extracted_with)
    clangs = [of(c) for c in map(toolchain.inspect, toolchain.installed("clang")) if c.release]
    if not any(each.has_default for each in clangs) and (bundled := toolchain.bundled_clang()):
        return toolchain.inspect(bundled)
    if not clangs:
        raise errors.ToolchainError(f"no clang was found.\n{toolchain.INSTALL_ADVICE}")
    return max(clangs, key=lambda s: (s.has_default, s.has_channel, s.compiler.release)).compiler
