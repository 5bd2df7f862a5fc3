"""Inlining: for each call that may be inlined, 0 refuses and 1 inlines."""

from __future__ import annotations

import bisect
import json

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.llvm import protocol, session
from compiler_opt.problems import problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping
    from typing import Any

# LLVM stops asking, and inlining, once the IR has grown by a factor. Its own limit of 2 would
# stop the heuristic itself on small modules, and an untrained policy can inline without end.
_UNLIMITED_GROWTH = 1000
_POLICY_GROWTH = 4
# To refuse a call that the heuristic inlines seldom pays, and to inline a large callee can lose so
# much that it hides what all the other decisions did. LLVM's cost is about 5 an instruction. A
# callee with one call is moved, and one with more is copied. One that is exported has a user more.
_PROMISE_OF_A_REFUSAL, _LARGE_TO_MOVE, _LARGE_TO_COPY = 0.05, 200, 60
_KINDS_OF_USERS, _KINDS_OF_COST = (2, 3, 4, 6, 12), (20, 40, 80, 160, 320)
_VOCABULARY_SECTIONS = ("Opcodes", "Types", "Arguments")


class Inlining(problem.Problem):
    """With a vocabulary, the features include the caller's and the callee's embeddings."""

    name = "inlining"
    decision = "inlining_decision"
    default_feature = "inlining_default"
    module_wide_features = ("node_count", "edge_count")
    uses_language = True
    # Every heuristic inlines a static function's only call.
    probe_module = """
        define internal i32 @callee(i32 %x) {
          %y = add i32 %x, 1
          ret i32 %y
        }
        define i32 @caller(i32 %x) {
          %y = call i32 @callee(i32 %x)
          ret i32 %y
        }
    """

    def __init__(self, vocabulary: bytes = b"") -> None:
        self.vocabulary = vocabulary

    def options(self, base: str, is_learned: bool) -> list[str]:
        growth = _POLICY_GROWTH if is_learned else _UNLIMITED_GROWTH
        options = [
            "-enable-ml-inliner=release",
            f"-inliner-interactive-channel-base={base}",
            "-inliner-interactive-include-default",
            f"-ml-advisor-size-increase-threshold={growth}",
        ]
        if self.vocabulary:  # Written beside the channel, so that any worker has it.
            files.write_atomically(path := f"{base}.json", self.vocabulary)
            options += [f"-ml-inliner-ir2vec-vocab-file={path}", f"-ir2vec-vocab-path={path}"]
        return options

    def default_advisor(self) -> session.Advisor:
        return _Heuristic()

    def promise(self, features: Mapping[str, Any], action: int) -> float:
        if action:
            large = _LARGE_TO_COPY if features.get("callee_users", 0) > 2 else _LARGE_TO_MOVE
            return float(large / max(features.get("cost_estimate", 0), large)) ** 2
        return _PROMISE_OF_A_REFUSAL if features.get(self.default_feature) else 1.0

    def kind_of(self, features: Mapping[str, Any]) -> Hashable:
        if features.get(self.default_feature):
            return None  # To refuse a whole kind would drown all else.
        users, cost = features.get("callee_users", 0), features.get("cost_estimate", 0)
        return bisect.bisect(_KINDS_OF_USERS, users), bisect.bisect(_KINDS_OF_COST, cost)


INLINING = PROBLEM = Inlining()


def with_vocabulary(path: str) -> Inlining:
    """Inlining with the IR2Vec vocabulary in a JSON file."""
    stored = files.read_json(path, errors.Error)
    try:
        sections = {
            section: {key: [*map(float, vector)] for key, vector in stored[section].items()}
            for section in _VOCABULARY_SECTIONS
        }
        (size,) = {len(vector) for section in sections.values() for vector in section.values()}
        if not size or not all(sections.values()):
            raise ValueError
        return Inlining(json.dumps(sections, sort_keys=True, allow_nan=False).encode())
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise errors.Error(
            f"{path} is not an IR2Vec vocabulary. It must have the sections "
            f"{', '.join(_VOCABULARY_SECTIONS)}, each of named lists of numbers, all of one length."
        ) from None


class _Heuristic(session.Advisor):
    def start(self, header: protocol.Header, stderr: bytearray) -> None:
        if INLINING.default_feature not in header.spans:
            raise errors.ProtocolError(f"the header has no {INLINING.default_feature}")
        self._span = header.spans[INLINING.default_feature]

    def advise(self, question: session.Question) -> int:
        return 1 if any(question.observation[self._span]) else 0
