"""The screen's limits, each at its edge."""

import pytest

from compiler_opt.compiling.compiled import Call, CompiledModule
from compiler_opt.llvm.objects.parts import LOCAL, STRONG, WEAK, Piece
from compiler_opt.shrink.screen import kept_names, program_screen, screen


def code(frames, calls=(), **pieces):
    module = CompiledModule({}, pieces, frames)
    for caller, callee, inlined in calls:
        module.calls.setdefault(caller, []).append(Call(callee, inlined, inlined, 10))
        module.callees.setdefault(caller, []).append(callee)
    return module


def broken(plain, trial, **more):
    screens = program_screen.for_units(plain, (), True, **more)
    return [(violation.guard, violation.name) for violation in screens["a"].check(trial)]


@pytest.mark.parametrize(("growth", "guards"), [(128, []), (129, [(screen.FRAME, "f")])])
def test_a_frame_may_grow_by_the_allowance_and_no_more(growth, guards):
    assert broken({"a": code({"f": 16})}, code({"f": 16 + growth})) == guards


@pytest.mark.parametrize(("frame", "guards"), [(144, []), (145, [(screen.FRAME, "shared")])])
def test_a_new_copy_of_a_shared_function_is_held_to_another_modules_frame(frame, guards):
    plain = {
        "a": code({"f": 8}, [("f", "shared", 1)]),
        "b": code({"shared": 16}, shared=Piece(9, WEAK, ())),
    }
    assert broken(plain, code({"f": 8, "shared": frame}, [("f", "shared", 0)])) == guards


def test_even_an_empty_frame_may_not_join_a_cycle():
    plain = code({"f": 8}, [("f", "g", 1), ("g", "f", 0)])
    trial = code({"f": 8, "g": 0}, [("f", "g", 0), ("g", "f", 0)])
    assert broken({"a": plain}, trial) == [(screen.RECURSION, "g")]


@pytest.mark.parametrize("is_exported", [True, False])
def test_a_symbol_that_unseen_code_may_need_stays(is_exported):
    plain = code({"f": 0}, f=Piece(9, STRONG, ()), own=Piece(9, LOCAL, ()))
    exported = plain.strong_symbols() if is_exported else set()
    expected = [(screen.SYMBOL, "f")] if is_exported else []
    assert broken({"a": plain}, code({"f": 0}), exported=exported) == expected


def test_code_in_a_section_gains_no_reference_though_no_call_changed():
    def with_references(*names):
        return code({"f": 0}, f=Piece(9, STRONG, names, section=".ram"), helper=Piece(4, LOCAL, ()))

    assert broken({"a": with_references()}, with_references("helper")) == [(screen.SECTION, "f")]
    assert broken({"a": with_references("helper")}, with_references()) == []


@pytest.mark.parametrize(
    ("pattern", "is_kept"), [("^motor::stop", True), ("5motor4stop", True), ("motor::go", False)]
)
def test_a_pattern_to_keep_matches_the_symbol_or_its_demangled_name(pattern, is_kept):
    assert kept_names.matches("_ZN5motor4stopEv", [pattern]) is is_kept
