import math
import types

from compiler_opt import results
from compiler_opt.shrinking import build_unit, configuration, flag_search


class Builds:
    """A build at -Os, whose size depends on its level and its LTO."""

    full_seconds, test_seconds, flags = 0, 0, ()
    user = types.SimpleNamespace(confirmed_failure=lambda plan: None, test_command="true")

    def plan_of(self, flags, scope):
        return "plan"

    def with_flags(self, flags, path, note):
        self.flags = flags
        return types.SimpleNamespace(discard=lambda: None)

    def violations(self, built, terms):
        return []

    def footprint(self):
        sizes = {(): 100, ("Oz", "lto"): 97}
        chosen = tuple(name for name in self.flags if name in ("Oz", "lto", "thin-lto"))
        return results.Footprint(sizes.get(chosen, 102), 0, None)


def test_flags_that_lose_alone_and_win_together_are_found(tmp_path, monkeypatch):
    shipped = types.SimpleNamespace(present=("Os", "lld"), barred={})
    monkeypatch.setattr(configuration, "of", lambda reach: shipped)
    reach = types.SimpleNamespace(outside_symbols={}, choices={}, scope=lambda repairs: None)
    unit = build_unit.BuildUnit(builds := Builds(), reach, str(tmp_path), "key")
    climb = build_unit.BuildClimb(unit, builds.footprint(), (), has_tests=True)
    climb.run([flag_search.FlagSteps(climb, builds, reach, math.inf, math.inf)])
    assert (climb.best.flags, climb.cost) == (("Oz", "lto"), 97)
