"""Says where the bytes went that `shrink` saved: by step of the plan, and by part of a binary."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import msgspec

from compiler_opt.base import progress, results, views
from compiler_opt.binary import stored_sections
from compiler_opt.shrink.explain import explanation, link_files
from compiler_opt.shrink.flags.budget import Budget
from compiler_opt.shrink.flags.trial_builds import TrialBuilds
from compiler_opt.shrink.guards.guarded_build import Built
from compiler_opt.shrink.plan.plan import Plan
from compiler_opt.shrink.verification import Verifier


def steps(
    builds: TrialBuilds,
    verifier: Verifier,
    budget: Budget,
    plan: Plan,
    credit: Mapping[str, int],
    shipped: results.Footprint,
    with_flags: results.Footprint,
) -> list[results.Step]:
    """The rows of the summary. The tree is built with the plan, before and after.

    A row between the flags and the last takes a build, or else a share of the search's `credit`.
    """
    kinds, with_plan = {key.kind for key in plan.settings}, builds.footprint()
    rows, so_far = [step("as shipped", shipped), step("free flags", with_flags)], set[str]()
    for kind in ["option", "attribute"] if "attribute" in kinds else ["option"]:
        so_far.add(kind)
        row, name = rows[-1], f"{kind}s"
        if kinds and kinds <= so_far:
            row = step(name, with_plan)
        elif kind in kinds and budget.has_time_for_credit:
            part = plan.only(lambda key: key.kind in so_far)
            if verifier.measure(part, f"the plan up to its {name}, to credit them"):
                row = step(name, builds.footprint())
        elif kind in kinds:
            share: float = sum(max(credit.get(each, 0), 0) for each in so_far)
            share /= sum(max(each, 0) for each in credit.values()) or 1
            text = with_flags.text - round(share * (with_flags.text - with_plan.text))
            row = results.Step(text, with_flags.data, None, 0, name, estimated=True)
        rows.append(msgspec.structs.replace(row, name=name))
    verifier.require(plan)
    return [*rows, step("rules", builds.footprint())]


def step(name: str, size: results.Footprint) -> results.Step:
    return results.Step(size.text, size.data, size.stripped, size.padding, name)


def explained(shipped: Built, built: Built, output: str) -> views.Explanation:
    """One binary of a run, against the one that is shipped."""

    def explain(run: Built) -> views.Explanation:
        link = run.links[output]
        return explanation.explain(
            link.link.file("binary"),
            lambda image: link_files.of_texts(image, link.map, link.script_texts),
            with_cuts=run is built,
        )

    explanation.subtract(found := explain(built), explain(shipped))
    found.binary, found.baseline = os.path.basename(output), "the one that is shipped"
    return found


def flashed_span(shipped: Built, built: Built, output: str) -> str:
    """A sentence, if a script's alignment takes up most of what the plan saves in an image."""
    before, after = (
        stored_sections.of(run.links[output].link.file("binary")) for run in (shipped, built)
    )
    script = built.links[output].script
    saved = before.content - after.content
    if not (script and script.is_whole and after.gap) or 2 * (before.span - after.span) >= saved:
        return ""
    boundary = after.step(
        int(n, 0) for n in re.findall(r"ALIGN\s*\(\s*(0x\w+|[1-9]\d*)\s*\)", script.text)
    )
    return (
        f"The image that is flashed, {os.path.basename(output)} with the gaps between its "
        f"sections: {progress.size_change(before.span, after.span)}. The script aligns "
        f"{after.aligned}, so about {boundary - after.gap:,} more bytes must go before it moves."
    )
