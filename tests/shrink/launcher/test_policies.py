import dataclasses
import json
import os
import pty
import re
import signal
import subprocess

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from compiler_opt.data import corpus
from compiler_opt.llvm import objects, protocol, toolchain
from compiler_opt.policies import network, storage
from compiler_opt.rl import inlining_runner
from tests import helpers


@pytest.fixture
def eager(tmp_path):
    """The launcher's variables for a policy that inlines everything."""
    return {"plan": "", "policy": helpers.threshold_policy(tmp_path / "policy", 9999), "strict": 1}


def test_the_policy_covers_what_the_plan_does_not(moved, eager):
    assert moved.launch(**eager).stderr == ""
    expected = moved.output()
    assert "Using the policy" in moved.launch(plan="nowhere", policy=eager["policy"]).stderr
    assert moved.output() == expected != moved.plain()
    assert "not a policy" in moved.launch(plan="", policy="nowhere").stderr


@pytest.mark.parametrize(("source", "inlines"), [("m.c", False), ("m.cc", True)])
def test_a_policy_is_told_the_language_here_as_in_a_corpus(tmp_path, compiler, source, inlines):
    spec = protocol.TensorSpec("cost_estimate", "int64_t", (1,))
    only_cpp = (np.array([[0, 0], [2.0, 0]]), np.array([0, 1.0]))
    policy = network.Network((spec,), np.zeros(2), np.ones(2), (only_cpp,), uses_language=True)
    storage.save(policy, str(tmp_path / "policy"))
    (tmp_path / source).write_text("int one(void) { return 1; } int two(void) { return one(); }")
    words = [*toolchain.driver(compiler.path), "--target=x86_64-linux-gnu", "-Oz", "-c", source]
    env = {"COMPILER_OPT_POLICY": tmp_path / "policy", "COMPILER_OPT_STRICT": 1}
    helpers.run([helpers.LAUNCHER, *words, "-o", "m.o"], cwd=tmp_path, env=env)
    entry = {"directory": str(tmp_path), "file": source, "arguments": words}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    helpers.tool("extract", input=tmp_path, output_dir=tmp_path / "corpus")
    paths = corpus.load(str(tmp_path / "corpus")).modules[0].file_paths
    runner = inlining_runner.InliningRunner(compiler.path, None)
    with runner.compiler.compile(paths, runner.advisor(paths, str(tmp_path / "policy"))) as done:
        assert set(done.episode.decisions) == {inlines}
        assert objects.pieces(done.object_path) == objects.pieces(str(tmp_path / "m.o"))


@pytest.mark.parametrize(
    ("limit", "goes", "calls"),
    [(None, 1, set()), (9999, 1, set()), (25, 1, {"stays"}), (9999, 9, {"stays", "goes"})],
)
def test_a_policy_that_asks_keeps_no_copy_of_a_callee_that_stays_and_no_larger_object(
    tmp_path, compiler, limit, goes, calls
):
    eager = storage.load(str(helpers.threshold_policy(tmp_path / "policy", 9999)))
    storage.save(dataclasses.replace(eager, max_survivor_cost=limit), str(tmp_path / "policy"))
    source = 'extern "C" { void use(int); void stays(int x) { use(x); use(x + 1); use(x * 5); }'
    source += "inline void goes(int x) { if (x) {" + "use(x *= 3);" * 20 * (goes == 1) + "}"
    source += "use(7); use(8); use(9); use(10); }"
    source += "void top(int x) { stays(x);" + "goes(0);" * goes + "use(0); } }"
    (tmp_path / "m.cc").write_text(source)
    words = [*toolchain.driver(compiler.path), "--target=x86_64-linux-gnu", "-Oz", "-c", "m.cc"]
    env = {"COMPILER_OPT_POLICY": tmp_path / "policy", "COMPILER_OPT_STRICT": 1}
    helpers.run([helpers.LAUNCHER, *words, "-ffunction-sections"], cwd=tmp_path, env=env)
    assert set(objects.pieces(str(tmp_path / "m.o"))["top"].references) & {"stays", "goes"} == calls


def test_the_builtin_policy_shrinks_an_untuned_project(moved):
    moved.build()
    before = objects.text_size(str(moved.binary))
    assert moved.build(policy="builtin", strict=1) == ""
    assert objects.text_size(str(moved.binary)) < before


def test_a_policy_with_a_misshapen_layer_gets_a_warning(moved):
    helpers.threshold_policy(moved.root / "policy", 1)
    arrays = dict(np.load(moved.root / "policy/weights.npz"))
    np.savez(moved.root / "policy/weights.npz", **arrays | {"bias_0": arrays["bias_0"][:1]})
    done = moved.launch(plan="", policy=moved.root / "policy")
    assert (done.returncode, done.stderr.count("\n"), "is damaged" in done.stderr) == (0, 1, True)


def test_remarks_and_records_of_the_command_are_the_compilers_own(moved, eager):
    flags = ["-Rpass=inline", "-MJ", "entry", "-fsave-optimization-record", "-frecord-command-line"]
    found = []
    for variables in ({"plan": ""}, eager, eager):
        done = moved.launch(*flags, **variables)
        files = {path.name: path.read_bytes() for path in moved.build_dir.iterdir()}
        found.append((files.pop(moved.OBJECT), done.stderr, files))
    assert "inlined into" in found[0][1]
    assert found[0][1:] == found[1][1:]
    assert found[0][0] != found[1][0] == found[2][0]
    recorded = {re.search(rb"[^\0]*-frecord-command-line[^\0]*", row[0])[0] for row in found}
    assert len(recorded) == 1


