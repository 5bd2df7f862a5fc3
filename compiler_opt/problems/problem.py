"""What the rest of the package needs to know about one kind of decision."""

from __future__ import annotations

import math

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping
    from typing import Any

    from compiler_opt.llvm import protocol, session


class Problem:
    """A kind of decision: how to be asked about it, and how a network's outputs answer it.

    Learners see numbered actions, with one logit each, and the compiler gets the advice that an
    action stands for. Unless a subclass says otherwise, the actions are 0 and 1.
    """

    name: str  # For one of ours, that of its file, which holds it as PROBLEM.
    decision: str  # The advice's name in a trace and in an exported model.
    probe_module: str  # LLVM IR that makes a capable compiler ask, with a default that is not 0.
    logits_name = "CategoricalProjectionNetwork_logits"  # Where a trace keeps a sample's logits.
    default_feature = ""  # The feature in which the compiler sends its own decision, if it does.
    # Whether each function is an episode, with a trace and a reward of its own.
    is_per_function = False
    # The feature that is 1 for each legal action, if there is one. Each action is then a candidate
    # with its own column of the features, which a network scores beside the last candidate's.
    mask_feature = ""
    # Factors for features whose values are mostly far below 1, which a network would see as 0.
    magnified: Mapping[str, float] = {}
    module_wide_features: tuple[str, ...] = ()  # They describe the module, and not a decision.
    uses_language = False  # Whether what pays depends on the source's being C.
    # A network has one output for each weight, and their weighted sum is its score.
    score_weights: tuple[float, ...] = (-1.0, 1.0)
    # If set, there is no score: the actions are so many, and a network has an output for each.
    choices = 0
    vocabulary = b""  # IR2Vec's, as JSON, if the features have embeddings.
    has_channel = True  # Otherwise a runner of the user's asks the questions.

    @property
    def asker(self) -> str:
        """Who gives the features, in words."""
        return "the compiler" if self.has_channel else "the runner"

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for two problems whose traces and policies can be mixed."""
        return self.name, self.choices, self.vocabulary

    @property
    def outputs(self) -> int:
        """How many a network has."""
        return self.choices or len(self.score_weights)

    def flags(self, base: str, *, is_learned: bool = False) -> list[str]:
        """Flags that make clang, as a driver or as -cc1, ask on the channel `base`."""
        return [word for option in self.options(base, is_learned) for word in ("-mllvm", option)]

    def options(self, base: str, is_learned: bool) -> list[str]:
        """The same as LLVM's own options."""
        raise NotImplementedError

    def default_advisor(self) -> session.Advisor:
        """Decides as the compiler would, or with no `default_feature`, stands in for it."""
        raise NotImplementedError

    def promise(self, features: Mapping[str, Any], action: int) -> float:
        """How much an action is worth trying in place of another, from 0 to 1."""
        return 1.0

    def kind_of(self, features: Mapping[str, Any]) -> Hashable:
        """Decisions of one kind are explored together in a compile. None explores one alone."""
        return None

    def advice(self, action: int) -> protocol.Advice:
        """What the compiler is sent for an action."""
        return action

    def actions(self, decisions: Any) -> Any:
        """The nearest action to each advice in an array."""
        return decisions if self.choices else decisions != 0

    def logits(self, outputs: Any) -> Any:
        """Each action's, from rows of a network's outputs in an array or a tensor."""
        return outputs

    def choose(self, score: float, draw: float | None) -> protocol.Advice:
        """The advice for a score: the best, or a sample if `draw` is a uniform random number."""
        is_one = score > 0 if draw is None else draw < 0.5 + 0.5 * math.tanh(score / 2)
        return self.advice(int(is_one))

    def exported(self, outputs: Any, tf: Any) -> Any:
        """`choose`'s best advice as a tensor, from one row of outputs."""
        advice = [self.advice(action) for action in range(outputs.shape[1])]
        kind = tf.float32 if isinstance(advice[0], float) else tf.int64
        return tf.gather(tf.constant(advice, kind), tf.argmax(outputs, 1))
