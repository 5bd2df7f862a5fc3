"""The user's own runner, cost and problem, in `collect`, `evaluate` and the environments."""

import importlib
import subprocess

import gin
import gymnasium
import numpy as np
import pytest

from compiler_opt import errors, testing
from compiler_opt.compiling.workers import runner_tools
from compiler_opt.data.snapshot import manifest
from compiler_opt.llvm import objects, toolchain
from compiler_opt.rl import collector, costs
from compiler_opt.testing import fakes
from compiler_opt.tools import config, setup
from tests import helpers, own_parts

INLINE = "Compile.inline=True"
BARE = """
    import gin, subprocess
    from compiler_opt.rl.compilation_runner import CompilationRunner

    @gin.configurable
    class Mine(CompilationRunner):
        def _compile_fn(self, file_paths, tf_policy_path, reward_only):
            {}
"""


@pytest.fixture
def flags(tmp_path, fake_clang):
    """By default the module is 990 bytes, and under the policy 970."""
    modules = {"m": ("ok", [(20, 1), (0, 3), (70, 3)])}
    return {
        "data_path": fakes.write_corpus(tmp_path / "corpus", fake_clang, modules),
        "policy_path": helpers.threshold_policy(tmp_path / "policy", 30),
        "output_path": tmp_path / "out",
        "num_workers": 1,
    }


def evaluated(flags, *bindings):
    path = flags["output_path"].with_suffix(".json")
    helpers.invoke("evaluate", **flags | {"output_path": path}, gin=bindings)
    result = helpers.read_json(path)
    return result["default_size"], result["policy_size"]


def played(name, flags, actions, **more):
    path = f"compiler_opt.rl.gym_env:{name}-v0"
    with gymnasium.make(path, data_path=flags["data_path"], **more) as env:
        first, _ = env.reset()
        *_, (_, reward, is_over, _, info) = map(env.step, actions)
    assert is_over
    return first, reward, (info["default_size"], info["policy_size"])


@pytest.mark.parametrize(
    ("text", "bindings", "expected"),
    [
        (own_parts.COST, ["Collect.cost=@price", "price.per_byte=0.125"], (123.75, 121.25)),
        (own_parts.COST, ["Collect.cost=@a/price", "a/price.per_byte=%P", "P=-1"], (-990, -970)),
        (own_parts.COST, ["Collect.cost=@Priced", "Priced.per_byte=2"], (1980, 1940)),
        (own_parts.CONTRARY, ["Collect.runner=@Contrary"], (2010.5, 2030.5)),
    ],
    ids=["function", "scoped and negative", "class", "runner"],
)
def test_every_command_gives_the_users_cost(flags, own_code, text, bindings, expected):
    assert evaluated(flags, INLINE) == (990, 970), "which are now in the cache"
    bindings = [own_code(text), *bindings]
    assert evaluated(flags, *bindings) == expected
    helpers.invoke("collect", gin=[*bindings, INLINE], **flags)
    example, share = helpers.examples(flags["output_path"])["m"], 1 - expected[1] / expected[0]
    reward = share if expected[0] > 0 else -share
    assert helpers.column(example, "reward") == pytest.approx([reward] * 3)
    kind, key = ("float_list", "cost") if expected[0] % 1 else ("int64_list", "size")
    names = f"default_{key}", f"policy_{key}"
    assert set(example.context.feature) == {"module_name", *names}
    assert tuple(getattr(example.context.feature[n], kind).value[0] for n in names) == expected
    config.apply([], bindings)
    assert played("Inlining", flags, [1, 1, 0])[1:] == (pytest.approx(reward), expected)


def test_lower_is_better_below_zero_too():
    assert (costs.saving(-10, -15), costs.saving(10, 15)) == (0.5, -0.5)


def test_a_cost_measures_a_whole_object_in_register_allocation(tmp_path, own_code):
    data = testing.fake_corpus(tmp_path, 1, asks_about="registers")
    bindings = [own_code(own_parts.COST), "Collect.problem='priority'", INLINE]
    records = []
    for name, more in (("ours", []), ("theirs", ["Collect.cost=@price", "price.per_byte=1"])):
        helpers.invoke("collect", data_path=data, output_path=tmp_path / name, gin=bindings + more)
        records += collector.records_of(manifest.load(str(tmp_path / name)))
    assert [record.traces for record in records] == [2, 1]
    assert records[1].default_size == records[0].default_size + fakes.registers.OVERHEAD - 14


