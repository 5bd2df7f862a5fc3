import math
import types

from compiler_opt.shrinking import configuration, flag_search, workshop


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
        return {"text": sizes.get(chosen, 102), "data": 0, "stripped": None}


def test_flags_that_lose_alone_and_win_together_are_found(tmp_path, monkeypatch):
    shipped = types.SimpleNamespace(present=("Os", "lld"), barred={})
    monkeypatch.setattr(configuration, "of", lambda reach: shipped)
    reach = types.SimpleNamespace(outside_symbols={}, scope=lambda repairs: None)
    memory = workshop.Trials(str(tmp_path), "key")
    search = flag_search.FlagSearch(Builds(), reach, memory, (), 0, math.inf)
    search.run()
    assert (search.best, search.footprint["text"]) == (("Oz", "lto"), 97)
