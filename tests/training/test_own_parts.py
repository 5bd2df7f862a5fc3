"""Training with the user's own runner, cost, algorithm and network, and on several snapshots."""

import json

import numpy as np
import pytest

from compiler_opt import errors
from compiler_opt.data import trace
from compiler_opt.data.snapshot import options, writer
from compiler_opt.policies import inputs, storage
from compiler_opt.problems.inlining import INLINING
from compiler_opt.testing import fakes
from compiler_opt.training import contents, dataset, held_out, run_directory, strategy
from compiler_opt.training.algorithms import ppo
from tests import helpers, own_parts

QUICK = [
    "Compile.inline=True",
    "Train.rounds=1",
    "Train.jit_compile=False",
    "Train.starts_from_clone=False",
    "Train.batch_size=64",
    "Train.hidden_units=()",
    "Cloning.steps_per_round=2",
    "Ppo.steps_per_round=10",
    "Dqn.steps_per_round=10",
    "Credit.steps_per_round=12",
]
NETWORK = """
    import gin, numpy as np

    @gin.configurable
    def gated(x, width=4):
        return np.concatenate([x.dense(width).sigmoid() * np.tanh(x.dense(width)), x], -1)
"""


@pytest.fixture
def data(tmp_path, fake_clang):
    modules = {f"m{index}": ("ok", fakes.calls(index, 3)) for index in range(6)}
    return fakes.write_corpus(tmp_path / "corpus", fake_clang, modules)


def train(root, *bindings, snapshots=(), **flags):
    paths = [f"--snapshot_path={path}" for path in snapshots]
    helpers.invoke("train", *paths, root_dir=root, gin=[*QUICK, *bindings], **flags)
    return helpers.read_json(root / "training.json")


def collect(data, path, *bindings, **flags):
    bindings = ["Compile.inline=True", *bindings]
    helpers.invoke("collect", data_path=data, output_path=path, gin=bindings, **flags)
    return path


def evaluated(data, policy, *bindings):
    path = data.parent / "result.json"
    flags = {"data_path": data, "policy_path": policy, "output_path": path}
    helpers.invoke("evaluate", gin=["Compile.inline=True", *bindings], **flags)
    result = helpers.read_json(path)
    return result["default_size"], result["policy_size"]


@pytest.mark.parametrize(("agent", "rounds"), [("credit", 3), ("ppo", 10), ("es", 20), ("dqn", 3)])
@pytest.mark.slow
def test_an_algorithm_learns_from_the_runner_with_its_default_settings(
    tmp_path, fake_clang, own_code, agent, rounds
):
    modules = {f"m{index}": ("ok", fakes.calls(index, 3)) for index in range(48)}
    data = fakes.write_corpus(tmp_path / "corpus", fake_clang, modules)
    mine = [own_code(own_parts.CHOOSER), "Collect.runner=@Chooser"]
    more = [f"Train.agent='{agent}'", f"Train.rounds={rounds}", "Train.held_out_share=0"]
    more += ["Compile.inline=True", "Cloning.steps_per_round=20"]
    helpers.invoke("train", root_dir=tmp_path / "run", data_path=data, gin=[*mine, *more])
    log = helpers.read_json(tmp_path / "run/training.json")
    best = next(point for point in log["curve"] if point["round"] == log["best_round"])
    default, found = evaluated(data, tmp_path / "run/policy", *mine)
    assert (best["held_out_default_size"], best["held_out_policy_size"]) == (default, found)
    assert (default, found) == (48 * 3.5, 48 * 0.5), "the optimum"
    assert "cost by Chooser" in log["headline"]
    with pytest.raises(errors.Error, match="a runner takes that decision"):
        evaluated(data, tmp_path / "run/policy")


def test_a_subclasss_feature_is_an_input_and_a_new_cost_judges_again(tmp_path, data, own_code):
    mine = [own_code(own_parts.EXTENDED), "Collect.runner=@Extended", "Train.held_out_share=0"]
    log = train(tmp_path / "run", *mine, data_path=data)
    assert log["settings"]["agent"] == "credit"
    assert storage.load(str(tmp_path / "run/policy")).features[-1].name == "growth"
    mine += [own_code(own_parts.COST, "prices"), "Collect.cost=@price"]
    again = train(tmp_path / "run", *mine, data_path=data)
    sizes = [run["curve"][0]["held_out_policy_size"] for run in (log, again)]
    assert sizes[1] == 0.25 * sizes[0]


@pytest.mark.parametrize(
    "bindings",
    [
        ["Train.agent='imitation'"],
        ["Train.agent='ppo'", "Ppo.reward='function'"],
        ["Train.agent='dqn'", "Dqn.reward='function'"],
    ],
)
def test_what_counts_bytes_refuses_a_cost(tmp_path, data, own_code, bindings):
    mine = [own_code(own_parts.COST), "Collect.cost=@price"]
    with pytest.raises(errors.Error, match="cannot use Collect.cost, which is price"):
        train(tmp_path / "run", *mine, *bindings, data_path=data)


