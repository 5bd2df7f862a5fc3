from compiler_opt.binary import link_model
from compiler_opt.compiling import compiled
from compiler_opt.llvm.objects.parts import Piece
from compiler_opt.shrink.search import credit, flips

SCALE = link_model.SizeModel("module", None, {})


def call(callee, caller, inlined):
    return compiled.Call(callee, inlined, 0, 50, alias=callee, site=caller)


def build(calls, **pieces):
    return compiled.CompiledModule(
        {
            caller: [call(callee, caller, yes) for callee, yes in made]
            for caller, made in calls.items()
        },
        {
            name: Piece(size, "weak", tuple(references))
            for name, (size, *references) in pieces.items()
        },
    )


BEFORE = build(
    {"wrapper": [("f", 0)], "a": [("wrapper", 1), ("f", 0)], "b": [("g", 0)]},
    a=(100, "f"), b=(100, "g"), f=(50,), g=(50,),
)  # fmt: skip
AFTER = build({"wrapper": [("f", 1)], "a": [("wrapper", 1)], "b": [("g", 1)]}, a=(120,), b=(170,))


def test_a_footprint_reaches_through_inlined_callers():
    found = {
        flip.setting.name: flip.footprint
        for flip in flips.possible(BEFORE, SCALE.weigh(BEFORE.pieces))
    }
    assert found["f"] == found["f wrapper"] == {"a", "f"}
    assert found["g"] == {"b", "g"}


def test_each_flip_of_one_compile_gets_its_own_gain_and_a_loser_is_undone():
    breakdowns = SCALE.weigh(BEFORE.pieces), SCALE.weigh(AFTER.pieces)
    tried = [
        flip for flip in flips.possible(BEFORE, breakdowns[0]) if flip.setting.name in ("f", "g")
    ]
    effects = {
        effect.flips[0].setting.name: effect
        for effect in credit.split(tried, BEFORE, AFTER, breakdowns)
    }
    assert {key: effect.gain for key, effect in effects.items()} == {"f": 30, "g": -20}
    merged = credit.merge(BEFORE, AFTER, [effects["g"]])
    assert {name: piece.size for name, piece in merged.pieces.items()} == {
        "a": 120,
        "b": 100,
        "g": 50,
    }


def effects_of(before, after, breakdowns, *names):
    tried = [f for f in flips.possible(before, breakdowns[0]) if f.setting.name in names]
    effects = credit.split(tried, before, after, breakdowns)
    return {tuple(f.setting.name for f in e.flips): e.gain for e in effects if e.flips or e.gain}


def test_a_flip_in_an_inlined_function_is_credited_with_the_change_in_its_hosts():
    before = build({"inner": [("f", 0)], "a": [("inner", 1)]}, a=(100, "f"), f=(50,))
    after = build({"inner": [("f", 1)], "a": [("inner", 1)]}, a=(110,))
    breakdowns = SCALE.weigh(before.pieces), SCALE.weigh(after.pieces)
    assert effects_of(before, after, breakdowns, "f") == {("f",): 40}


def test_a_flip_is_credited_with_the_class_of_folded_code_that_its_caller_leaves():
    before, after = build({"a": [("f", 0)]}, a=(100,)), build({"a": [("f", 1)]}, a=(90,))
    breakdowns = SCALE.weigh(before.pieces), SCALE.weigh(after.pieces)
    breakdowns[0].accounts["folded"] = breakdowns[0].accounts.pop("a")
    breakdowns[0].folds["a"] = {"folded"}
    assert effects_of(before, after, breakdowns, "f") == {("f",): 10}
