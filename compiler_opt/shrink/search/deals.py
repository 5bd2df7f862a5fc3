"""Drops the shared functions that go only if every module stops calling them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from compiler_opt.compiling import rules
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.compiling.setting import Setting
from compiler_opt.compiling.workers import executors
from compiler_opt.shrink.search import starts
from compiler_opt.shrink.search.program import Program


class Deals:
    """A move across units, so it has its turn between rounds. Each deal is tried once."""

    def __init__(self, program: Program) -> None:
        self._program, self._tried = program, set[str]()

    def tasks(self, compiles_left: Callable[[str], float]) -> dict[str, executors.Task]:
        """For each module in a deal, a compile that inlines every call to the functions."""
        program, targets = self._program, self._program.targets
        shares: dict[str, dict[Setting, int]] = {}
        priced = {callee for target in targets.values() for callee in target.state.drop_costs}
        for callee in sorted(priced - self._tried):
            users = sorted(program.model.users(callee))
            price = sum(targets[user].state.drop_costs.get(callee, math.inf) for user in users)
            gain = program.model.cost(callee) - price
            if users and gain > 0 and min(map(compiles_left, users)) >= 1:
                self._tried.add(callee)
                for user in users:
                    shares.setdefault(user, {})[InliningRule(callee)] = int(gain) // len(users)
        tasks = dict[str, executors.Task]()
        for name, saved in shares.items():
            settings = targets[name].state.settings | dict.fromkeys(saved, rules.ALWAYS)
            job = program.job(name)
            tasks[name] = functools.partial(starts.from_settings, job, settings, saved, 1)
        return tasks
