"""What becomes of settings that break a guard."""

import types

from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled, rules
from compiler_opt.compiling.kinds import InliningRule, LlvmOption
from compiler_opt.compiling.setting import ON
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import blame
from compiler_opt.shrink.search.moves import given
from compiler_opt.shrink.search.unit_climb import Job, UnitClimb
from compiler_opt.shrink.search.unit_state import Refusal, UnitState

TWICE, LSR, TAILS = map(LlvmOption, ("-optimise-twice", "-disable-lsr", "-tail-merge-size=2"))
HELPER = InliningRule("helper")


def code_under(settings, *_):
    """Each option saves 10 bytes. TWICE inlines into a recursion, and LSR grows its frame."""
    inlined = TWICE in settings and HELPER not in settings
    size = 100 - 10 * sum(bool(key.llvm_option) for key in settings)
    calls = {"walk": [compiled.Call("helper", int(inlined), 0, 50)]}
    frames = {"walk": 32 if inlined or LSR in settings else 16, "helper": 16}
    return compiled.CompiledModule(calls, {"walk": Piece(size, "strong", ())}, frames)


def climb_from(settings, **allowance):
    job = Job(
        types.SimpleNamespace(measure=code_under),
        link_model.SizeModel("module", None, {}),
        UnitState(code_under(settings), settings),
        guards=screen.Screen(code_under({}), {"walk"}),
        llvm_options=[key.name for key in (TWICE, LSR, TAILS)],
    )
    return UnitClimb(job, **allowance)


def trials(climb, *keys):
    return climb.take(given.within_guards(climb, dict.fromkeys(keys, ON)))


def test_an_option_stays_with_a_rule_against_the_inlining_at_fault():
    assert trials(climb := climb_from({}), TWICE) == 2
    assert climb.settings == {TWICE: ON, HELPER: rules.NEVER}


def test_a_rule_that_a_guard_has_refused_mends_nothing():
    (climb := climb_from({})).state.refusals[HELPER] = Refusal("stack", "main", "", 0)
    assert trials(climb, TWICE) == 1
    assert (climb.settings, climb.state.refusals[TWICE].cost) == ({}, 10)


def test_the_options_that_can_change_a_frame_go_first():
    assert trials(climb := climb_from({}), LSR, TAILS) == 2
    assert (climb.settings, [*climb.state.refusals]) == ({TAILS: ON}, [LSR])


def test_what_has_passed_before_is_not_blamed_or_compiled_again():
    assert trials(climb := climb_from({TAILS: ON}), LSR, TAILS) == 1
    assert (climb.settings, [*climb.state.refusals]) == ({TAILS: ON}, [LSR])


def test_a_rounds_last_gain_is_mended_with_spare_compiles_but_never_past_a_limit():
    assert trials(climb := climb_from({}, compiles=1), TWICE) == 1
    assert not climb.settings
    assert trials(climb := climb_from({}, compiles=1, spare=1), TWICE) == 2
    assert TWICE in climb.settings


def test_a_binarys_guards_blame_the_options_that_inline_first_and_those_for_layout_last():
    assert blame.likeliest([TAILS, LSR, TWICE]) == [TWICE]
    assert blame.likeliest([TAILS, LSR]) == [LSR]
    assert blame.likeliest([TAILS]) == [TAILS]
