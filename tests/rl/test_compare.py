import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.llvm import objects
from compiler_opt.rl import comparing
from compiler_opt.testing import fakes
from tests import helpers


def evaluation(sizes, failed=()):
    rows = [{"name": str(at), "default_size": 100, "policy_size": s} for at, s in enumerate(sizes)]
    failures = [{"name": name, "message": "crashed"} for name in failed]
    modules = [row for row in rows if row["name"] not in failed]
    return {"modules": modules, "failures": failures, "counts": "object", "settings": {}}


def test_intervals_are_those_of_theory_and_pairs_share_their_draws():
    sizes = np.random.default_rng(0).normal(95, 10, 401).round().tolist()
    given = {"a": evaluation(sizes), "b": evaluation([s - 1 for s in sizes], failed=["400"])}
    result, kept = comparing.compare(given, 0), np.array(sizes[:400])
    b, a = result["policies"]
    assert (result["compared"], result["left_out"], b["policy"]) == (400, 1, "b")
    middle, spread = 100 - kept.mean(), 1.96 * kept.std() / 20
    assert [a["low"], a["saved"], a["high"]] == pytest.approx(
        [middle - spread, middle, middle + spread], abs=0.1
    )
    assert [a["wins"], a["losses"]] == [(kept < 100).sum(), (kept > 100).sum()]
    assert a["regressions"][0]["policy_size"] == kept.max()
    (pair,) = result["pairs"]
    assert b["low"] < a["high"] and [pair["low"], pair["high"]] == pytest.approx([1, 1])


def test_the_command_agrees_with_evaluate_and_keeps_names_as_text(tmp_path, fake_clang, capsys):
    modules = {"<b>&": ("ok", [(90, 3), (70, 3)]), "m": ("ok", [(20, 1), (0, 3)])}
    flags = {"data_path": fakes.write_corpus(tmp_path / "corpus", fake_clang, modules)}
    flags["gin"] = ["Compile.inline=True"]
    paths = [helpers.threshold_policy(tmp_path / f"<i>{cost}", cost) for cost in (30, 1000)]
    words = [f"--policy_path={path}" for path in paths]
    helpers.invoke("compare", *words, output_path=tmp_path / "c.json", **flags)
    assert "95% intervals" in capsys.readouterr().out
    helpers.invoke("evaluate", words[1], output_path=tmp_path / "e.json", **flags)
    found = {row["policy"]: row for row in helpers.read_json(tmp_path / "c.json")["policies"]}
    assert (
        found[str(paths[1])]["policy_size"] == helpers.read_json(tmp_path / "e.json")["policy_size"]
    )
    helpers.invoke("compare", *words, output_path=tmp_path / "c.html", **flags)
    helpers.invoke("report", input=tmp_path / "c.json", output_path=tmp_path / "r.html")
    page = (tmp_path / "c.html").read_text()
    assert "&lt;b&gt;&amp;" in page and "<i>" not in page
    assert page == (tmp_path / "r.html").read_text()


def test_baselines_are_the_plain_rules_and_the_best_two_thresholds(tmp_path):
    flags = {"data_path": fakes.fake_corpus(tmp_path, 4), "gin": ["Compile.inline=True"]}
    helpers.invoke("compare", "--baselines", output_path=tmp_path / "c.json", **flags)
    rows = helpers.read_json(tmp_path / "c.json")["policies"]
    sizes = {row["policy"].partition(" (")[0]: row["policy_size"] for row in rows}
    rules = {"never": lambda *_: False, "always": lambda *_: True, "tuned rule": fakes.optimum}
    for label, decide in rules.items():
        assert sizes.pop(label) == sum(fakes.size(fakes.calls(n), decide) for n in range(4))
    assert list(sizes) == ["random"]


@pytest.mark.parametrize("command", ["compare", "tune"])
def test_what_goes_by_size_refuses_spill_cost(tmp_path, command):
    flags = {"data_path": fakes.fake_corpus(tmp_path, 1), "output_path": tmp_path / "out"}
    with pytest.raises(errors.Error, match="Collect.reward"):
        gin = ["Collect.reward='spill_cost'"]
        helpers.invoke(command, policy_path="builtin-priority", gin=gin, **flags)


def test_a_corpus_with_a_binary_gets_linked_bytes(tmp_path, project):
    helpers.tool(
        "extract", input=project.build_dir, output_dir=tmp_path / "c", binary=project.binary
    )
    project_binary = objects.text_size(str(project.binary))
    (policy := tmp_path / "same.py").write_text("def decide(f): return f['inlining_default']")
    flags = {"policy_path": policy, "gin": ["Compile.inline=True"]}
    helpers.invoke("compare", data_path=tmp_path / "c", output_path=tmp_path / "c.json", **flags)
    result = helpers.read_json(tmp_path / "c.json")
    assert result["linked_default_size"] == result["policies"][0]["linked_size"] == project_binary
