import types

import pytest

from compiler_opt.base import results
from compiler_opt.builds import build_run
from compiler_opt.shrink.flags import budget, build_unit, configuration, flag_search, repairs
from compiler_opt.shrink.flags.consent import Consent
from compiler_opt.shrink.guards.comparison import Violation
from compiler_opt.shrink.guards.repair import Fix, Repair
from compiler_opt.shrink.plan import build_flags

RISKY = {name for name, flag in build_flags.CATALOGUE.items() if flag.risk and flag.group != "lto"}


class Builds:
    """A build at -Os, whose size depends on its level and its LTO."""

    seconds = full_seconds = busy_seconds = trial_seconds = test_seconds = guard_seconds = 0
    user = types.SimpleNamespace(test=lambda plan: None, test_command="true")
    shipped = types.SimpleNamespace(discard=lambda: None)

    def __init__(self, sizes, broken=lambda flags, repairs: []):
        self.sizes, self.broken, self.flags, self.built = sizes, broken, (), []

    def plan_of(self, flags, scope):
        return "plan"

    def with_flags(self, flags, path, note):
        self.flags = flags
        self.built.append(flags)
        return types.SimpleNamespace(discard=lambda: None)

    def violations(self, built, facts):
        return self.broken(self.flags, facts.repairs)

    def has_recursion(self):
        return False

    def footprint(self):
        chosen = tuple(name for name in self.flags if name in ("Oz", "lto", "thin-lto"))
        return results.Footprint(self.sizes.get(chosen, 102), 0, None)


def search(tmp_path, monkeypatch, builds, seconds=1e6, extras=1, lacking=()):
    present = {"Os", "lld", "no-lto", "sections", "gc-sections", "icf", "merge-strings", *RISKY}
    shipped = configuration.Configuration(frozenset(present) - {*lacking}, {})
    monkeypatch.setattr(configuration, "of", lambda reach, has_hot_list: shipped)
    loaded = [types.SimpleNamespace(unit=u, content=b"x" * n) for u, n in (("a", 1), ("b", 9))]
    link = types.SimpleNamespace(command=[], is_lld=True, output="app")
    reach = types.SimpleNamespace(
        outside_symbols={},
        choices={},
        gnu={},
        has_headers=False,
        scope=lambda repairs, accepted, options: None,
        compiles={name: types.SimpleNamespace(source=name, words=(), gcc="") for name in "ab"},
        named=["app"],
        links={"app": types.SimpleNamespace(link=link, loaded=loaded)},
    )
    unit = build_unit.BuildUnit(builds, reach, str(tmp_path), "key")
    climb = build_unit.BuildClimb(unit, builds.footprint(), Consent(frozenset({"lto"})))
    climb.run([flag_search.FlagSteps(climb, builds, reach, budget.Budget(builds, seconds, extras))])
    return climb.best


def test_the_best_guess_comes_first_and_is_not_taken_apart_if_it_wins(tmp_path, monkeypatch):
    builds = Builds({(): 100, ("Oz", "lto"): 97})
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ("Oz", "lto")
    assert builds.built == [("Oz", "lto")]


def test_a_guess_that_loses_is_taken_apart(tmp_path, monkeypatch):
    builds = Builds({(): 100, ("Oz",): 97})
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ("Oz",)


def test_a_trial_that_seldom_wins_does_not_take_the_time_of_the_search(tmp_path, monkeypatch):
    for busy, expected in ((1, ("Oz",)), (300, ("Oz", "lto"))):
        builds = Builds({(): 100, ("Oz", "lto"): 97, ("Oz",): 90})
        builds.trial_seconds = busy
        assert search(tmp_path / str(busy), monkeypatch, builds, seconds=1000).flags == expected


@pytest.mark.parametrize(("extras", "prices"), [(1, 3), (0, 1)])
def test_a_slow_build_prices_its_own_choices_together(
    tmp_path, monkeypatch, capsys, extras, prices
):
    builds, choices = Builds({(): 100, ("Oz", "lto"): 97}), build_flags.UNDO_CHOICES
    best = search(tmp_path, monkeypatch, builds, extras=extras, lacking=choices)
    lines = [line for line in capsys.readouterr().err.splitlines() if "with --allow" in line]
    assert best.flags == ("Oz", "lto") and len(lines) == prices
    for name in choices:
        assert sum(build_flags.CATALOGUE[name].risk in line for line in lines) == 1


def test_flags_that_fail_the_tests_are_dropped(tmp_path, monkeypatch):
    builds = Builds({(): 100, ("Oz", "lto"): 90, ("lto",): 92, ("Oz",): 97})
    builds.user = types.SimpleNamespace(
        test=lambda plan: "It failed." if "lto" in builds.flags else None
    )
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ("Oz",)


def deeper_recursions(mended_by):
    """Thirty functions of one file, each with the remedies that the guard would give."""

    def remedies(name):
        wall, hold = Repair(Fix.WALL, "app", name), Repair(Fix.HOLD, "a", name)
        files = [{Repair(Fix.WITHOUT, "a", group)} for group in ("lto", "level")]
        return [{Repair(Fix.LINK_NOINLINE, "app", f"{name}_callee")}, {wall}, {wall, hold}, *files]

    def broken(flags, repairs):
        names = [f"f{n}" for n in range(30)] if flags else []
        return [
            Violation("recursion", name, "", remedies=remedies(name))
            for name in names
            if not any(r.kind is mended_by and r.what in (name, "level") for r in repairs)
        ]

    return Builds({(): 100, ("Oz", "lto"): 97, ("Oz",): 99}, broken)


