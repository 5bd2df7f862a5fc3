"""Builds a project again, under a plan or a policy."""

from __future__ import annotations

import pathlib

from tools.benchmark import projects


def under(checkout: projects.Checkout, plan: str) -> dict[str, str]:
    """The launcher's variables for one of a project's plans."""
    return {"COMPILER_OPT_PLAN": plan and str(checkout.root / plan), "COMPILER_OPT_STRICT": "1"}


def rebuild(checkout: projects.Checkout, plan: str, policy: object = "") -> pathlib.Path:
    """Builds a project afresh through the launcher, under one of its plans, a policy or both."""
    build = checkout.root / "rebuilt"
    checkout.configure(build, launcher=True)
    checkout.build(build, under(checkout, plan) | {"COMPILER_OPT_POLICY": str(policy)})
    return build