def test_the_stack_usage_file_describes_the_object_that_was_kept(moved, eager):
    moved.launch("-fstack-usage", **eager)
    assert "finish" not in (moved.build_dir / "a_util.cc.su").read_text()
    moved.launch("-fstack-usage", **eager, keep=".")
    assert "finish" in (moved.build_dir / "a_util.cc.su").read_text()


def test_a_source_in_a_pipe_is_read_once_and_stderr_may_be_closed(moved, eager):
    start = [*toolchain.driver(moved.compiler.path), *moved.flags, "-o", moved.OBJECT, "-xc", "-c"]
    source, sink = os.pipe()
    os.write(sink, b"int piped(void) { return 1; }")
    os.close(sink)
    for path, run in (
        ("/dev/stdin", {"input": "int piped(void) { return 1; }"}),
        (f"/dev/fd/{source}", {"pass_fds": [source]}),
    ):
        assert moved.launch(words=[*start, path], run=run, **eager).returncode == 0
        assert "piped" in objects.pieces(str(moved.build_dir / moved.OBJECT))
    for variables in (eager, {"strict": 1}):
        assert moved.launch(run={"preexec_fn": lambda: os.close(2)}, **variables).returncode == 0
        assert moved.output() != moved.plain()


@pytest.mark.parametrize("variable", ["POLICY", "PLAN"])
@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_colours_on_a_terminal_are_the_compilers_own(moved, variable, no_color, is_coloured):
    value = "builtin" if variable == "POLICY" else str(moved.root / "plan")
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color, f"COMPILER_OPT_{variable}": value}
    terminal, end = pty.openpty()
    words = [helpers.LAUNCHER, *moved.compile(moved.OBJECT), "-Wmissing-prototypes"]
    subprocess.run(words, cwd=moved.build_dir, env=env, stderr=end, check=True)
    assert (b"\x1b[" in os.read(terminal, 1 << 16)) == is_coloured
    os.close(end), os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_object_file_or_process(moved, eager, number):
    with (moved.root / "src/a/util.cc").open("a") as source:
        for index in range(20, 320):
            source.write(f"int f{index}(int x) {{ Stage<{index}> s; s.finish(x); return 0; }}\n")
    (scratch := moved.root / "scratch").mkdir()
    env = {**os.environ, "TMPDIR": str(scratch), "COMPILER_OPT_POLICY": eager["policy"]}
    words = [helpers.LAUNCHER, *moved.compile(moved.OBJECT)]
    with subprocess.Popen(words, cwd=moved.build_dir, env=env) as launcher:
        helpers.wait_for(lambda: list(scratch.glob("*/c.in")))
        launcher.send_signal(number)
    assert launcher.returncode == -number
    assert [*os.listdir(scratch), *os.listdir(moved.build_dir)] == ["compile_commands.json"]
    helpers.wait_for(lambda: not helpers.processes_naming(scratch), 5)


@pytest.fixture(scope="module")
def clangs_flags():
    """Every flag that the driver lists, less those that need a value or report on the run."""
    listed = helpers.run([helpers.need("clang-22"), "--autocomplete=-"]).stdout.splitlines()
    flags = [line.split("\t")[0] for line in listed if line.startswith("-")]
    differs_each_run = r"time|stat|crash|reproducer|-###|^-v$|verbose|cache|module|hip|cuda|offload"
    return [
        flag for flag in flags if flag[-1] not in "=," and not re.search(differs_each_run, flag)
    ]


@hypothesis.settings(max_examples=25)
@hypothesis.given(data=strategies.data())
def test_with_no_rules_for_a_file_any_flags_give_the_compilers_own_results(
    clangs_flags, tuned, tmp_path_factory, data
):
    flags = data.draw(strategies.lists(strategies.sampled_from(clangs_flags), max_size=3))
    directory, found = tmp_path_factory.mktemp("flags"), []
    words = ["clang-22", "-Oz", "-c", "m.c", *flags, "-Wall"]
    for front, variables in (
        ([], {}),
        ([helpers.LAUNCHER], {}),
        ([helpers.LAUNCHER], {"COMPILER_OPT_PLAN": str(tuned), "COMPILER_OPT_STRICT": "1"}),
    ):
        (directory / "m.c").write_text(
            "static int g(int x) { int y; return x; } int f() { return g(1); }"
        )
        done = subprocess.run(
            [*front, *words],
            cwd=directory,
            env=os.environ | variables,
            capture_output=True,
            input=b"",
            timeout=60,
        )
        made = [path for path in directory.rglob("*") if path.is_file()]
        found.append((done.returncode, done.stdout, done.stderr, {p: p.read_bytes() for p in made}))
        for path in made:
            path.unlink()
    assert found[0] == found[1] == found[2]


def test_a_policy_in_python_builds_what_the_like_network_does(moved, eager, tmp_path):
    moved.launch(**eager)
    expected = moved.output()
    (tmp_path / "rule.py").write_text("def decide(f): return f['cost_estimate'] < 9999")
    assert moved.launch(**eager | {"policy": tmp_path / "rule.py"}).stderr == ""
    assert moved.output() == expected != moved.plain()