def test_a_policy_decides_by_a_subclasss_own_feature(flags, own_code):
    bindings = [own_code(own_parts.EXTENDED), "Collect.runner=@Extended", INLINE]
    helpers.threshold_policy(flags["policy_path"], -15, "growth", "float")
    helpers.invoke("collect", gin=bindings, **flags)
    example = helpers.examples(flags["output_path"])["m"]
    assert helpers.column(example, "growth") == [-20, -10, 60]
    assert helpers.column(example, "inlining_decision") == [1, 0, 0]
    with pytest.raises(errors.PolicyError, match="growth.*Collect.runner"):
        evaluated(flags)
    runner = importlib.import_module("mine").Extended
    first = played("Inlining", flags, [0, 0, 0], runner=runner)[0]
    assert first == pytest.approx(np.arcsinh([20, 1, 0, -20]))


def test_a_subclass_is_given_the_seed_and_the_limits(flags, own_code, fake_clang):
    bindings = [own_code(own_parts.CONTRARY), "Collect.runner=@Contrary", INLINE]
    fakes.write_corpus(flags["data_path"], fake_clang, {"m": ("ok", [(30, 1)] * 30)})
    drawn = []
    for seed in (1, 1, 2):
        more = ["Collect.sample=True", "Snapshot.mode='write'"]
        helpers.invoke("collect", seed=seed, gin=bindings + more, **flags)
        example = helpers.examples(flags["output_path"])["m"]
        drawn.append(helpers.column(example, "inlining_decision"))
        assert len(helpers.column(example, "CategoricalProjectionNetwork_logits")) == 60
    assert drawn[0] == drawn[1] != drawn[2]
    config.apply([], [*bindings, "Compile.deadline_seconds=7"])
    workspace = setup.open_for_policy(str(flags["data_path"]), None, None)
    assert workspace.runner().compiler.limits.seconds == 7


def test_an_environment_asks_what_a_runner_with_no_channel_decides(flags, own_code):
    own_code(own_parts.CHOOSER)
    runner = importlib.import_module("mine").Chooser
    first, reward, found = played("Custom", flags, [0, 2, 2], runner=runner)
    assert (first, reward, found) == (pytest.approx(np.arcsinh([1])), 1 - 0.5 / 3.5, (3.5, 0.5))
    with pytest.raises(errors.Error, match="Collect.runner takes users decisions"):
        played("Inlining", flags, [], runner=runner)
    gin.bind_parameter("Collect.reward", "spill_cost")
    with pytest.raises(errors.Error, match="cannot use Collect.reward"):
        played("Priority", flags, [])


@pytest.mark.parametrize("bundled", [False, True])
def test_a_runner_can_start_its_two_tools_as_they_are(tmp_path, compiler, monkeypatch, bundled):
    if bundled:
        monkeypatch.setattr(toolchain, "installed", lambda tool: [])
    path = toolchain.bundled_clang() if bundled else compiler.path
    clang, size = (runner_tools.find(tool, path) for tool in ("clang", "llvm-size"))
    (source := tmp_path / "a.c").write_text("int f(int x) { return 3 * x; }")
    for start in ("--target=x86_64-linux-gnu", "-c"), ("-cc1", "-emit-obj", "-triple", "x86_64"):
        helpers.run([clang, *start, source, "-o", built := str(tmp_path / "a.o")])
        table = subprocess.check_output([size, built], text=True)
        assert int(table.splitlines()[1].split()[0]) == objects.text_size(built) > 0


def test_a_ported_runner_gets_an_llvm_size_by_default(flags, own_code, fake_clang):
    body = "return None, len(self._llvm_size_path)"
    found = evaluated(flags, own_code(BARE.format(body)), "Collect.runner=@Mine", INLINE)
    assert found[0] == len(fake_clang.removesuffix("clang") + "llvm-size")


def test_the_identity_covers_bindings_and_source_and_nothing_else(own_code):
    def fingerprint(*bindings, helper="WEIGHT = 1"):
        gin.clear_config()
        own_code(helper, "helper")
        other = own_code("import gin\n@gin.configurable\ndef net(x, width=1): pass", "other")
        mine = own_code(own_parts.COST + "\n    def later():\n        from helper import WEIGHT")
        config.apply([], [mine, other, "Collect.cost=@Priced", *bindings])
        return setup.own_code().fingerprint

    first = fingerprint()
    assert first == fingerprint("net.width=2", "Train.network=@net", "Train.rounds=3")
    changed = [
        fingerprint("Priced.per_byte=2"),
        fingerprint("price.per_byte=2"),
        fingerprint("Priced.per_byte=%P", "P=2"),
        fingerprint("Priced.per_byte=%P", "P=3"),
        fingerprint("Collect.cost=@price"),
        fingerprint(helper="WEIGHT = 2"),
    ]
    assert len({first, *changed}) == 1 + len(changed)