def test_stored_rewards_must_be_of_the_cost_that_is_set(tmp_path, data, sampled, own_code):
    mine = [own_code(own_parts.COST), "Collect.cost=@price"]
    with pytest.raises(errors.TrainingError, match="were measured without it"):
        train(tmp_path / "run", *mine, "Train.agent='dqn'", snapshots=[sampled])
    priced = collect(data, tmp_path / "priced", *mine)
    with pytest.raises(errors.TrainingError, match="different runners or costs"):
        train(tmp_path / "run", "Train.agent='dqn'", snapshots=[sampled, priced])


def test_the_users_network_needs_none_of_their_code_once_stored(tmp_path, data, sampled, own_code):
    mine = [own_code(NETWORK), "Train.network=@gated", "gated.width=3"]
    train(tmp_path / "run", *mine, "Cloning.steps_per_round=150", snapshots=[sampled])
    with pytest.raises(errors.TrainingError, match="another network"):
        train(tmp_path / "run", *mine, "gated.width=5", snapshots=[sampled])
    own_code("raise ImportError")
    policy = tmp_path / "run/policy"
    shapes = [kernel.shape for kernel, _ in storage.load(str(policy)).layers]
    assert shapes == [(2, 3), (2, 3), (5, 2)]
    helpers.invoke("export", policy_path=policy, output_path=tmp_path / "model")
    default, found = evaluated(data, policy)
    assert evaluated(data, tmp_path / "model") == (default, found)
    assert found != sum(fakes.size(fakes.calls(n, 3), lambda *_: False) for n in range(6))


def test_snapshots_are_all_read_in_any_order(tmp_path, data, sampled):
    plain = collect(data, tmp_path / "plain")
    weights = []
    for index, paths in enumerate([(plain, sampled), (sampled, plain), (sampled,)]):
        train(tmp_path / str(index), snapshots=paths)
        weights.append(storage.load(str(tmp_path / f"{index}/policy")).layers[0][0].tolist())
    assert weights[0] == weights[1] != weights[2]


@pytest.mark.parametrize("order", [1, -1])
def test_one_snapshot_may_mix_the_heuristics_traces_with_a_policys(tmp_path, order, capsys):
    plain = {"cost": np.array([3]), INLINING.decision: np.array([1]), "reward": np.zeros(1)}
    drawn = {**plain, INLINING.logits_name: np.ones((1, 2))}
    with writer.Writer(path := str(tmp_path), "", chosen := options.Snapshot()) as run:
        for lists in [plain, plain, drawn][::order]:
            run.add(trace.encode(lists, {}))
        run.commit({})
    given = inputs.Inputs(tuple(contents.Contents.of(path, chosen).features))
    counts = [
        len(dataset.load(strategy.create(), [path], chosen, given, examples))
        for examples in (dataset.decisions_taken, ppo.examples)
    ]
    assert counts == [3, 1]
    assert "leaving out 2 traces" in capsys.readouterr().err


def test_copies_draw_under_one_name_even_through_a_name_that_two_corpora_use():
    modules = [("z", "2"), ("y", "2"), ("y", "1"), ("x", "1"), ("alone", "3")]
    assert held_out.originals(modules) == {"y": "x", "z": "x"}
    # Here z is joined to y before y is joined to x.
    modules = [("x", "2"), ("y", "1"), ("z", "1"), ("z", "2")]
    assert held_out.originals(modules) == {"y": "x", "z": "x"}


def test_copies_are_on_one_side_unless_the_run_began_otherwise(tmp_path, fake_clang):
    calls = {"a": [(0, 1)], "b": [(0, 3), (90, 3)]}
    modules = {f"{name}{n}": ("ok", calls[name]) for name in calls for n in range(4)}
    data, half = fakes.write_corpus(tmp_path / "c", fake_clang, modules), "Train.held_out_share=0.5"
    flags = {"data_path": data, "gin_files": "configs/es.gin"}
    log = train(tmp_path / "online", half, **flags)
    assert log["curve"][-1]["held_out_default_size"] in (4 * 960, 4 * 990)

    halves = [collect(data, tmp_path / p, module_filter=f"[{p}]") for p in ("01", "23")]
    log = train(tmp_path / "offline", half, "Cloning.steps_per_round=1", snapshots=halves)
    assert log["curve"][0]["decisions/replica_0"] in (4, 8)

    with np.load(path := tmp_path / "online/checkpoint.npz") as stored:
        arrays = dict(stored)
    record = json.loads(arrays["position"].tobytes())
    del record["originals"], record["measure"]  # As an earlier release wrote it.
    np.savez(path, **arrays | {"position": np.frombuffer(json.dumps(record).encode(), "u1")})
    log = train(tmp_path / "online", half, "Train.rounds=2", **flags)
    by_name = [name for name in modules if held_out.lottery_number(name.encode()) < 0.5]
    assert {name[0] for name in by_name} == {"a", "b"}
    expected = sum(fakes.size(calls[name[0]], fakes.heuristic) for name in by_name)
    assert log["curve"][-1]["held_out_default_size"] == expected
    assert not run_directory.RunDirectory(str(tmp_path / "online"), False).load()[0].originals
