"""Which flips are still worth a trial, and what each one gained in a compile that they shared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from compiler_opt.compiling.compiled import CompiledModule
from compiler_opt.compiling.setting import Setting
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import credit, flips
from compiler_opt.shrink.search.climb import Trial
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.shrink.search.unit_state import Attempt

_MAX_ATTEMPTS = 3
_FAILED_COMPILE_GAIN, _REFUSED_GAIN = -1000, -100
# A flip that lost is tried again once its neighbours change, but after most new ones.
_RETRY_DISCOUNT = 0.1
_NEAR_MISS_BYTES = 15


def open_flips(
    climb: UnitClimb,
    code: CompiledModule,
    expected_gains: Callable[[list[flips.Flip]], Iterable[float]],
) -> list[flips.Flip]:
    """The flips that are new or worth another try, each with its expected gain set."""

    def is_open(flip: flips.Flip) -> bool:
        last = climb.state.trials.get(str(flip))
        return not last or (
            last.times <= _MAX_ATTEMPTS and last.neighbourhood != flip.neighbourhood(code.pieces)
        )

    allowed = (flip for flip in climb.possible(code) if climb.job.allows(flip.setting))
    candidates = list(filter(is_open, allowed))
    for flip, gain in zip(candidates, expected_gains(candidates), strict=True):
        if last := climb.state.trials.get(str(flip)):
            nearness = _NEAR_MISS_BYTES / (_NEAR_MISS_BYTES + abs(min(last.gain, 0)))
            gain = min(gain, 10) * (_RETRY_DISCOUNT * nearness) ** last.times
        flip.expected_gain = gain
    return candidates


def credit_flips(
    climb: UnitClimb,
    chosen: Sequence[flips.Flip],
    before: CompiledModule,
    trial: Trial[CompiledModule],
) -> list[credit.Effect[flips.Flip]]:
    """Splits a trial's change between its flips. One that broke a guard counts as a loss."""
    history, weigh = climb.state.trials, climb.job.size_model.weigh
    if (after := trial.measurement) is None:
        for flip in chosen:
            _record(history, flip, before, _FAILED_COMPILE_GAIN)
        return []
    effects = credit.split(chosen, before, after, (weigh(before.pieces), weigh(after.pieces)))
    for effect in filter(lambda effect: effect.flips, effects):
        keys, refused = {flip.setting for flip in effect.flips}, dict[Setting, screen.Violation]()
        for violation in trial.violations:
            blamed = violation.blame(keys) or (keys if violation.name in effect.names else ())
            refused |= dict.fromkeys(blamed, violation)
        for key, violation in refused.items() if effect.gain > 0 else ():
            climb.refuse(key, violation, effect.gain // len(keys))
        effect.gain = _REFUSED_GAIN if refused else effect.gain
        for flip in effect.flips:
            # Flips whose effects met cannot be told apart, so each gets another turn.
            is_entangled = len(keys) > 1 and effect.gain <= 0 and flip.setting not in refused
            _record(history, flip, None if is_entangled else before, effect.gain)
    return effects


def _record(
    history: dict[str, Attempt], flip: flips.Flip, code: CompiledModule | None, gain: int
) -> None:
    last = history.get(str(flip))
    if code is None:
        history[str(flip)] = Attempt("", 0, last.times + 1 if last else 0)
    else:
        times = last.times + 1 if last else 1
        history[str(flip)] = Attempt(flip.neighbourhood(code.pieces), gain, times)
    if gain > 0:  # Undoing it is no news.
        history[str(flips.Flip(flip.setting, -flip.value))] = Attempt("", -gain, 1)