@pytest.mark.parametrize(
    ("build_seconds", "rounds", "kinds"),
    [
        (1, 4, {Fix.LINK_NOINLINE, Fix.WALL, Fix.HOLD}),
        (180, 2, {Fix.WALL, Fix.HOLD}),
        (220, 1, {Fix.WALL, Fix.HOLD}),
        (300, 1, {Fix.WITHOUT}),
    ],
)
def test_the_best_guess_is_repaired_in_as_few_rounds_as_the_time_needs(
    tmp_path, monkeypatch, build_seconds, rounds, kinds
):
    builds = deeper_recursions(Fix.HOLD if Fix.HOLD in kinds else Fix.WITHOUT)
    builds.seconds = builds.full_seconds = build_seconds
    best = search(tmp_path, monkeypatch, builds, seconds=1000, extras=0)
    assert best.flags == ("Oz", "lto")
    assert {repair.kind for repair in best.repairs} == kinds
    assert len(builds.built) == 1 + rounds


def test_lto_is_not_repaired_where_one_file_is_the_program_and_gains_little(tmp_path, monkeypatch):
    builds = deeper_recursions(Fix.HOLD)
    builds.sizes = {(): 1000, ("Oz", "lto"): 895, ("Oz",): 900}
    best = search(tmp_path, monkeypatch, builds, extras=0)
    assert best.flags == ("Oz",) and {repair.kind for repair in best.repairs} == {Fix.HOLD}


def test_lto_that_gains_much_is_repaired_though_the_other_flags_need_nothing(tmp_path, monkeypatch):
    builds = deeper_recursions(Fix.WALL)
    builds.sizes, with_lto = {(): 1000, ("Oz", "lto"): 800, ("Oz",): 900}, builds.broken
    builds.broken = lambda flags, repairs: with_lto(flags, repairs) if "lto" in flags else []
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ("Oz", "lto")


def test_a_large_file_is_not_left_while_another_repair_may_spare_it(tmp_path, monkeypatch):
    wall, leave = Repair(Fix.WALL, "app", "f"), Repair(Fix.WITHOUT, "b", "level")
    useless = Repair(Fix.WALL, "another binary", "g")

    def broken(flags, repairs):
        both = [Violation("recursion", "f", "", remedies=[{wall}])]
        both.append(Violation("recursion", "g", "", remedies=[{useless}, {leave}]))
        return both if flags and wall not in repairs else []

    builds = Builds({(): 100, ("Oz", "lto"): 97}, broken)
    assert search(tmp_path, monkeypatch, builds, extras=0).repairs == {wall}


@pytest.mark.parametrize(("guard", "advice"), [("stack", "--max_stack"), ("recursion", "--accept")])
def test_a_refusal_names_its_price_and_what_would_lift_it(
    tmp_path, monkeypatch, capsys, guard, advice
):
    def broken(flags, repairs):
        return [Violation(guard, "f", "would grow")] if flags else []

    builds = Builds({(): 100, ("Oz",): 90}, broken)
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ()
    expected = (
        f"would save 10 bytes, and is refused, since f would grow. To lift that, give {advice}"
    )
    assert expected in capsys.readouterr().err


def test_a_flag_that_breaks_the_link_is_dropped_with_the_linkers_reason(
    tmp_path, monkeypatch, capsys
):
    def with_flags(flags, path, note):
        if flags:
            raise build_run.BuildError(
                "it exited with status 1:\nld: a.o: in function `f':\n"
                "a.c: undefined reference to `g'\ncollect2: error: ld returned 1 exit status"
            )
        return builds.shipped

    builds = Builds({(): 100})
    builds.with_flags = with_flags
    assert search(tmp_path, monkeypatch, builds, extras=0).flags == ()
    assert "status 1: a.c: undefined reference to `g'\n" in capsys.readouterr().err


def test_a_file_that_leaves_lto_no_longer_hides_its_bodies_from_it():
    hidden = {Repair(Fix.INTERPOSABLE, unit) for unit in "ab"}
    made = {*hidden, Repair(Fix.WITHOUT, "a", "lto")}
    assert made - repairs.buildable(made, ["Oz", "lto"], None) == {Repair(Fix.INTERPOSABLE, "a")}


@pytest.mark.parametrize(("round_seconds", "flags"), [(500, ("Oz", "lto")), (700, ())])
def test_a_guess_is_mended_a_little_late_or_else_its_price_is_told(
    tmp_path, monkeypatch, capsys, round_seconds, flags
):
    builds = deeper_recursions(Fix.WITHOUT)
    build = builds.with_flags

    def slowly(*arguments):
        builds.seconds, builds.full_seconds = round_seconds, 550
        return build(*arguments)

    builds.with_flags = slowly
    assert search(tmp_path, monkeypatch, builds, seconds=1000, extras=0).flags == flags
    assert ("There was no time to mend that." in capsys.readouterr().err) == (not flags)