def test_changed_code_never_reuses_or_replaces_a_snapshot(flags, own_code, capsys):
    bindings = [own_code(own_parts.CONTRARY), "Collect.runner=@Contrary", INLINE]
    for _ in range(2):
        helpers.invoke("collect", gin=bindings, **flags)
    assert "Nothing changed" in capsys.readouterr().out
    with pytest.raises(errors.SnapshotError, match="left as it is"):
        helpers.invoke("collect", gin=[*bindings, "Contrary.start=5000"], **flags)
    own_code(own_parts.CONTRARY.replace("- size", "+ size"))
    with pytest.raises(errors.SnapshotError, match="left as it is"):
        helpers.invoke("collect", gin=bindings, **flags)


@pytest.mark.parametrize(
    ("body", "bindings", "cause"),
    [
        ("return None, 5", ["Collect.cost=@price"], "Collect.cost is set, and Mine measures"),
        ("pass\n        del _compile_fn", [], "Mine must override _compile_fn"),
        ("return 5", [], r"returned 5, and not \(trace, cost\)"),
        ("return {'x': ['a']}, 5", [], "A trace is a"),
        ("return None, float('nan')", [], "1 of 1 modules failed"),
        ("return None, 1 / 0", [], r"mine.py, line 8, in _compile_fn: ZeroDivisionError"),
        ("self.decider(file_paths, '')", [], "must say what it decides"),
        ("pass", ["Collect.runner=@Priced"], "Collect.runner: Priced cannot be built"),
        ("pass", ["Collect.cost=@Mine"], "Collect.cost: Mine cannot be built"),
        ("pass", ["Collect.problem=@Priced"], "must extend Problem"),
        ("pass", ["Collect.problem='priority'", "Collect.reward='spill_cost'"], "both say what"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, own_code, body, bindings, cause):
    imports = [own_code(BARE.format(body)), own_code(own_parts.COST, "prices")]
    with pytest.raises(errors.Error, match=cause):
        helpers.invoke(
            "collect", gin=[*imports, "Collect.runner=@Mine", INLINE, *bindings], **flags
        )


def test_a_fault_in_a_worker_names_the_users_line_with_no_traceback(flags, own_code):
    bindings = [own_code(BARE.format("return {}['key']")), "Collect.runner=@Mine"]
    assert "mine.py, line 8" in helpers.error_of("collect", gin=bindings, **flags)


def test_a_search_for_size_refuses_a_cost(flags, own_code):
    with pytest.raises(errors.Error, match="cannot use Collect.cost"):
        helpers.invoke("tune", gin=[own_code(own_parts.COST), "Collect.cost=@price"], **flags)


def test_a_cluster_is_sent_the_users_code_and_takes_a_newer_one(address, tmp_path, own_code):
    data = testing.fake_corpus(tmp_path, 2, asks_about="registers")
    flags = {"data_path": data, "output_path": tmp_path / "out", "policy_path": tmp_path / "p"}
    bindings = [own_code(own_parts.URGENCY, "urgent"), "Collect.problem=@Urgency"]
    config.apply([], bindings)
    workspace = setup.open_for_policy(str(data), None, None)
    helpers.random_policy(tmp_path / "p", workspace.compiler, workspace.problem)
    bindings += [own_code(own_parts.COST), "Collect.cost=@price", "price.per_byte=0.5"]
    local = evaluated(flags, *bindings, INLINE)
    flags["scheduler_address"] = address
    assert evaluated(flags, *bindings) == local
    own_code(own_parts.COST.replace("return per_byte", "return 2 * per_byte"))
    assert evaluated(flags, *bindings) == (2 * local[0], 2 * local[1])
    size = "return None, int(self.run_tool([self._llvm_size_path, file_paths[0]]).split()[3])"
    own_code(BARE.format(size), "bare")
    total = sum(path.stat().st_size - 14 for path in data.glob("*.bc"))
    assert evaluated(flags, "import bare", "Collect.runner=@bare.Mine")[0] == total
