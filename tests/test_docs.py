"""The manual agrees with the code, and with itself. test_public_surface.py checks its settings."""

import importlib
import pathlib
import re

from compiler_opt.tools import main

ROOT = pathlib.Path(__file__).parents[1]
VERSIONED = {
    "Corpus": "data.corpus",
    "Snapshot": "data.snapshot.manifest",
    "Policy": "policies.storage",
    "Training run": "training.run_directory",
    "Plan": "shrink.plan.index",
    "Search state": "shrink.search.checkpoint",
    "Result": "base.results",
    "Findings of `check`": "shrink.check.findings",
    "What `explain` prints": "base.views",
}


def test_the_list_of_formats_has_todays_versions():
    text = (ROOT / "docs/formats.md").read_text()
    rows = re.findall(r"^\| \[?([^]|]+?)(?:\]\S+)? \| (\d+) \|", text, re.M)
    assert {name: int(version) for name, version in rows} == {
        name: importlib.import_module(f"compiler_opt.{module}").FORMAT_VERSION
        for name, module in VERSIONED.items()
    }


def test_help_lists_every_command():
    assert sorted(re.findall(r"^  (\w+)  ", main.__doc__, re.M)) == sorted(main.COMMANDS)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
