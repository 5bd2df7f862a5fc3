"""Matches the parts of a plan with the modules and links of a corpus."""

from __future__ import annotations

import os
from collections.abc import Mapping

from compiler_opt import errors
from compiler_opt.data.corpus import Corpus
from compiler_opt.shrink.plan import placement
from compiler_opt.shrink.plan.plan import ModulePlan, Plan, link_key


def paths(corpus: Corpus) -> dict[str, placement.Paths]:
    """By module."""
    return {
        m.name: placement.Paths(corpus.source_of(m), corpus.output_of(m) or m.name)
        for m in corpus.modules
    }


def place(plan: Plan, corpus: Corpus) -> placement.Placement:
    """Raises PlanError for a plan of another project, or of another way of linking."""
    earlier = [part for part in plan.parts if not part.entry.lto]
    links = {link_key(part.entry.object): part for part in plan.parts if part.entry.lto}
    check_kind(corpus, any(module.settings for module in earlier), links)
    modules, others = placement.place(paths(corpus), earlier)
    return placement.Placement(modules | links, others)


def check_kind(corpus: Corpus, has_rules: bool, links: Mapping[str, ModulePlan]) -> None:
    """Modules' rules are for one way of linking, so a corpus of another would have to drop them."""
    if links and not corpus.links:
        raise errors.PlanError("it holds a plan for a build with -flto")
    if corpus.links and has_rules and not links:
        raise errors.PlanError("it holds a plan for a build without -flto")
    binaries = {link_key(os.path.basename(link.binary)) for link in corpus.links}
    if has_rules and links and binaries != links.keys():
        raise errors.PlanError("it holds a plan for another set of binaries")
